"""Runs Ray tasks on blocks of rows where those lie, from the user's process.

The tasks ask for no CPU, so a transfer works while the user's actors hold them all. Ray then sets no limit on how many
run at once, so `run_all` does.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...driver.ray.driver import replaced
from ...node.ray import patches
from ...view.progress import TaskBar
from ...wire.errors import ClusterError, ConfigError
from ...wire.immutable import immutable
from ..frames import tasks

# A byte of memory, which the driver's node does not offer.
_ON_EXECUTORS = {"num_cpus": 0, "memory": 1}
_patch_lock = threading.Lock()


@immutable
class PlacedCall:
    """The arguments of one task, and where it should run."""

    node: str | None  # Ray's id of the node that it prefers
    arguments: Sequence[Any]


def run_all(
    step: str, function: Callable[..., Any], calls: Sequence[PlacedCall], cores: Mapping[Any, int], **options: Any
) -> list[Any]:
    """Runs each call as a task, and returns the references to the results once all are there.

    A node gets as many at a time as it has cores. Ray would start a worker for each, which costs more than the task.
    A node whose object store is full, and whose disk has no room to spill to, leaves its calls to the others.
    `step` names the progress bar. An interrupt cancels the tasks.
    """
    task = ray.remote(**_ON_EXECUTORS, **options)(function)
    waiting: dict[str | None, deque[int]] = defaultdict(deque)  # positions in `calls`, by node
    for index, call in enumerate(calls):
        waiting[call.node].append(index)
    refs: list[Any] = [None] * len(calls)
    running: dict[Any, tuple[str | None, int]] = {}  # node and position, by reference
    full: list[str] = []

    def start_next(node: str | None) -> None:
        if not waiting[node]:
            return
        index = waiting[node].popleft()
        strategy = NodeAffinitySchedulingStrategy(node, soft=True) if node in cores else "DEFAULT"
        ref = task.options(scheduling_strategy=strategy).remote(*calls[index].arguments)
        refs[index] = ref
        running[ref] = node, index

    def fill_nodes() -> None:
        busy = Counter(node for node, _ in running.values())
        for node in list(waiting):
            for _ in range((cores.get(node) or max(1, sum(cores.values()))) - busy[node]):
                start_next(node)

    def leave_to_others(node: str, index: int) -> None:
        if node not in full:
            full.append(node)
        others = [other for other in cores if other not in full]
        if not others:
            raise _no_room_to_spill(full)
        for moved in (index, *waiting.pop(node, ())):
            waiting[others[moved % len(others)]].append(moved)

    with TaskBar(step) as bar, _cancelled_on_interrupt(running):
        fill_nodes()
        while running:
            bar.update(len(calls) - len(running) - sum(map(len, waiting.values())), len(calls))
            finished, _ = ray.wait(list(running), num_returns=1, fetch_local=False)
            freed_node, index = running.pop(finished[0])
            if freed_node and _ran_out_of_disk(finished[0]):
                leave_to_others(freed_node, index)
                fill_nodes()
            else:
                start_next(freed_node)
    return refs


@contextmanager
def _cancelled_on_interrupt(refs: Iterable[Any]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        for ref in refs:
            ray.cancel(ref)
        raise


def _ran_out_of_disk(ref: Any) -> bool:
    """Fetches no block: an error is small, so this process has it, and no node does."""
    if holders([ref]) != [None]:
        return False
    try:
        ray.get(ref, timeout=0)
    except ray.exceptions.RayError as error:
        return isinstance(getattr(error, "cause", error), ray.exceptions.OutOfDiskError)
    return False


def _no_room_to_spill(nodes: list[str]) -> ClusterError:
    describe = ray.remote(**_ON_EXECUTORS)(tasks.describe_spill_folder)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    folders = ray.get([describe.options(scheduling_strategy=place).remote() for place in places])
    return ClusterError(
        f"The rows do not fit Ray's object stores, and the disks to spill to are over 95% full ({'; '.join(folders)}). "
        "Free some space there, or raise object_store_memory."
    )


def get(refs: list[Any]) -> list[Any]:
    """Returns the results. A task's ConfigError is raised as it is, since Ray's traceback would only hide it."""
    try:
        return list(ray.get(refs))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ConfigError):
            raise error.cause from None
        raise


def blocks_of(ds: Any) -> list[Any]:
    """Runs a Dataset, and returns the references to its blocks. `to_arrow_refs` would need a CPU for pandas."""
    return [ref for bundle in ds.iter_internal_ref_bundles() for ref in bundle.block_refs]


def known_schema(ds: Any) -> Any:
    """Returns the schema of Arrow or of pandas that a Dataset has without running again, or None."""
    return getattr(ds.schema(fetch_if_missing=False), "base_schema", None)


def holders(refs: list[Any]) -> list[str | None]:
    """Returns for each object a node that has it, or None for a small one, which its owner keeps."""
    locations = ray.experimental.get_object_locations(refs)
    nodes = []
    for ref in refs:
        node_ids = locations.get(ref, {}).get("node_ids", ())
        nodes.append(min(node_ids, default=None))
    return nodes


class _FinishedTasks:
    """Stands in for a remote function whose tasks have run already."""

    def __init__(self, results: dict[Any, Any]) -> None:
        self._results = results

    def options(self, **_: object) -> "_FinishedTasks":
        return self

    def remote(self, ref: Any) -> Any:
        return self._results.get(ref)


def dataset_of(refs: list[Any], nodes: list[str | None], cores: Mapping[Any, int]) -> Any:
    """Returns a Dataset of these blocks, each of which lies on the node at its position.

    `from_arrow_refs` looks at each block in a task that needs a CPU, and may copy it to another node for that.
    """
    if not patches.BLOCKS_IN_PLACE.available():
        return ray.data.from_arrow_refs(refs)
    read_api = ray.data.read_api
    own_thread_id = threading.get_ident()

    def run_in_place(function: Callable[..., Any], **options: Any) -> Any:
        if threading.get_ident() != own_thread_id:
            return plain_remote_fn(function, **options)
        calls = [PlacedCall(node, [ref]) for node, ref in zip(nodes, refs, strict=True)]
        results = run_all("make a Dataset", function, calls, cores)
        return _FinishedTasks(dict(zip(refs, results, strict=True)))

    with _patch_lock:
        plain_remote_fn = read_api.cached_remote_fn
        with replaced(read_api, "cached_remote_fn", run_in_place):
            return ray.data.from_arrow_refs(refs)

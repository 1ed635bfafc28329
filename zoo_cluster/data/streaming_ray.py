"""Starts and kills the Ray actors of map_batches. One thread calls it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..wire.errors import ClusterError
from ..wire.reports import Resources
from .streaming_options import PoolSpec
from .streaming_pool import Actor

_PLACEMENT_OPTIONS = ("scheduling_strategy", "label_selector", "accelerator_type")


@dataclass(frozen=True)
class _Started:
    job_id: str  # a handle is void in any other Ray session
    handle: Any
    outcome: Any  # the reference to the call that serves, which ends only if something is wrong


class RayActors:
    """`serve(actor_id, pickled_function)` is what each actor runs."""

    def __init__(self, serve: Callable[..., None]) -> None:
        class MapBatches:  # defined here so that it is pickled by value
            def run(self, actor_id: str, pickled_function: bytes) -> None:
                serve(actor_id, pickled_function)

        self._actor_class = ray.remote(MapBatches)
        self._started: dict[str, _Started] = {}

    @property
    def ids(self) -> set[str]:
        return set(self._started)

    def start(self, actor: Actor, spec: PoolSpec) -> str | None:
        """Returns why Ray refuses the actor, if it does. Raises ClusterError while the driver has no Ray session."""
        try:
            handle = self._actor_class.options(**_options_for(actor, spec)).remote()
        except ClusterError:
            raise
        except Exception as error:  # such as a runtime_env that Ray cannot upload
            return f"{type(error).__name__}: {error}"
        outcome = handle.run.remote(actor.id, spec.pickled_function)
        self._started[actor.id] = _Started(_job_id(), handle, outcome)
        return None

    def kill(self, actor_id: str) -> None:
        started = self._started.pop(actor_id)
        if started.job_id == _job_id():
            ray.kill(started.handle)

    def failure_of(self, actor_id: str) -> str | None:
        """Says why an actor that has not called the dispatcher never will, if that is known."""
        started = self._started[actor_id]
        if started.job_id != _job_id():
            return "the driver lost its Ray session"
        ended, _ = ray.wait([started.outcome], timeout=0)
        try:
            ray.get(ended)
        except ray.exceptions.RayError as error:
            return str(error)
        return None


def node_resources() -> list[Resources]:
    if not ray.is_initialized():
        return []
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _job_id() -> str:
    if not ray.is_initialized():
        return ""
    return str(ray.get_runtime_context().get_job_id())


def _options_for(actor: Actor, spec: PoolSpec) -> dict[str, Any]:
    options = {"num_cpus": 0, **spec.ray_options}
    if not actor.reserves_cpu:
        options["num_cpus"] = 0
    if not any(options.get(name) for name in ("num_cpus", "num_gpus", "memory", "resources")):
        options["memory"] = 1  # a byte, which the driver's node does not offer
    if actor.preferred_node and not any(name in options for name in _PLACEMENT_OPTIONS):
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(actor.preferred_node, soft=True)
    options.setdefault("scheduling_strategy", "SPREAD")
    return options

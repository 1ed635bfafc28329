"""The part of map_batches that runs in a Spark task: it sends batches to actors, and yields the results in order.

Several batches are in flight, each on a *lane*: a thread with its own stream to the dispatcher. A batch is kept until
its whole result has arrived. So it can go to another actor, and no row is dropped or doubled.

A lane never judges by time. It waits for the dispatcher for as long as that host's kernel answers, and of a silent
actor it asks the dispatcher whether that is slow or gone.
"""

import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from ...node.task import lend_slot
from ...wire import codec, network
from ...wire.codec import Message, Plain
from ...wire.errors import ClusterError
from ...wire.messages.streaming import (
    BATCH_GIVE_UP_S,
    AcquireLease,
    BatchFailed,
    CheckLease,
    DispatcherAddress,
    JoinPool,
    LeaseGranted,
    LeaseRefused,
    LeaseStatus,
    LendSlot,
    OpenBatchLink,
    ReleaseLease,
)
from ...wire.stream import Patience, Payload, Stream
from ..values import conversion, schemas

MAX_WINDOW = 64
MAX_BYTES_IN_FLIGHT = 128 * 2**20
MAX_ATTEMPTS = 4  # for one batch, which may be what kills the actors
MAX_LINKS_PER_LANE = 8
SILENCE_CHECK_INTERVAL_S = 1.0
BLOCKED_AFTER_S = 3.0
CHECKS_PER_WAIT = 3
STEP_BYTES = 32 * 2**20  # the largest receive buffer that Linux gives by default
# A slow consumer uses up the first step, and the buffer may overfill again. So a much longer block earns another.
STEPS_AT = (1, 10, 100)  # multiples of BLOCKED_AFTER_S


def map_partition(
    archive: bytes,
    plain_cluster: Plain | None,
    plain_dispatcher: Plain,
    pool_id: str,
    column_names: list[str],
    batch_size: int | None,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """The function that mapInArrow runs. It has `plain_cluster` only in the application that holds the nodes."""
    from pyspark import TaskContext

    schemas.require_arrow()
    dispatcher = codec.from_plain(DispatcherAddress, plain_dispatcher)
    join = JoinPool(pool_id, uuid.uuid4().hex, TaskContext.get().stageId(), network.host_name())
    task_input = TaskInput(batches)
    tables: Iterable[pa.Table]
    tables = (
        pa.table(conversion.with_known_zones(batch)).rename_columns(column_names) for batch in task_input if len(batch)
    )
    if batch_size is not None:
        tables = rebatch(tables, batch_size)
    offer_executor = partial(lend_slot, archive, plain_cluster) if plain_cluster else None
    pipeline = _Pipeline(partial(_Lane, dispatcher, join, offer_executor))
    try:
        for result in pipeline.map(tables):
            with task_input.writing():
                yield from result.to_batches()
    finally:
        task_input.close()
        pipeline.close()


def rebatch(tables: Iterable[pa.Table], batch_size: int) -> Iterator[pa.Table]:
    """Yields the same rows in tables of `batch_size`. The last one may be shorter."""
    parts = []
    missing_rows = batch_size
    for table in tables:
        while len(table) >= missing_rows:
            parts.append(table.slice(0, missing_rows))
            yield pa.concat_tables(parts)
            table = table.slice(missing_rows)
            parts = []
            missing_rows = batch_size
        if len(table):
            parts.append(table)
            missing_rows -= len(table)
    if parts:
        yield pa.concat_tables(parts)


class _Pipeline:
    """Keeps a window of batches in flight, and reads no more input while that is full."""

    def __init__(self, open_lane: Callable[[], "_Lane"]) -> None:
        self._open_lane = open_lane
        self._window = 2
        self._lanes: list[_Lane] = []
        self._free_lanes: queue.LifoQueue[_Lane] = queue.LifoQueue()
        self._threads = ThreadPoolExecutor(MAX_WINDOW, "zoo_cluster-batch")

    def map(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        in_flight: deque[tuple[Future[pa.Table], int]] = deque()
        bytes_in_flight = 0
        for table in tables:
            payload = conversion.serialize(table)
            in_flight.append((self._threads.submit(self._process, self._take_lane(), payload), payload.size))
            bytes_in_flight += payload.size
            while len(in_flight) >= self._window or bytes_in_flight > MAX_BYTES_IN_FLIGHT:
                oldest, size = in_flight.popleft()
                bytes_in_flight -= size
                yield oldest.result()
        while in_flight:
            oldest, _ = in_flight.popleft()
            yield oldest.result()

    def close(self) -> None:
        """Leaves no thread or link in the Python worker, which Spark uses again."""
        for lane in self._lanes:
            lane.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for lane in self._lanes:
            lane.close()

    def _take_lane(self) -> "_Lane":
        if not self._free_lanes.empty():
            return self._free_lanes.get()
        self._lanes.append(self._open_lane())
        return self._lanes[-1]

    def _process(self, lane: "_Lane", payload: pa.Buffer) -> pa.Table:
        result = lane.process(payload)
        self._window = min(lane.window, MAX_WINDOW)
        self._free_lanes.put(lane)
        return result


class _Lane:
    """Carries one batch at a time: it leases an actor from the dispatcher, and exchanges the rows with that actor."""

    def __init__(
        self, dispatcher: DispatcherAddress, join: JoinPool, offer_executor: Callable[[], None] | None
    ) -> None:
        try:
            self._control = Stream.connect(
                dispatcher.hosts, dispatcher.port, dispatcher.secret, give_up_s=dispatcher.lease_ttl
            )
        except OSError as error:
            raise ClusterError(
                f"This DataFrame comes from map_batches, and its Ray cluster does not answer: {error}. "
                f"If the cluster was stopped, call map_batches on one that runs. Otherwise: {network.FIREWALL}"
            ) from None
        self._secret = dispatcher.secret
        self._offer_executor = offer_executor
        self._links: dict[str, Stream] = {}  # by actor, the oldest first
        self.window = 1
        self._tell(join)

    def process(self, payload: pa.Buffer) -> pa.Table:
        losses: list[str] = []
        while len(losses) < MAX_ATTEMPTS:
            lease = self._acquire_lease()
            try:
                result = _exchange(self._link_to(lease), payload)
            except OSError as error:
                # Named as Ray names an actor, which `logs(error)` reads.
                losses.append(f"on {lease.address.host}, actor_id: {lease.address.ray_actor_id}: {error}")
                self._close_link(lease.actor_id)
                self._tell(ReleaseLease(actor_lost=True))
                continue
            self._tell(ReleaseLease())
            if isinstance(result, BatchFailed):
                raise ClusterError(result.traceback)
            return conversion.deserialize(result)
        raise ClusterError(
            f"map_batches lost {MAX_ATTEMPTS} actors on one batch ({'; '.join(losses)}). "
            "ctx.logs(error) shows the last one's output. If they ran out of memory, "
            f"which ctx.events() shows, lower batch_size. If they cannot be reached: {network.FIREWALL}"
        )

    def interrupt(self) -> None:
        """Makes `process` raise soon. Any thread may call it."""
        self._control.hang_up()

    def close(self) -> None:
        self._control.close()
        for actor_id in list(self._links):
            self._close_link(actor_id)

    def _tell(self, message: Message) -> None:
        with suppress(OSError):  # the next question finds that out, and a last batch needs no dispatcher any more
            self._control.send(message)

    def _ask(self, question: Message, expected: Any) -> Any:
        self._tell(question)
        try:
            while True:
                answer = self._control.receive(expected | LendSlot)
                if not isinstance(answer, LendSlot):
                    return answer
                # Not on this thread, because the controller may keep an offer waiting.
                threading.Thread(target=self._offer_executor, name="zoo_cluster-offer", daemon=True).start()
        except OSError as error:
            raise ClusterError(f"The Ray cluster stopped, or its driver was lost, in map_batches: {error}") from None

    def _acquire_lease(self) -> LeaseGranted:
        answer: LeaseGranted | LeaseRefused = self._ask(AcquireLease(), LeaseGranted | LeaseRefused)
        if isinstance(answer, LeaseRefused):
            raise ClusterError(answer.reason)
        self.window = answer.window
        return answer

    def _require_lease(self) -> None:
        """A frozen or cut-off actor closes no link, so only the dispatcher can tell it from a slow one."""
        if not self._ask(CheckLease(), LeaseStatus).is_valid:
            raise ConnectionError("the actor or its node is gone")

    def _link_to(self, lease: LeaseGranted) -> Stream:
        if lease.actor_id not in self._links:
            if len(self._links) >= MAX_LINKS_PER_LANE:
                self._close_link(next(iter(self._links)))
            patience = Patience(SILENCE_CHECK_INTERVAL_S, self._require_lease)
            link = Stream.connect([lease.address.ip], lease.address.port, self._secret, patience, BATCH_GIVE_UP_S)
            self._links[lease.actor_id] = link
            link.send(OpenBatchLink(lease.actor_id))
        return self._links[lease.actor_id]

    def _close_link(self, actor_id: str) -> None:
        if actor_id in self._links:
            self._links.pop(actor_id).close()


def _exchange(link: Stream, payload: pa.Buffer) -> pa.Buffer | BatchFailed:
    link.send_payload(memoryview(payload))
    answer: Payload | BatchFailed = link.receive(Payload | BatchFailed)
    if isinstance(answer, BatchFailed):
        return answer
    result = pa.allocate_buffer(answer.size)
    link.read_into(memoryview(result))
    return result


class TaskInput:
    """Yields a task's batches in order, and reads ahead while its output is blocked. A failure is raised in its place.

    Spark's JVM and its Python worker share one TCP connection. If the worker's receive buffer is overfull, recent Linux
    kernels can discard the JVM's acknowledgements along with its data, about once in 40 GB. The worker's write then
    never returns, unless something reads from that buffer.
    """

    def __init__(self, batches: Iterable[pa.RecordBatch], blocked_after_s: float = BLOCKED_AFTER_S) -> None:
        self._source = iter(batches)
        self._blocked_after_s = blocked_after_s
        self._read_lock = threading.Lock()
        self._ahead: deque[pa.RecordBatch] = deque()
        self._has_ended = False
        self._error: Exception | None = None
        self._writing_since: float | None = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch_output, name="zoo_cluster-input", daemon=True)
        self._watcher.start()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        while True:
            if self._ahead:
                yield self._ahead.popleft()
                continue
            with self._read_lock:
                if not self._ahead:  # the watcher may have read one meanwhile
                    self._read_one()
            if not self._ahead:
                break
        if self._error:
            raise self._error

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Marks the time in which Spark writes a result."""
        self._writing_since = time.monotonic()
        try:
            yield
        finally:
            self._writing_since = None

    def close(self) -> None:
        self._closed.set()
        # It can be inside a read only if the task has failed, and then Spark ends this process.
        self._watcher.join(self._blocked_after_s)

    def _read_one(self) -> int:
        """Returns the size of the batch that it has queued, or 0 at the end."""
        if self._has_ended:
            return 0
        try:
            batch = next(self._source)
        except StopIteration:
            self._has_ended = True
            return 0
        except Exception as error:
            self._error = error
            self._has_ended = True
            return 0
        self._ahead.append(batch)
        return int(batch.nbytes)

    def _bytes_allowed_ahead(self) -> int:
        since = self._writing_since
        if since is None:
            return 0
        blocked_s = time.monotonic() - since
        steps = sum(blocked_s > multiple * self._blocked_after_s for multiple in STEPS_AT)
        return steps * STEP_BYTES

    def _watch_output(self) -> None:
        while not self._closed.wait(self._blocked_after_s / CHECKS_PER_WAIT):
            self._read_ahead()

    def _read_ahead(self) -> None:
        queued_bytes = sum(batch.nbytes for batch in self._ahead.copy())
        while queued_bytes < self._bytes_allowed_ahead() and not self._has_ended:
            with self._read_lock:
                queued_bytes += self._read_one()

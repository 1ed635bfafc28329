"""How every client talks to the controller. This runs in a user's process.

Typed requests go in, and immutable results and notices come out. One thread owns the connection, and the callers hand
it their calls through queues that take no lock. So any thread may make a request, and so may a signal handler that has
interrupted one.
"""

import itertools
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..wire import RELEASE, codec, network
from ..wire.calls import Call, Reply, Request
from ..wire.channel import Channel
from ..wire.codec import Message, Plain
from ..wire.connection import Connection
from ..wire.errors import ClusterError, ClusterGone, WaitTimeout
from ..wire.event_loop import EventLoop
from ..wire.events import MAX_KEPT_EVENTS, Event
from ..wire.messages import client as api
from ..wire.messages.owner import FinalState
from ..wire.snapshot import Snapshot
from ..wire.states import ClusterState
from ..wire.views import Progress, Replacement, describe_end
from ..wire.worker import Worker, get_within
from ..wire.workers import WorkerRecord
from .discovery import LOOPBACK, ClusterRecord
from .ray.call_gate import FORKED_CHILD

Result = TypeVar("Result")
Handle = TypeVar("Handle", bound="ClusterHandle")
DEFAULT_TIMEOUT_S = 10.0
PATIENT_TIMEOUT_S = 60.0  # of a handle that a program's work depends on


class ClusterHandle:
    """One connection to a controller. Once that has ended, every request raises ClusterGone."""

    def __init__(self, record: ClusterRecord, channel: Channel, timeout_s: float) -> None:
        self.record = record
        self._timeout_s = timeout_s
        self._pid = os.getpid()
        self._call_ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply]] = {}
        self._listener: Callable[[api.Notice], None] = lambda notice: None
        self._notice_worker = Worker("zoo_cluster-notices")
        self._end: api.ClusterEnded | None = None
        self._is_gone = False
        self._loop = EventLoop()
        self._connection = Connection(self._loop, channel)
        self._connection.on_message = self._on_message
        self._thread = threading.Thread(target=self._run, name="zoo_cluster-handle", daemon=True)
        self._thread.start()

    @classmethod
    def connect(cls: type[Handle], record: ClusterRecord, timeout_s: float = DEFAULT_TIMEOUT_S) -> Handle:
        if record.release != RELEASE:
            raise ClusterError(f"Cluster {record.id} runs another release of zoo_cluster than {RELEASE}. Use that one.")
        try:
            channel = Channel.connect(list(record.hosts), record.port, record.secret, min(timeout_s, DEFAULT_TIMEOUT_S))
        except OSError as error:
            if record.hosts == LOOPBACK:
                raise ClusterGone(f"Cluster {record.id} has ended.") from None
            raise ClusterGone(f"Cluster {record.id} has ended, or cannot be reached from here: {error}.") from None
        if record.lease_ttl is not None:
            network.keep_alive(channel.socket, record.lease_ttl)
        return cls(record, channel, timeout_s)

    @property
    def socket(self) -> socket.socket:
        """Tells the two addresses by which this host and the controller's reach each other."""
        return self._connection.channel.socket

    def close(self, reason: str = "This process has closed its link to the cluster.") -> None:
        def hang_up() -> None:
            self._end = self._end or api.ClusterEnded(reason, failed=True)
            self._connection.close()

        self._loop.post(hang_up)
        self._thread.join()

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, request: Request[Result]) -> Result:
        """Returns the request's result, or raises the ClusterError that the controller met."""
        if os.getpid() != self._pid:  # the thread that would send it is not here
            raise ClusterError(FORKED_CHILD)
        call = Call.of(next(self._call_ids), request)
        replies = self._waiting[call.id] = queue.SimpleQueue()
        try:
            if self._is_gone:
                raise self._gone()
            self._send(call)
            return get_within(replies, self._timeout_s).result_of(request)
        except queue.Empty:
            silence = f"The controller of cluster {self.record.id} did not answer within {self._timeout_s:g} s."
            raise ClusterError(f"{silence} Is it suspended? It is a child of pid {self.record.pid}.") from None
        finally:
            del self._waiting[call.id]

    def subscribe(self, listener: Callable[[api.Notice], None], block_prefix: str | None = None) -> None:
        """Calls `listener` with each notice, in order, on a thread of this handle. The last is ClusterEnded."""
        self._listener = listener
        self._notice_worker.start()
        self.request(api.Subscribe(block_prefix))

    def await_last_notice(self, timeout_s: float) -> bool:
        """Returns whether the listener has had ClusterEnded."""
        return self._notice_worker.join(timeout_s)

    def progress(self) -> Progress:
        return self.request(api.GetProgress())

    def wait_until(
        self,
        is_done: Callable[[Progress], bool],
        timeout_s: float | None,
        failure: str,
        started_at: float | None = None,
    ) -> Progress:
        """Tries `is_done` after each of the controller's passes. Raises if the cluster ends, or at the timeout."""
        started_at = started_at or time.monotonic()
        progress = None
        while True:
            progress = self.request(api.GetProgress(known=progress))
            progress.require_running()
            if is_done(progress):
                return progress
            if timeout_s is not None and time.monotonic() - started_at > timeout_s:
                cause = progress.reason or progress.waiting_for
                raise WaitTimeout(f"{failure} within {timeout_s:g} s. The cluster is {progress.state}: {cause}")

    def wait_for_replacement(self, rank: int, old_node_id: str, timeout_s: float) -> None:
        def is_replaced(progress: Progress) -> bool:
            replacement = self.request(api.GetReplacement(rank, old_node_id))
            if replacement is Replacement.FAILED:
                cause = self.progress().last_bootstrap_failure
                raise ClusterError(f"Rank {rank} was not replaced, because no new node could start: {cause}")
            return replacement is Replacement.DONE

        self.wait_until(is_replaced, timeout_s, f"Rank {rank} was not replaced")

    def _send(self, message: Message) -> None:
        if not self._is_gone:
            self._loop.post(partial(self._connection.send, message))

    def _gone(self) -> ClusterGone:
        return ClusterGone(f"Cluster {self.record.id} has ended.")

    # The rest runs on the connection's thread.

    def _run(self) -> None:
        try:
            while not self._connection.closed:
                self._loop.run_once(3600)
        finally:
            self._connection.close()
            self._loop.close()
            self._end = self._conclude()
            self._is_gone = True
            for call_id in list(self._waiting):
                self._deliver(Reply.failure(call_id, self._gone()))
            self._notify(self._end)
            self._notice_worker.stop()

    def _conclude(self) -> api.ClusterEnded:
        """Returns the last notice, now that the connection has ended. A controller that was killed has sent none."""
        doubt = "" if self.record.hosts == LOOPBACK else ", or cannot be reached from here"
        return self._end or api.ClusterEnded(f"The cluster's controller has died{doubt}.", failed=True)

    def _on_message(self, encoded: Plain) -> None:
        self._deliver(codec.decode(Reply | api.Notice, encoded))

    def _deliver(self, message: Reply | api.Notice) -> None:
        if isinstance(message, Reply):
            if replies := self._waiting.get(message.id):
                replies.put(message)
        elif isinstance(message, api.ClusterEnded):
            self._end = message  # the listener gets it once the connection has ended too
        else:
            self._notify(message)

    def _notify(self, notice: api.Notice) -> None:
        self._notice_worker.submit(lambda: self._listener(notice))  # it waits there for `subscribe`


class LastingHandle(ClusterHandle):
    """A handle for a program, which may still ask about a cluster after its end.

    Queries are then answered from what the controller has left, commands raise the reason for the end, and notes, such
    as the release of a hold, do nothing. Only the owner is left more than that reason.
    """

    def __init__(self, record: ClusterRecord, channel: Channel, timeout_s: float) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_KEPT_EVENTS)
        self._event_count = 0
        self._logs: dict[tuple[int | str, bool], dict[str, str]] = {}  # by the node's name, and `previous`
        self._workers: list[WorkerRecord] = []
        self._final_state: FinalState | None = None
        super().__init__(record, channel, timeout_s)

    def request(self, request: Request[Result]) -> Result:
        try:
            return super().request(request)
        except ClusterGone:
            result: Result = self._recall(request)
            return result

    def wait_for_end(self) -> Progress:
        while not self.await_last_notice(3600):
            pass
        return self.progress()

    def _recall(self, request: Request[Any]) -> Any:
        final = self._final_state or self._state_from_last_notice()
        match request:
            case api.GetProgress():
                return final.progress
            case api.GetStatus(before_stop=before_stop):
                return final.snapshot_before_stop if before_stop else final.snapshot
            case api.ListNodes() | api.GetTimeline():
                return []
            case api.GetLastFailureLogs():
                return final.last_failure_logs
            case api.GetEvents(since=since) if self._events:
                missed = self._event_count - len(self._events)
                return api.EventPage(list(self._events)[max(0, since - missed) :], self._event_count)
            case api.GetWorker(query=query) if self._final_state:
                return query.find_in(self._workers)
            case api.GetLogs(node=node, previous=previous) if self._final_state:
                if (node, previous) not in self._logs:
                    raise ClusterError(f"No node {'has failed with' if previous else 'had'} rank {node!r}.")
                return api.LogPage(self._logs[node, previous], {})
        if isinstance(request, api.Note | api.Subscribe):
            return None
        raise ClusterError(describe_end(final.progress.reason, final.progress.failed))

    def _state_from_last_notice(self) -> FinalState:
        end = self._end
        assert end is not None
        state = ClusterState.FAILED if end.failed else ClusterState.STOPPED
        progress = Progress(state, end.reason, end.failed, unreached_hosts=end.unreached_hosts)
        snapshot = Snapshot(id=self.record.id, cluster_name=self.record.name, state=state, reason=end.reason)
        return FinalState(progress, snapshot, snapshot, {})

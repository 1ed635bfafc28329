"""How every client talks to a controller. Typed requests go in, and immutable results and notices come out."""

import itertools
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ..wire.calls import Call, Reply, Request
from ..wire.errors import ClusterError, WaitTimeout
from ..wire.messages.client import ClusterEnded, GetProgress, GetReplacement, Notice, Subscribe
from ..wire.views import Progress, Replacement
from ..wire.worker import Worker, get_within

Result = TypeVar("Result")
REQUEST_TIMEOUT_S = 60.0
END_POLL_S = 0.25


class ClusterHandle(ABC):
    """Any thread may use it, and so may a signal handler. A subclass carries the calls."""

    def __init__(self, timeout_s: float = REQUEST_TIMEOUT_S) -> None:
        self._timeout_s = timeout_s
        self._call_ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply]] = {}
        self._listener: Callable[[Notice], None] | None = None
        self._notice_worker = Worker("zoo_cluster-notices")

    def request(self, request: Request[Result]) -> Result:
        """Returns the request's result, or raises the ClusterError that the controller met."""
        call = Call.of(next(self._call_ids), request)
        replies = self._waiting[call.id] = queue.SimpleQueue()
        try:
            self._send(call)
            return self._await_reply(replies).result_of(request)
        finally:
            del self._waiting[call.id]

    def subscribe(self, listener: Callable[[Notice], None]) -> None:
        """Calls `listener` with each notice, in order, on a thread of this handle. The last is ClusterEnded."""
        self._listener = listener
        self.request(Subscribe())
        self._notice_worker.start()  # not sooner: without a subscription, no last notice would end it

    def await_last_notice(self, timeout_s: float) -> bool:
        """Returns whether the listener has had ClusterEnded."""
        return self._notice_worker.join(timeout_s)

    def progress(self) -> Progress:
        return self.request(GetProgress())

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
            progress = self.request(GetProgress(known=progress))
            progress.require_running()
            if is_done(progress):
                return progress
            if timeout_s is not None and time.monotonic() - started_at > timeout_s:
                cause = progress.reason or progress.waiting_for
                raise WaitTimeout(f"{failure} within {timeout_s:g} s. The cluster is {progress.state}: {cause}")

    def wait_for_end(self) -> Progress:
        """For a handle in the controller's process, which still answers after the end."""
        while not (progress := self.progress()).has_ended:
            time.sleep(END_POLL_S)
        return progress

    def wait_for_replacement(self, rank: int, old_node_id: str, timeout_s: float) -> None:
        def is_replaced(progress: Progress) -> bool:
            replacement = self.request(GetReplacement(rank, old_node_id))
            if replacement is Replacement.FAILED:
                cause = self.progress().last_bootstrap_failure
                raise ClusterError(f"Rank {rank} was not replaced, because no new node could start: {cause}")
            return replacement is Replacement.DONE

        self.wait_until(is_replaced, timeout_s, f"Rank {rank} was not replaced")

    def deliver(self, message: Reply | Notice) -> None:
        """Takes what the controller sends. It never blocks."""
        if isinstance(message, Reply):
            if replies := self._waiting.get(message.id):
                replies.put(message)
        elif self._listener:
            self._notice_worker.submit(partial(self._listener, message))
            if isinstance(message, ClusterEnded):
                self._notice_worker.stop()

    @abstractmethod
    def _send(self, call: Call) -> None: ...

    def _no_answer(self) -> ClusterError:
        return ClusterError(f"The cluster's controller did not answer within {self._timeout_s:g} s.")

    def _await_reply(self, replies: "queue.SimpleQueue[Reply]") -> Reply:
        try:
            return get_within(replies, self._timeout_s)
        except queue.Empty:
            raise self._no_answer() from None

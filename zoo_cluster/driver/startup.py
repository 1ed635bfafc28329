"""Waits for a cluster in a user's process: for its start, and later for nodes. It also shows how far a start has come.

The controller's RUNNING is not enough for a caller, who is about to use Ray. So every wait also lasts until this
process's session has connected, and a start lasts until a task has run on every node.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..view import links
from ..view.card import card
from ..view.logs import last_output
from ..view.text import headline
from ..wire.errors import ClusterError, ConfigError, DoesNotFit, StartupError, WaitTimeout
from ..wire.events import EventKind
from ..wire.messages.client import (
    GetEvents,
    GetLastFailureLogs,
    GetProgress,
    GetStatus,
    GetTimeline,
    ListNodes,
    RecordEvent,
    ReleaseHold,
    SetHold,
)
from ..wire.snapshot import Snapshot
from ..wire.states import ClusterState, NodeState
from ..wire.views import GroupProgress, Hold, HoldKind, Progress, no_such_group
from .handle import ClusterHandle
from .ray import readiness
from .ray_session import RaySession

SAY_WAITING_AFTER_S = 5.0
SHOW_INTERVAL_S = 0.1
MAX_NAMED_FAILURES = 5
PROOF_ATTEMPTS = 3  # a node may be lost, and replaced, just then
STARTING_HOLD = Hold("init", HoldKind.WORK, ())  # so that auto_stop counts from the end of init()
ShowProgress = Callable[[Snapshot, str], None]  # also gets what the start is waiting for, once that has taken a while
SESSION_POLL_S = 0.25


def run_a_task_on_every_node(handle: ClusterHandle, timeout_s: float) -> None:
    ray_node_ids = []
    for node in handle.request(ListNodes()):
        if node.ray and node.rank is not None and node.state is NodeState.RUNNING:
            ray_node_ids.append(node.ray.node_id)
    readiness.run_a_task_on(ray_node_ids, timeout_s)


class Startup:
    """One start, as the thread that called init() sees it."""

    def __init__(self, handle: ClusterHandle, session: RaySession, timeout_s: float) -> None:
        self._handle = handle
        self._session = session
        self._timeout_s = timeout_s
        self._started_at = time.time()
        self._deadline = time.monotonic() + timeout_s
        self._own_steps: list[tuple[float, str]] = []
        self._event_count = 0
        self._last_event_at = time.monotonic()
        self._said_waiting_for = ""

    def follow(self, show: ShowProgress) -> str | None:
        """Returns why the start has failed, or None once a task has run on every node."""
        with suppress(ClusterError):  # it has ended already
            self._handle.request(SetHold(STARTING_HOLD))
        progress = self._handle.progress()
        shown_at = 0.0
        while progress.state is ClusterState.STARTING:
            if time.monotonic() > self._deadline:
                return self._describe_timeout(progress)
            if time.monotonic() - shown_at > SHOW_INTERVAL_S:
                shown_at = time.monotonic()
                show(self._handle.request(GetStatus()), self._long_wait(progress))
            progress = self._handle.request(GetProgress(known=progress))
        failure = self._prove()
        self._handle.request(ReleaseHold(STARTING_HOLD.name))
        return failure

    def explain_failure(self) -> ClusterError:
        """Returns the error for init() to raise, once the cluster has ended."""
        progress = self._handle.progress()
        if progress.does_not_fit:
            return DoesNotFit(progress.reason)
        if not progress.failed:
            return StartupError(f"The cluster stopped while it was starting: {progress.reason}.")
        message = progress.reason[:1].upper() + progress.reason[1:]
        if output := last_output(self._handle.request(GetLastFailureLogs())):
            message += f"\nThe end of its output:\n{output}"
        ray_refused_a_keyword = isinstance(self._session.last_error, (TypeError, ValueError))
        if ray_refused_a_keyword and self._session.generation == 0:
            return ConfigError(message)
        return StartupError(message)

    def describe_failed_nodes(self) -> str | None:
        """Returns a warning if the cluster has started although some nodes could not."""
        events = self._handle.request(GetEvents()).events
        causes = {event.host: event.message for event in events if event.kind is EventKind.BOOTSTRAP_FAILURE}
        if not causes:
            return None
        lines = ["The cluster has its MIN, but some nodes failed to start. They are tried again: see ctx.events()."]
        lines += list(causes.values())[:MAX_NAMED_FAILURES]
        if len(causes) > MAX_NAMED_FAILURES:
            lines.append(f"and on {len(causes) - MAX_NAMED_FAILURES} more hosts")
        return "\n".join(lines)

    def timeline(self) -> list[tuple[float, str]]:
        """Returns the seconds since the start, and what happened then."""
        steps = list(self._own_steps)
        steps += [(step.time, step.what) for step in self._handle.request(GetTimeline())]
        for event in self._handle.request(GetEvents()).events:
            if event.kind is EventKind.NODE_STATE:
                steps.append((event.time, event.message))
        finished_at, _ = self._own_steps[-1]
        return sorted((at - self._started_at, what) for at, what in steps if at <= finished_at)

    def _describe_timeout(self, progress: Progress) -> str:
        return f"The cluster did not start within start_timeout ({self._timeout_s:g} s): {progress.waiting_for}."

    def _long_wait(self, progress: Progress) -> str:
        """Returns what the start waits for, if nothing has happened for a while. The first time, that is an event."""
        event_count = self._handle.request(GetEvents(since=self._event_count)).count
        if event_count != self._event_count:
            self._event_count = event_count
            self._last_event_at = time.monotonic()
        if progress.waiting_for == self._said_waiting_for:
            return progress.waiting_for
        if time.monotonic() - self._last_event_at < SAY_WAITING_AFTER_S:
            return ""
        self._said_waiting_for = progress.waiting_for
        self._handle.request(RecordEvent(EventKind.WAITING, progress.waiting_for))
        return progress.waiting_for

    def _prove(self) -> str | None:
        failure = None
        for _ in range(PROOF_ATTEMPTS):
            try:
                self._run_a_task_on_every_node()
                return None
            except Exception as error:
                if self._session.generation == 0 and self._seconds_left() <= 0:
                    return self._describe_timeout(self._handle.progress())
                failure = f"The nodes are up, but a task cannot run on them: {error}"
        return failure

    def _run_a_task_on_every_node(self) -> None:
        Waiter(self._handle, self._session).for_nodes(None, max(0.1, self._seconds_left()))
        self._own_steps.append((time.time(), "the driver is connected"))
        run_a_task_on_every_node(self._handle, max(1, self._seconds_left()))
        self._own_steps.append((time.time(), "a task ran on every node"))

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()


class Waiter:
    """Each wait also lasts until the session has followed the cluster, so that the caller can use Ray at once."""

    def __init__(self, handle: ClusterHandle, session: RaySession) -> None:
        self._handle = handle
        self._session = session

    def until(self, is_done: Callable[[Progress], bool], timeout_s: float | None, failure: str) -> Progress:
        started_at = time.monotonic()

        def is_done_and_ready(progress: Progress) -> bool:
            return is_done(progress) and progress.is_ready

        while True:
            progress = self._handle.wait_until(is_done_and_ready, timeout_s, failure, started_at)
            has_followed = self._session.await_generation(progress.generation, SESSION_POLL_S)
            if self._session.end_reason:
                raise ClusterError(self._session.end_reason)
            if has_followed:
                return progress
            if timeout_s is not None and time.monotonic() - started_at > timeout_s:
                raise WaitTimeout(f"{failure} within {timeout_s:g} s: waiting for the driver to connect to Ray")

    def for_nodes(self, count: int | None, timeout_s: float | None, group: str | None = None) -> None:
        """Waits for `count` nodes, by default each group's MIN. Raises at once if they cannot come."""

        def scopes(progress: Progress) -> Sequence[Progress | GroupProgress]:
            if group is None:
                return [progress] if count else list(progress.groups.values()) or [progress]
            if group not in progress.groups:
                raise no_such_group(group, progress.groups)
            return [progress.groups[group]]

        def has_enough(progress: Progress, scope: Progress | GroupProgress) -> bool:
            needed = count or scope.min_nodes
            is_beyond_max = needed > scope.max_nodes and not scope.follows_executors
            if is_beyond_max and timeout_s is None:
                raise ConfigError(
                    f"{needed} nodes will never run, because MAX is {scope.max_nodes}. Call scale() first."
                )
            if progress.state is ClusterState.PROTECTED and scope.ranked_nodes < needed:
                raise ClusterError(f"The cluster is PROTECTED: {progress.reason}")
            return scope.healthy_nodes >= needed

        def all_have_enough(progress: Progress) -> bool:
            return all(has_enough(progress, scope) for scope in scopes(progress))

        shown_count = count or sum(scope.min_nodes for scope in scopes(self._handle.progress()))
        of_group = f" of group {group}" if group else ""
        self.until(all_have_enough, timeout_s, f"{shown_count} nodes{of_group} did not run")

    def for_replacement(self, rank: int, old_node_id: str, timeout_s: float) -> None:
        self._handle.wait_for_replacement(rank, old_node_id, timeout_s)
        self.until(lambda progress: True, timeout_s, f"Rank {rank} was not replaced")


def say(text: str) -> None:
    """Writes a line to stderr, unless that is closed or missing."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"zoo_cluster: {text}\n")


class StartDisplay:
    """Shows a card that updates itself in a notebook. Elsewhere it is silent, unless the start has to wait."""

    def __init__(self, status_url: str | None = None) -> None:
        self.in_notebook = links.in_notebook()
        self._status_url = status_url
        self._display: Any = None
        self._shown_states: object = None
        self._last_said = ""

    def __call__(self, snapshot: Snapshot, waiting: str) -> None:
        if self.in_notebook:
            self._update_card(snapshot, waiting)
        elif waiting and waiting != self._last_said:
            self._last_said = waiting
            say(waiting)

    def _update_card(self, snapshot: Snapshot, waiting: str) -> None:
        from IPython.display import display

        node_states = [(node.id, node.state) for node in snapshot.nodes]
        states = (snapshot.state, waiting, node_states, snapshot.dead_workers)
        if states == self._shown_states:
            return
        self._shown_states = states
        content = {"text/html": card(snapshot, waiting, self._status_url), "text/plain": headline(snapshot)}
        if self._display is None:
            self._display = display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)

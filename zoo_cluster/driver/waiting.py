"""Waits for a cluster that this process has a Ray session with."""

import time
from collections.abc import Callable, Sequence

from ..wire.errors import ClusterError, ConfigError, WaitTimeout
from ..wire.states import ClusterState
from ..wire.views import GroupProgress, Progress, no_such_group
from .handle import ClusterHandle
from .ray_session import RaySession

SESSION_POLL_S = 0.25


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

"""When the controller's thread waits, and when it runs a pass. This is the one place where the core gets real time.

The core says when a pass is due. The schedule keeps a busy cluster from spending all its time on passes, and an idle
one from spending it on waking up.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..wire.event_loop import EventLoop
from ..wire.states import ClusterState
from .core.core import Core
from .core.health import LARGE_CLUSTER_NODES

MAX_WAIT_S = 0.25
MAX_CLOCK_STEP_S = 0.5  # more than any wait, so only a pause of this process reaches it
PERIODIC_INTERVAL_S = 0.5
REST_PER_PASS_SECOND = 4  # so that passes take a fifth of this thread's time, until the rest reaches its limit
MAX_REST_S = 0.5
NAP_PER_NODE_S = 0.00005
MAX_NAP_S = 0.05


class Schedule:
    """Paces one turn of the service's loop: `wait`, `advance_clock`, and then whatever is due."""

    def __init__(self, core: Core, loop: EventLoop) -> None:
        self._core = core
        self._loop = loop
        self._next_periodic = 0.0
        self._rest_until = 0.0
        self._real_time = time.monotonic()

    def wait(self, max_wait_s: float = MAX_WAIT_S) -> None:
        """Serves the loop once. It returns when something has arrived, or a pass may be due."""
        core = self._core
        due_at = self._rest_until if core.pass_is_due else core.next_alarm
        wait_s = max(0, min(max_wait_s, MAX_WAIT_S, due_at - core.now))
        if nap_s := min(wait_s, self._nap_s()):
            time.sleep(nap_s)
        self._loop.run_once(wait_s - nap_s)

    def _nap_s(self) -> float:
        """Waking up costs several times as much as a heartbeat, so a large cluster at rest lets them gather."""
        query = self._core.query
        if query.node_count <= LARGE_CLUSTER_NODES or query.state is not ClusterState.RUNNING or self._core.pass_is_due:
            return 0
        return min(MAX_NAP_S, NAP_PER_NODE_S * query.node_count)

    def advance_clock(self) -> None:
        """The core's clock stands nearly still while this process does, so that no agent is blamed for our pause."""
        earlier = self._real_time
        self._real_time = time.monotonic()
        self._core.advance(min(self._real_time - earlier, MAX_CLOCK_STEP_S))

    @property
    def pass_is_due(self) -> bool:
        return self._core.pass_is_due and self._core.now >= self._rest_until

    @contextmanager
    def timing_pass(self) -> Iterator[None]:
        """The longer a pass takes, the more news gathers for the next."""
        began_at = time.monotonic()
        yield
        self.advance_clock()
        self._rest_until = self._core.now + min(MAX_REST_S, REST_PER_PASS_SECOND * (time.monotonic() - began_at))

    def take_periodic_turn(self) -> bool:
        """Returns True twice a second, for the timeouts that lie outside the core."""
        if self._core.now < self._next_periodic:
            return False
        self._next_periodic = self._core.now + PERIODIC_INTERVAL_S
        return True

"""Says who copies a parcel from whom, so that the source itself sends it only twice, however many nodes want it.

Each holder serves two others at a time, and each of those is a holder afterwards. So the copies triple with every
round. A node that finds no free holder waits for one. A depot on the same host goes before all, because its files can
be linked, and a node also waits for one that is still fetching.

A node that falls silent loses its turn, and a holder that does not deliver is dropped. If none is left, the source
sends the parcel again.

Spark's broadcast would need a task slot on the node's executor, which may have none free, and Spark Connect has no
broadcast. Ray's object store is not there before Ray is, and would take the tasks' memory.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..wire.messages.client import Copying
from ..wire.messages.environment import Holder, Received, Spoiled, Turn
from ..wire.stream import Done, Patience, Stream

UPLOADS_AT_ONCE = 2
SHOW_AFTER_S = 2.0
SHOW_INTERVAL_S = 0.25
MAX_GAP_S = 0.5  # between two copies that the user sees as one wait, such as those of a library's requirements
_FETCHER_PATIENCE = Patience(20.0)  # longer than a fetcher's own with a holder


@dataclass
class Swarm:
    """Who has one parcel, and who is getting it. None stands for the source."""

    holders: dict[Holder, None] = field(default_factory=dict)  # oldest first
    fetching: dict[Holder, Holder | None] = field(default_factory=dict)  # with whom each one asks

    def choices(self, fetcher: Holder) -> list[Holder | None]:
        """Returns whom it may ask now, best first."""
        others = [holder for holder in self.holders if holder != fetcher]
        if neighbours := [holder for holder in others if holder.host_id == fetcher.host_id]:
            return [*neighbours]
        if any(each.host_id == fetcher.host_id for each in self.fetching):
            return []
        uploads = Counter(self.fetching.values())
        candidates: list[Holder | None] = [*others] or [None]
        return sorted((each for each in candidates if uploads[each] < UPLOADS_AT_ONCE), key=uploads.__getitem__)


@dataclass(eq=False)
class _Copy:
    label: str
    size: int
    done: int = 0


class Tracker:
    """Each `serve` runs on a thread of its own. `on_progress` is called under the lock, and must not block."""

    def __init__(self, on_progress: Callable[[Copying], None]) -> None:
        self._on_progress = on_progress
        self._changed = threading.Condition()
        self._swarms: dict[str, Swarm] = {}
        self._copies: list[_Copy] = []
        self._finished_bytes = 0  # of the present wait
        self._began_at = self._ended_at = self._shown_at = 0.0

    def serve(self, stream: Stream, key: str, fetcher: Holder, label: str, size: int) -> bool:
        """Gives the fetcher its turn, and follows it. Returns whether it has the parcel."""
        copy = _Copy(label, size)
        with self._changed:
            swarm = self._swarms.setdefault(key, Swarm())
            self._begin(copy)
            holder = swarm.fetching[fetcher] = self._changed.wait_for(lambda: swarm.choices(fetcher))[0]
        outcome = None
        try:
            stream.wait_with(_FETCHER_PATIENCE)
            stream.send(Turn(size, holder))
            while isinstance(outcome := stream.receive(Received | Done | Spoiled), Received):
                with self._changed:
                    copy.done = outcome.size
                    self._show()
        finally:
            with self._changed:
                del swarm.fetching[fetcher]
                if isinstance(outcome, Done):
                    swarm.holders[fetcher] = None
                    copy.done = size
                elif isinstance(outcome, Spoiled) and holder:
                    swarm.holders.pop(holder, None)
                self._end(copy)
                self._changed.notify_all()
        return isinstance(outcome, Done)

    def forget(self, node_id: str) -> None:
        """The node has ended. Each fetcher that was sent to a silent host would wait for it first."""
        with self._changed:
            for swarm in self._swarms.values():
                swarm.holders = {holder: None for holder in swarm.holders if holder.node_id != node_id}
            self._changed.notify_all()

    def _begin(self, copy: _Copy) -> None:
        if not self._copies and time.monotonic() - self._ended_at > MAX_GAP_S:
            self._began_at = time.monotonic()
            self._finished_bytes = 0
        self._copies.append(copy)

    def _end(self, copy: _Copy) -> None:
        self._copies.remove(copy)
        self._finished_bytes += copy.done
        self._ended_at = time.monotonic()
        if not self._copies and self._shown_at:
            self._on_progress(Copying(copy.label, self._finished_bytes, self._finished_bytes, is_over=True))
            self._shown_at = 0.0

    def _show(self) -> None:
        now = time.monotonic()
        if now - self._began_at > SHOW_AFTER_S and now - self._shown_at > SHOW_INTERVAL_S:
            self._shown_at = now
            label = max(self._copies, key=lambda copy: copy.size).label
            done = self._finished_bytes + sum(copy.done for copy in self._copies)
            self._on_progress(Copying(label, done, self._finished_bytes + sum(copy.size for copy in self._copies)))

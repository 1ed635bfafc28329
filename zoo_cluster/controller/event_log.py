"""Where events go: a bounded list, from which the owner gets them, and the run's folder under `log_dir`."""

import errno
import itertools
import time
from collections import deque
from collections.abc import Iterable

from ..wire.events import MAX_KEPT_EVENTS, Event, EventKind
from ..wire.views import NodeView
from .log_folder import LogFolder

MIN_SECRET_LENGTH = 8  # a shorter one would match ordinary words


class EventLog:
    """Records events with the secrets taken out. It never waits for a disk."""

    def __init__(self, folder: LogFolder | None, secrets: Iterable[str | None]) -> None:
        self._folder = folder
        self._secrets = [secret for secret in secrets if secret and len(secret) >= MIN_SECRET_LENGTH]
        self._events: deque[Event] = deque(maxlen=MAX_KEPT_EVENTS)
        self._folder_error_is_recorded = False
        self.count = 0

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def record(
        self,
        kind: EventKind,
        message: str,
        node: NodeView | None = None,
        state: str | None = None,
        host: str | None = None,
    ) -> None:
        if node is None:
            event = Event(time.time(), kind, self.redact(message), state, host=host)
        else:
            event = Event(time.time(), kind, self.redact(message), state, node.id, node.last_rank, node.host)
        self._events.append(event)
        self.count += 1
        if self._folder:
            self._folder.append_event(event)

    def since(self, count: int) -> list[Event]:
        """Returns the events after the first `count`, as far as they are still kept."""
        wanted = max(0, self.count - count)
        newest_first = list(itertools.islice(reversed(self._events), wanted))
        return newest_first[::-1]

    def record_folder_error(self) -> None:
        """Makes one event of the first write under `log_dir` that failed."""
        if self._folder is None or self._folder_error_is_recorded:
            return
        error = self._folder.first_error
        if error is None:
            return
        self._folder_error_is_recorded = True
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        kind = EventKind.DISK_FULL if is_full else EventKind.WARNING
        self.record(kind, f"cannot write under log_dir: {error}")

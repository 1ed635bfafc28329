"""Events, and their stored form."""

import json
from dataclasses import asdict
from typing import Any

from .errors import ClusterError
from .immutable import immutable, known_fields
from .states import Word
from .units import format_clock

FORMAT_VERSION = 1
MAX_KEPT_EVENTS = 10_000


class EventKind(Word):
    CLUSTER_STATE = "cluster_state"
    NODE_STATE = "node_state"
    MEMBERSHIP = "membership"
    RANK = "rank"
    SCALE = "scale"
    LEAVING = "leaving"
    GCS = "gcs"
    HEAD_LOST = "head_lost"
    BOOTSTRAP_FAILURE = "bootstrap_failure"
    DRIVER = "driver"
    ORPHAN = "orphan"
    HOST = "host"
    EXECUTOR_LOST = "executor_lost"
    WAITING = "waiting"
    INFEASIBLE = "infeasible"
    CONFIG = "config"
    CONFIG_ERROR = "config_error"
    HOOK_ERROR = "hook_error"
    TOOL = "tool"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    WARNING = "warning"
    ERROR = "error"


@immutable
class Event:
    """One thing that happened to a cluster. `time` is in seconds since the epoch."""

    time: float
    kind: EventKind
    message: str
    state: str | None = None
    node: str | None = None
    rank: int | None = None
    host: str | None = None

    def __str__(self) -> str:
        return f"{format_clock(self.time)} {self.kind}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, with the format's version."""
        return {"version": FORMAT_VERSION, **asdict(self), "kind": self.kind.value}

    def to_json(self) -> str:
        """Returns the event as a line of `events.jsonl`."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Event":
        """Reads the result of `to_dict()`. An unknown field is ignored, and an unknown kind is kept."""
        version = stored.get("version")
        if version != FORMAT_VERSION:
            raise ClusterError(f"this release reads events of version {FORMAT_VERSION}, not {version}")
        values = known_fields(cls, stored)
        values["kind"] = EventKind.from_stored(stored["kind"])
        return cls(**values)

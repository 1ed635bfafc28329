"""The states of a cluster and of a node, and every change that is allowed."""

from enum import Enum
from typing import Any, TypeVar

AnyWord = TypeVar("AnyWord", bound="Word")


class Word(str, Enum):
    """An enumeration that compares, prints and serializes as its text."""

    def __str__(self) -> str:
        return str(self.value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Lets a value that only a later release knows be copied and pickled too."""
        return type(self).from_stored, (self.value,)

    @classmethod
    def from_stored(cls: type[AnyWord], text: str) -> AnyWord:
        """Like `cls(text)`, for what users have stored. A value that only a later release knows is kept as it is."""
        try:
            return cls(text)
        except ValueError:
            unknown = str.__new__(cls, text)
            unknown._name_ = text.upper()
            unknown._value_ = text
            return unknown


class ClusterState(Word):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    RECOVERING = "RECOVERING"
    DEGRADED = "DEGRADED"
    PAUSED = "PAUSED"
    PROTECTED = "PROTECTED"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"
    FAILED = "FAILED"


class NodeState(Word):
    LAUNCHING = "LAUNCHING"  # a Spark task is starting the agent
    WAITING = "WAITING"  # the agent is up, and waits for the head
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    SUSPECT = "SUSPECT"  # the agent is silent, within its lease
    RESTARTING = "RESTARTING"  # Ray is down, and will start again in place
    DRAINING = "DRAINING"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"
    LOST = "LOST"


MANAGED = {
    ClusterState.RUNNING,
    ClusterState.RECOVERING,
    ClusterState.DEGRADED,
    ClusterState.PAUSED,
    ClusterState.PROTECTED,
}
ENDED = {ClusterState.STOPPED, ClusterState.FAILED}

CLUSTER_MOVES: dict[ClusterState, set[ClusterState]] = {
    ClusterState.STARTING: {ClusterState.RUNNING, ClusterState.STOPPING},
    **{state: (MANAGED - {state}) | {ClusterState.STOPPING} for state in MANAGED},
    ClusterState.STOPPING: ENDED,
    ClusterState.STOPPED: set(),
    ClusterState.FAILED: set(),
}

_STOP_OR_LOSS = {NodeState.STOPPING, NodeState.LOST}
NODE_MOVES: dict[NodeState, set[NodeState]] = {
    NodeState.LAUNCHING: {NodeState.WAITING, *_STOP_OR_LOSS},
    NodeState.WAITING: {NodeState.STARTING, *_STOP_OR_LOSS},
    NodeState.STARTING: {NodeState.RUNNING, NodeState.RESTARTING, *_STOP_OR_LOSS},
    NodeState.RUNNING: {NodeState.SUSPECT, NodeState.RESTARTING, NodeState.DRAINING, *_STOP_OR_LOSS},
    NodeState.SUSPECT: {NodeState.RUNNING, NodeState.RESTARTING, *_STOP_OR_LOSS},
    NodeState.RESTARTING: {NodeState.STARTING, *_STOP_OR_LOSS},
    NodeState.DRAINING: {NodeState.RUNNING, *_STOP_OR_LOSS},
    NodeState.STOPPING: {NodeState.STOPPED, NodeState.LOST},
    NodeState.STOPPED: set(),
    NodeState.LOST: set(),
}

"""What the controller remembers of a host on which nodes have failed."""

from dataclasses import dataclass, field


@dataclass
class HostRecord:
    """The recent failures of one host. It is dropped once the host has been sound for a while."""

    first_failed_at: float
    changed_at: float  # its last failure, or its return
    failure_times: list[float] = field(default_factory=list)
    last_cause: str = ""
    cannot_start: bool = False  # a node failed to start there, and none has come up since
    lost_a_node: bool = False  # its last failure cost a node, and nothing has come up there since
    times_set_aside: int = 0
    is_set_aside: bool = False  # until a node runs there again
    retry_at: float | None = None  # set while it gets no new node

    @property
    def is_barred(self) -> bool:
        return self.retry_at is not None

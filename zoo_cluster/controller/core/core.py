"""The controller's decisions, behind one interface. It does no I/O, and its time is an input."""

from ...wire.settings import Settings
from ...wire.specs import NO_DRIVER_SHARE, DriverShare
from .commands import Commands
from .effects import Effect
from .gcs_calls import GcsCalls
from .observations import Observations
from .queries import Queries
from .reconciler import Reconciler
from .store import ClusterStore


class Core:
    """Observations and commands go in, and effects and immutable answers come out. One thread owns it."""

    def __init__(self, settings: Settings, driver_host: str, driver_share: DriverShare = NO_DRIVER_SHARE) -> None:
        self._store = ClusterStore(settings, driver_host, driver_share)
        gcs_calls = GcsCalls(self._store)
        self._reconciler = Reconciler(self._store, gcs_calls)
        self.observe = Observations(self._store, gcs_calls)
        self.command = Commands(self._store)
        self.query = Queries(self._store)

    @property
    def now(self) -> float:
        """The seconds that `advance` has been given."""
        return self._store.now

    @property
    def pass_is_due(self) -> bool:
        """Whether something happened that should not wait for the next routine pass."""
        return self._store.pass_is_due

    def advance(self, seconds: float) -> None:
        self._store.now += seconds

    def request_pass(self) -> None:
        self._store.request_pass()

    def run_pass(self) -> None:
        self._reconciler.run_pass()

    def take_effects(self) -> list[Effect]:
        """Returns the effects that were queued since the last call, in the order in which to carry them out."""
        return self._store.take_effects()

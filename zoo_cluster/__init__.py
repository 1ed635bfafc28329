"""Run Ray inside Spark executors.

Names load on first use, so that importing the package loads neither Ray nor PySpark.
"""

from .wire import RELEASE

__version__ = RELEASE

TYPE_CHECKING = False  # importing `typing` would double the start time of every per-worker helper
if TYPE_CHECKING:
    from .attachment import attach as attach
    from .context import RayContext as RayContext
    from .node.membership import membership as membership
    from .process import ProcessInfo as ProcessInfo
    from .process import ProcessMonitor as ProcessMonitor
    from .sessions import init_spark_on_local as init_spark_on_local
    from .sessions import init_spark_on_yarn as init_spark_on_yarn
    from .storage.lookup import get_storage as get_storage
    from .view.monitor import ClusterMonitor as ClusterMonitor
    from .view.status import Status as Status
    from .wire.errors import ClusterError as ClusterError
    from .wire.errors import ConfigError as ConfigError
    from .wire.errors import Evacuate as Evacuate
    from .wire.errors import HeadLostError as HeadLostError
    from .wire.errors import StartupError as StartupError
    from .wire.errors import WaitTimeout as WaitTimeout
    from .wire.events import Event as Event
    from .wire.events import EventKind as EventKind
    from .wire.snapshot import Membership as Membership
    from .wire.states import ClusterState as ClusterState
    from .wire.states import NodeState as NodeState

_PUBLIC_MODULES = ("process", "spark", "testing", "utils")
_NAMES_BY_MODULE = {
    "attachment": ["attach"],
    "node.membership": ["membership"],
    "context": ["RayContext"],
    "wire.errors": ["ClusterError", "ConfigError", "Evacuate", "HeadLostError", "StartupError", "WaitTimeout"],
    "wire.events": ["Event", "EventKind"],
    "wire.snapshot": ["Membership"],
    "wire.states": ["ClusterState", "NodeState"],
    "process": ["ProcessInfo", "ProcessMonitor"],
    "sessions": ["init_spark_on_local", "init_spark_on_yarn"],
    "storage.lookup": ["get_storage"],
    "view.monitor": ["ClusterMonitor"],
    "view.status": ["Status"],
}
__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

if __name__ == "zoo_cluster" and str(__spec__.origin).endswith(".pyc"):  # a node's archive, which holds only a part
    import sys

    from .node.unshipped import UnshippedFinder

    sys.meta_path.append(UnshippedFinder(sys.modules[__name__], [*_PUBLIC_MODULES, *_NAMES_BY_MODULE]))


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _PUBLIC_MODULES:
        return import_module(f".{name}", __name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

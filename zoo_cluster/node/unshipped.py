"""What a task or a Ray job gets when it imports a part of this package that the node's archive does not hold.

The archive comes first on a node's path, so that the node's own code is always the driver's release. That hides a
zoo_cluster that is installed there. If that one is the same release, it supplies the rest.

Otherwise the public names can still be imported, because a user's module may name RayContext at its top and yet have
functions for tasks. Such a name raises only when it is used.

Every Python process of a node imports this, so it imports nothing before it is needed.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import NoReturn


class UnshippedFinder:
    """Belongs last on `sys.meta_path`, where it is asked only for modules that nobody has found."""

    def __init__(self, package: "ModuleType", public_modules: "Iterable[str]") -> None:
        self._package = package
        self._public_modules = [f"{package.__name__}.{name}." for name in public_modules]

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if not name.startswith(f"{self._package.__name__}."):
            return None
        from importlib.machinery import ModuleSpec, PathFinder

        if folder := self._installed_folder():
            return PathFinder.find_spec(name, ["/".join([folder, *name.split(".")[1:-1]])])
        if any(public.startswith(f"{name}.") for public in self._public_modules):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        raise ModuleNotFoundError(self._explain(name), name=name)

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        def stand_in(name: str) -> type:
            if name.startswith("_"):  # tools look for such names in every module
                raise AttributeError(name)
            vars(module)[name] = _Unusable(name, (), {"__module__": module.__name__, "_reason": self._explain(name)})
            return getattr(module, name)

        vars(module)["__getattr__"] = stand_in

    def _installed_folder(self) -> str | None:
        """Asks each finder as if there were no archive. An editable install has one of its own."""
        from importlib.machinery import PathFinder

        name = self._package.__name__
        elsewhere = [entry for entry in sys.path if f"{entry}/{name}" not in self._package.__path__]
        for finder in (each for each in sys.meta_path if hasattr(each, "find_spec")):  # an old library's may lack it
            spec = finder.find_spec(name, elsewhere if finder is PathFinder else None)
            if spec and spec.origin and spec.origin.endswith("/__init__.py"):
                folder = spec.origin.removesuffix("/__init__.py")
                return folder if _release_in(folder) == self._package.__version__ else None
        return None

    def _explain(self, name: str) -> str:
        return (
            f"{name} is not in the part of zoo_cluster that is shipped to the nodes. Use it in the driver, "
            f"or install zoo_cluster {self._package.__version__} on the executors."
        )


def _release_in(folder: str) -> str | None:
    """An import would find the archive's `wire`, which is loaded already."""
    import runpy

    try:
        return runpy.run_path(f"{folder}/wire/__init__.py").get("RELEASE")
    except OSError:
        return None


class _Unusable(type):
    """Makes stand-ins. They are classes, so that annotations, `isinstance` and pickles can name them."""

    _reason: str

    def __call__(cls, *_: object, **__: object) -> "NoReturn":
        from ..wire.errors import ClusterError

        raise ClusterError(cls._reason)

    def __getattr__(cls, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls()

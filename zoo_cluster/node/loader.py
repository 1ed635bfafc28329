"""Imports this package from an archive in memory, in a Spark task or a new agent.

The text of this file runs where nothing of the package is installed, so it may import only the standard library.
"""

import importlib
import importlib.machinery
import io
import marshal
import sys
import zipfile
from types import ModuleType

PACKAGE = "zoo_cluster"
PYC_HEADER_BYTES = 16


class ArchiveImporter:
    """Finds and loads the archive's modules, as a package with the name `alias`."""

    def __init__(self, archive: bytes, alias: str) -> None:
        self._files = zipfile.ZipFile(io.BytesIO(archive))
        self._file_names = set(self._files.namelist())
        self._alias = alias

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name.partition(".")[0] != self._alias:
            return None
        stem = PACKAGE + name.removeprefix(self._alias).replace(".", "/")
        for file in (f"{stem}/__init__.pyc", f"{stem}.pyc"):
            if file in self._file_names:
                is_package = "/__init__." in file
                return importlib.machinery.ModuleSpec(name, self, origin=file, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        bytecode = self._files.read(module.__spec__.origin)[PYC_HEADER_BYTES:]
        exec(marshal.loads(bytecode), vars(module))


def load(archive: bytes, alias: str, module: str) -> ModuleType:
    """Imports one module of the archive. The alias keeps this copy apart from any other in a reused Spark worker."""
    if alias not in sys.modules:
        sys.meta_path.insert(0, ArchiveImporter(archive, alias))  # type: ignore[arg-type]
    return importlib.import_module(f"{alias}.{module}")


def start(archive: bytes, module: str, arguments: list[object]) -> None:
    """Runs the module's `main`, in an interpreter that was started for it."""
    load(archive, PACKAGE, module).main(archive, *arguments)

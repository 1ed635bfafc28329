"""Import this package from an archive in memory. The text of this file runs where nothing of it is installed."""

import importlib
import importlib.machinery
import io
import marshal
import sys
import zipfile
from types import ModuleType

PACKAGE = "zoo_cluster"


class ArchiveImporter:
    def __init__(self, archive: bytes, alias: str) -> None:
        self.files, self.alias = zipfile.ZipFile(io.BytesIO(archive)), alias
        self.names = set(self.files.namelist())

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name.partition(".")[0] != self.alias:
            return None
        stem = PACKAGE + name[len(self.alias) :].replace(".", "/")
        for file, is_package in ((f"{stem}/__init__.pyc", True), (f"{stem}.pyc", False)):
            if file in self.names:
                return importlib.machinery.ModuleSpec(name, self, origin=file, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        exec(marshal.loads(self.files.read(module.__spec__.origin)[16:]), vars(module))


def load(archive: bytes, alias: str, module: str) -> ModuleType:
    """An alias keeps this copy apart from any other in a reused Spark worker."""
    if alias not in sys.modules:
        sys.meta_path.insert(0, ArchiveImporter(archive, alias))  # type: ignore[arg-type]
    return importlib.import_module(f"{alias}.{module}")


def start(archive: bytes, module: str, argument: object) -> None:
    load(archive, PACKAGE, module).main(archive, argument)

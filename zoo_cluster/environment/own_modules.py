"""Finds, in a user's process, the top-level modules that are the program's own: all that it can import from outside
the standard library and its folders of libraries. That is beside its script, on its PYTHONPATH, or an editable install.

It only lists names and paths. No file is read before a task imports it.
"""

import importlib.util
import itertools
import os
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import ModuleSpec

from . import installed, own_files

MAX_SEARCHED_ENTRIES = 100  # of a folder that may be a namespace package, or a million images
_NEVER_OWN = installed.NEVER_SUPPLIED | {"ray", "__main__"}
Paths = dict[str, list[str]]


class OwnModuleSearch:
    """A folder that comes on `sys.path` later counts as the program's own, whatever is in it."""

    def __init__(self) -> None:
        self.library_folders = installed.library_folders(sys.path)
        self._standard = {sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")}
        self._editable: dict[str, list[str]] = {}  # the modules of each distribution, by its path

    def watched_folders(self) -> list[str]:
        """Returns those whose change may change the result, or the libraries."""
        return [*filter(self._is_own, _search_path()), *self.library_folders]

    def find(self) -> Paths:
        search_path = _search_path()
        found: Paths = {}
        namespaces: Paths = {}
        for folder in filter(self._is_own, search_path):
            for name, path in installed.top_level([folder]).items():
                if own_files.is_namespace([path]) and not os.path.isfile(f"{path}.py"):
                    if name in sys.modules or _holds_code(path, depth=2):
                        namespaces.setdefault(name, []).append(path)
                elif name not in found:
                    stem = os.path.join(folder, name)
                    found[name] = own_files.find_module(name, [folder]) if os.path.isdir(stem) else [path]
        found = namespaces | found
        others = [folder for folder in search_path if not self._is_own(folder)]
        for name in found.keys() & installed.top_level(others).keys():  # the order of the folders decides
            paths = own_files.find_module(name, search_path)
            found[name] = [path for path in paths if self._is_own(os.path.dirname(path))]
        found = self._editable_modules() | found | self._loaded_modules()
        return {name: paths for name, paths in found.items() if paths and name not in _NEVER_OWN}

    def _is_own(self, folder: str) -> bool:
        for libraries in self.library_folders:
            if folder == libraries:
                return False
            if folder.startswith(f"{libraries}/"):  # a .pth file has added it, or else a library for itself
                return not own_files.is_package(os.path.join(libraries, folder[len(libraries) + 1 :].partition("/")[0]))
        is_standard = any(f"{folder}/".startswith(f"{standard}/") for standard in self._standard)
        return not is_standard and os.path.isdir(folder)

    def _loaded_modules(self) -> Paths:
        """What is loaded is what the program means, however `sys.path` has changed since."""
        found = {}
        is_own: dict[str, bool] = {}
        for name, module in list(sys.modules.items()):
            spec = None if "." in name else installed.attributes_of(module).get("__spec__")
            if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location and spec.origin:
                path = _path_of(spec.origin)
                folder = os.path.dirname(path)
                if folder not in is_own:
                    is_own[folder] = self._is_own(folder)
                if is_own[folder]:
                    found[name] = [path]
        return found

    def _editable_modules(self) -> Paths:
        """Most are on `sys.path`. The others have a finder of their own, so Python is asked where they are."""
        found = {}
        for entry in installed.metadata_entries(self.library_folders):
            if entry.path not in self._editable:
                each = installed.Distribution(entry.path)
                is_editable = '"editable":true' in each.read("direct_url.json").replace(" ", "")
                names = each.read("top_level.txt").split() or [each.name.replace("-", "_")] if is_editable else []
                self._editable[entry.path] = names
            for name in self._editable[entry.path]:
                if installed.attributes_of(sys.modules.get(name)).get("__file__"):  # it is among the loaded ones
                    continue
                with suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(name)
                    if spec and spec.origin and self._is_own(os.path.dirname(_path_of(spec.origin))):
                        found[name] = [_path_of(spec.origin)]
                    elif spec and not spec.origin:
                        found[name] = list(filter(os.path.isdir, spec.submodule_search_locations or ()))
        return found


def _search_path() -> list[str]:
    """On a laptop, Ray gives its workers the driver's working folder too."""
    entries = [entry for entry in (*sys.path, "") if isinstance(entry, str)]
    with suppress(FileNotFoundError):  # the working folder was deleted
        return list(dict.fromkeys(map(os.path.abspath, entries)))
    return list(filter(os.path.isabs, entries))


def _path_of(origin: str) -> str:
    return os.path.abspath(origin.removesuffix("/__init__.py"))


def _holds_code(folder: str, depth: int) -> bool:
    """A folder for results must not count, because each new name gives the program new workers."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, MAX_SEARCHED_ENTRIES):
            if entry.name.endswith(".py"):
                return True
            if depth > 1 and entry.name.isidentifier() and entry.is_dir() and _holds_code(entry.path, depth - 1):
                return True
    return False

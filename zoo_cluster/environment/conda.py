"""The shared libraries of a conda environment, which lie outside site-packages and belong to no Python distribution.

conda's own records say which packages a Python package depends on. Each of those is a parcel, in the layout of the
prefix, where the relative paths that conda builds into its binaries find it.

A process holds one library of each name, and the executor's Python brings some of its own, which are often older:

- conda's OpenSSL and SQLite travel under other names, so both kinds can be loaded side by side.
- Two C++ libraries cannot, because Ray exports its own to the whole process. So the newer one is loaded before Ray.
"""

import json
import mmap
import os
import re
import stat
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from ..node import parcels
from ..node.parcels import Contents, Edited, Entry
from . import installed

_CXX_PACKAGES = ("libgcc", "libstdcxx", "libgcc-ng", "libstdcxx-ng")
_RENAMED = re.compile(rb"lib(?:ssl|crypto|sqlite3)\.(s)o\.[\d.]+\0")  # to .zo, which is as long
_USED_AT_RUN_TIME = re.compile(r"(lib|share|etc|ssl)/")
_NOT_USED = re.compile(r"share/(doc|man|info|licenses|gdb)/|lib/(cmake|pkgconfig)/|.*\.a$")
_SITE_PACKAGES = re.compile(r"lib/python[\d.t]+/site-packages/[^/]+")


class CondaPackage:
    """One that holds no Python module."""

    def __init__(self, prefix: str, record: dict[str, Any]) -> None:
        self._prefix = prefix
        self._files = [file for file in record["files"] if _USED_AT_RUN_TIME.match(file) and not _NOT_USED.match(file)]
        self.name = record["name"]
        self.version = record["version"]
        self.label = f"{self.name} {self.version}"
        self.key = parcels.key_of(prefix, self.name, self.version, record.get("build"))
        wanted = re.search(r"__glibc >=(\d+)\.(\d+)", " ".join(record.get("depends", ())))
        self.oldest_glibc = tuple(map(int, wanted.groups())) if wanted else ()

    def __bool__(self) -> bool:
        return bool(self._files)

    def contents(self) -> Contents:
        """Links stay links: as copies, one BLAS under four names would be loaded four times."""
        contents: Contents = {}
        for file in self._files:
            path = os.path.join(self._prefix, file)
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    target = os.path.relpath(
                        os.path.join(os.path.dirname(path), os.readlink(path)), os.path.dirname(path)
                    )
                    contents[Entry(file, stat.S_IFLNK, target=target)] = path
                else:
                    contents[parcels.entry_of(file, status)] = path
                if _RENAMED.fullmatch(os.fsencode(f"{os.path.basename(file)}\0")):
                    contents[Entry(file.replace(".so.", ".zo."), stat.S_IFLNK, target=os.path.basename(file))] = path
        return with_private_names(contents)


def with_private_names(contents: Contents) -> Contents:
    return {
        entry: Edited(path, _rename) if isinstance(path, str) and re.search(r"\.so(\.|$)", entry.name) else path
        for entry, path in contents.items()
    }


def _rename(library: mmap.mmap) -> None:
    for place in [name.start(1) for name in _RENAMED.finditer(library)]:
        library[place] = ord("z")


class Conda:
    """The packages of one prefix at one moment. A prefix that is not conda's has none."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._package = cache(self._read_package)

    def needed_by(self, path: str) -> list[CondaPackage]:
        """Returns the packages without Python modules that this entry of site-packages needs."""
        owner = self._owners.get(os.path.relpath(path, self._prefix))
        if owner is None:
            return []
        # `pyarrow` has no files. It joins `pyarrow-core`, which has the modules, with the libraries that some need.
        family = [name for name in self._records if name.partition("-")[0] == owner.partition("-")[0]]
        names = [owner, *(name for name in family if not self._records[name]["files"])]
        for name in names:  # it grows
            for dependency in self._records[name].get("depends", ()):
                needed = dependency.split()[0]
                if needed in self._records and needed not in (*names, "python") and needed not in self._python_packages:
                    names.append(needed)
        # The owner too, whose own shared libraries may lie outside site-packages.
        return list(filter(None, map(self._package, names)))

    def owns(self, path: str) -> bool:
        """Whether conda has installed this entry of site-packages, and not pip."""
        return os.path.relpath(path, self._prefix) in self._owners

    def cxx_packages(self, executors_version: int) -> list[CondaPackage]:
        """Returns those with the C++ library, if that is newer than the executor's."""
        if installed.cxx_version([f"{self._prefix}/lib"]) <= executors_version:
            return []
        return list(filter(None, (self._package(name) for name in _CXX_PACKAGES if name in self._records)))

    def _read_package(self, name: str) -> CondaPackage:
        record = self._records[name]
        outside = [file for file in record["files"] if not _SITE_PACKAGES.match(file)]
        return CondaPackage(self._prefix, {**record, "files": outside})

    @cached_property
    def _records(self) -> dict[str, dict[str, Any]]:
        records = {}
        for entry in installed.listing(os.path.join(self._prefix, "conda-meta")):
            if entry.name.endswith(".json"):
                with suppress(OSError, ValueError, KeyError), open(entry.path, "rb") as file:
                    record = json.load(file)
                    records[record["name"]] = {"files": [], **record, "paths_data": None}
        return records

    @cached_property
    def _owners(self) -> dict[str, str]:
        """The package of each entry of site-packages."""
        return {
            entry[0]: name
            for name, record in self._records.items()
            for file in record["files"]
            if (entry := _SITE_PACKAGES.match(file))
        }

    @cached_property
    def _python_packages(self) -> set[str]:
        return set(self._owners.values())

"""The driver's libraries, as its source offers them. It reads only what some executor's plan needs to know.

A library's parcel has the layout of a prefix, with the modules in `SITE`. So the relative paths by which native code
finds another library's files hold on the node as well.
"""

import errno
import mmap
import os
import re
import stat
import struct
from contextlib import suppress
from functools import cached_property
from importlib.util import MAGIC_NUMBER, cache_from_source

from ..node import parcels
from ..node.parcels import Contents
from . import installed, own_files
from .conda import Conda, CondaPackage, with_private_names
from .installed import Distribution
from .libraries import SITE

_MANYLINUX = re.compile(r"manylinux_(\d+)_(\d+)_")
_OLD_MANYLINUX = {"manylinux1_": (2, 5), "manylinux2010_": (2, 12), "manylinux2014_": (2, 17)}
_PYC_HEADER = struct.Struct("<4sIII")  # the magic number, flags, and the time and size of the source
_GLIBC_SYMBOL = re.compile(rb"\0GLIBC_(\d+)\.(\d+)")


class Library(Distribution):
    """One of the driver's distributions."""

    def __init__(self, path: str, conda: Conda) -> None:
        super().__init__(path)
        self._conda = conda

    @property
    def label(self) -> str:
        return f"{self.name} {self.version}".strip()

    @cached_property
    def key(self) -> str:
        return self._key_now()

    @cached_property
    def shared_libraries(self) -> list[CondaPackage]:
        return self._conda.needed_by(self.path)

    @cached_property
    def is_native(self) -> bool:
        return bool(self._native_files or self.shared_libraries)

    @cached_property
    def oldest_glibc(self) -> tuple[int, ...]:
        """Takes a wheel's word for it. What was built here says nothing, so its files are searched."""
        wheel = self.read("WHEEL")
        declared = [tuple(map(int, version)) for version in _MANYLINUX.findall(wheel)]
        declared += [version for tag, version in _OLD_MANYLINUX.items() if tag in wheel]
        own = min(declared) if declared else max(map(_newest_glibc_symbol, self._native_files), default=())
        return max([own, *(package.oldest_glibc for package in self.shared_libraries)])

    def metadata(self) -> dict[str, str]:
        """Returns the files that tell its version and its entry points. Libraries ask for those before any import."""
        folder = self.metadata_name.removesuffix(".egg-info").removesuffix(".dist-info") + ".dist-info"
        texts = {"METADATA": "\n".join([*self.headers, ""]), "entry_points.txt": self.read("entry_points.txt")}
        return {f"{folder}/{name}": text for name, text in texts.items() if text}

    def contents(self) -> Contents:
        if self._key_now() != self.key:  # the old list of files would name parts of the new version
            raise OSError(errno.ESTALE, f"The driver no longer has {self.label}. A new task or actor gets what it has")
        contents = self._list_files()
        return with_private_names(contents) if self._conda.owns(self.path) else contents

    def _key_now(self) -> str:
        with suppress(FileNotFoundError):
            return parcels.key_of(self.path, os.lstat(self.path).st_mtime_ns)
        return ""

    def _list_files(self) -> Contents:
        """Lists them as they are now, with the bytecode that Python has written since the install."""
        contents: Contents = {}
        if not self.files:
            for name, path in installed.top_level([self.folder]).items():
                if name in self.modules:
                    contents |= own_files.walk(path, f"{SITE}/{os.path.basename(path)}")
            return contents
        for file in self.files:
            name = os.path.normpath(os.path.join(SITE, file))
            path = f"{self.folder}/{file}"
            if name.startswith((os.pardir, "/")) or name.endswith(".pth") or "/__pycache__/" in name:
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    contents[parcels.entry_of(name, status)] = path
                if name.endswith(".py"):
                    contents |= _bytecode_of(name, path, status)
        return contents

    @cached_property
    def _native_files(self) -> list[str]:
        paths = [f"{self.folder}/{file}" for file in self.files] or map(str, self._list_files().values())
        is_portable = "-none-any" in self.read("WHEEL")  # such as one with helpers for several platforms
        return [] if is_portable else [path for path in paths if path.endswith(".so") or ".so." in path]


class LooseModule(Library):
    """What lies in site-packages without metadata, as some of conda's and Debian's modules do."""

    def __init__(self, name: str, path: str, conda: Conda) -> None:
        super().__init__(path, conda)
        self.name = name
        self.modules = [name]
        self.headers = []

    def metadata(self) -> dict[str, str]:
        return {}

    def _key_now(self) -> str:
        """Its time says nothing, because Python writes bytecode into it."""
        return parcels.key_of(self.path)


class Catalog:
    """The libraries in some folders at one moment."""

    def __init__(self, folders: list[str], conda: Conda, earlier: "Catalog | None" = None) -> None:
        self.fingerprint = installed.fingerprint(folders)
        self.conda = conda
        never = set(map(installed.normalize, installed.NEVER_SUPPLIED)) | {"pyspark-client"}
        found = installed.distributions(folders)
        self.libraries = {name: Library(each.path, conda) for name, each in found.items() if name not in never}
        if earlier and "ray" in earlier.libraries:  # a cluster cannot change its version
            self.libraries["ray"] = earlier.libraries["ray"]
        self._top_level = installed.top_level(folders)

    def loose_modules(self, accounted_for: set[str]) -> dict[str, Library]:
        names = self._top_level.keys() - accounted_for - installed.NEVER_SUPPLIED
        return {name: LooseModule(name, self._top_level[name], self.conda) for name in sorted(names)}


def _bytecode_of(name: str, path: str, source: os.stat_result) -> Contents:
    """Leaves out what is stale. The node would write it anew, and then have other files than it passes on."""
    bytecode_path = cache_from_source(path)
    with open(bytecode_path, "rb", buffering=0) as file:
        header = file.read(_PYC_HEADER.size)
        status = os.fstat(file.fileno())
    is_by_time = header[4:8] == bytes(4)
    if is_by_time and header != _PYC_HEADER.pack(MAGIC_NUMBER, 0, int(source.st_mtime) % 2**32, source.st_size):
        return {}
    return {parcels.entry_of(cache_from_source(name), status): bytecode_path}


def _newest_glibc_symbol(path: str) -> tuple[int, ...]:
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return max((tuple(map(int, version)) for version in _GLIBC_SYMBOL.findall(content)), default=())
    return ()

"""Reads what is installed for a Python: on an executor for its inventory, and in the source for the driver's catalog.

This is on the path of every start, and `importlib.metadata` needs half a second for 200 distributions. So it reads only
the few header lines that count, and a distribution's list of files only when that is asked for.
"""

import csv
import glob
import itertools
import os
import re
import site
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import all_suffixes
from typing import Any

# Spark brings its own, and this package travels in the Spark task.
NEVER_SUPPLIED = frozenset({"pyspark", "py4j", "zoo_cluster", "sitecustomize", "usercustomize"})
_METADATA_SUFFIXES = (".dist-info", ".egg-info")
_MODULE_SUFFIXES = {suffix.removeprefix(".") for suffix in all_suffixes()}
_GPU_VERSION = re.compile(r"\+.*(cu\d|cuda|rocm|xpu)")
_GPU_NAME = re.compile(r"(^|-)(nvidia|cuda\w*|cu1\d|rocm\w*|gpu)(-|$)")
_GPU_FILE = re.compile(r"(^|/)lib\w*(cuda|_hip)\w*\.so")


def normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return normalize(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def is_optional(requirement: str) -> bool:
    return "extra" in requirement.partition(";")[2]


class Distribution:
    """One library, by the folder or file of its metadata."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.folder, self.metadata_name = os.path.split(path)
        self.name = normalize(self.metadata_name.rpartition(".")[0].partition("-")[0])

    @cached_property
    def headers(self) -> list[str]:
        """The lines that say what it is and what it requires."""
        lines = []
        for path in (f"{self.path}/METADATA", f"{self.path}/PKG-INFO", self.path):
            with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
                for line in file:
                    if line == "\n":
                        break
                    if line.startswith(("Metadata-Version:", "Name:", "Version:", "Requires-Dist:", "Provides-Extra:")):
                        lines.append(line.strip())
                break
        return lines

    @cached_property
    def version(self) -> str:
        return next(iter(self._values("Version")), "")

    @cached_property
    def requires(self) -> list[str]:
        """An egg has them in a file of their own, above those of its extras."""
        of_egg = itertools.takewhile(lambda line: not line.startswith("["), self.read("requires.txt").splitlines())
        return self._values("Requires-Dist") or list(filter(None, of_egg))

    @cached_property
    def files(self) -> list[str]:
        """Their paths from `folder`. It is empty if the installer has kept no list."""
        return [row[0] for row in csv.reader(self.read("RECORD").splitlines()) if row]

    @cached_property
    def modules(self) -> list[str]:
        if self.files:
            return modules_in(self.files)
        return self.read("top_level.txt").split() or [self.name.replace("-", "_")]

    @property
    def is_gpu_build(self) -> bool:
        names = [self.name, *(name_in(each) for each in self.requires if not is_optional(each))]
        if _GPU_VERSION.search(self.version) or any(map(_GPU_NAME.search, names)):
            return True
        return any(_GPU_FILE.search(file) for file in self.files if ".so" in file)

    def read(self, name: str) -> str:
        """Returns a file of its metadata, which is empty if there is none."""
        with suppress(OSError), open(f"{self.path}/{name}", encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
        return ""

    def _values(self, header: str) -> list[str]:
        return [line.partition(":")[2].strip() for line in self.headers if line.startswith(f"{header}:")]


def modules_in(files: list[str]) -> list[str]:
    """Returns the names whose import needs these files: `numpy`, but `google.protobuf`, as `google` is shared."""
    packages = {file.removesuffix("/__init__.py") for file in files if file.endswith("/__init__.py")}
    modules = set()
    data_folders = set()
    for file in files:
        if file.partition("/")[0] in packages:  # the usual case, and the quick one
            modules.add(file.partition("/")[0])
            continue
        *folders, file_name = file.split("/")
        if not all(map(_is_module_name, folders)):
            continue
        outer_parts = (folders[:depth] for depth in range(1, len(folders) + 1))
        if package := next((parts for parts in outer_parts if "/".join(parts) in packages), None):
            modules.add(".".join(package))
        elif name := module_name(file_name):
            modules.add(".".join([*folders, name]))
        else:
            data_folders.update(folders[:1])
    return sorted(modules or data_folders)


def module_name(file_name: str) -> str | None:
    """Returns None unless Python would import this file."""
    name, _, suffix = file_name.partition(".")
    return name if suffix in _MODULE_SUFFIXES and _is_module_name(name) else None


def _is_module_name(name: str) -> bool:
    return re.fullmatch(r"(?!__)\w+", name) is not None  # not isidentifier(): mypyc's names may begin with a digit


def attributes_of(module: object) -> dict[str, Any]:
    """Does not wake a module that is imported lazily. `sys.modules` may hold any object."""
    with suppress(AttributeError):
        return object.__getattribute__(module, "__dict__")
    return {}


def listing(folder: str) -> list[os.DirEntry[str]]:
    """It is empty for what is no readable folder."""
    with suppress(OSError):
        return list(os.scandir(folder))
    return []


def library_folders(path: Iterable[str]) -> list[str]:
    """Returns the entries of a `sys.path` into which an installer writes."""
    usual = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()}
    usual.update(site.getsitepackages())
    folders = dict.fromkeys(map(os.path.abspath, path))
    return [each for each in folders if each in usual or any(e.name.endswith(".dist-info") for e in listing(each))]


def metadata_entries(folders: Iterable[str]) -> Iterator[os.DirEntry[str]]:
    for folder in folders:
        yield from (entry for entry in listing(folder) if entry.name.endswith(_METADATA_SUFFIXES))


def distributions(folders: Iterable[str]) -> dict[str, Distribution]:
    """Returns them by name. Of two with one name the earlier counts, as in an import."""
    found: dict[str, Distribution] = {}
    for entry in metadata_entries(folders):
        distribution = Distribution(entry.path)
        found.setdefault(distribution.name, distribution)
    return found


def top_level(folders: Iterable[str]) -> dict[str, str]:
    """Returns the path of each module, package and namespace in these folders, by name."""
    found: dict[str, str] = {}
    for folder in folders:
        for entry in listing(folder):
            name = entry.name if _is_module_name(entry.name) and entry.is_dir() else module_name(entry.name)
            if name:
                found.setdefault(name, entry.path)
    return found


def fingerprint(folders: Iterable[str]) -> list[tuple[str, int]]:
    """Returns what changes with every install, upgrade and removal."""
    stamps = []
    for entry in metadata_entries(folders):
        with suppress(FileNotFoundError):  # pip is at work
            stamps.append((entry.path, entry.stat().st_mtime_ns))
    return sorted(stamps)


def cxx_version(folders: Iterable[str]) -> int:
    """Returns the last number of the newest libstdc++ in these folders, which may have wildcards."""
    paths = [path for folder in folders for path in glob.glob(f"{folder}/libstdc++.so.6.0.[0-9][0-9]")]
    return max((int(path[-2:]) for path in paths), default=0)


def glibc() -> tuple[int, ...]:
    """Returns its version, which is empty for another C library."""
    with suppress(ValueError, OSError):
        return tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]))
    return ()

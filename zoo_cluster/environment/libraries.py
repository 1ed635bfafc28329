"""Supplies the driver's libraries to one Python process of an executor, each at its first import.

The source makes a *plan* from the executor's inventory. For each plan the depot has a *site*, laid out like a prefix,
which comes on `sys.path` just before the executor's own libraries. At first it holds only the metadata of the libraries
that can be supplied. An import fetches the library's parcel, and those of its requirements, and moves them into the
site. Every import passes the finder, and that waits for the mark of a finished move, so nobody sees half a library.

An install on the driver leads to a new plan with a new site, so workers that still run keep the files that they know.
"""

import ctypes
import itertools
import json
import os
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ..node import parcels, versions
from ..node.depot import Depot, is_in_a_depot
from ..wire import codec, network
from ..wire.immutable import immutable
from ..wire.messages.environment import GetPlan, Inventory, OwnLibrary, Plan
from ..wire.stream import Done
from . import installed

SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)
_LATEST = "latest-site"
_INVENTORY = "inventory.json"
_INDEX = "index.json"
_PRELOADS = ("lib/libgcc_s.so.1", "lib/libstdc++.so.6")


def take_inventory(environment: str, ray_version: str, loaded: Sequence[str] = ()) -> Inventory:
    """Describes this Python's libraries. `loaded` are modules that it has imported, which nothing can replace."""
    folders = own_folders()
    keeps_own = environment == "auto" and versions.ray_version() == ray_version
    libraries = []
    for each in installed.distributions(folders).values():
        is_gpu_build = not keeps_own and environment == "auto" and each.is_gpu_build
        is_loaded = not keeps_own and bool(loaded) and any(module in loaded for module in each.modules)
        modules = each.modules if is_gpu_build or is_loaded else []
        libraries.append(OwnLibrary(each.name, each.version, each.requires, modules, is_gpu_build, is_loaded))
    libraries.sort(key=lambda library: library.name)
    top_level = sorted(installed.top_level(folders))
    cxx_version = installed.cxx_version([f"{sys.base_prefix}/lib", "/usr/lib64", "/usr/lib/*-linux-gnu"])
    return Inventory(keeps_own, os.uname().machine, installed.glibc(), libraries, top_level, cxx_version)


def own_folders() -> list[str]:
    return installed.library_folders(entry for entry in sys.path if entry and not is_in_a_depot(entry))


@immutable
class _Index:
    """The part of a plan that every process reads."""

    plan_id: str
    own_folders: list[str]
    parcels: dict[str, list[str]]  # by module
    refusals: dict[str, str]  # likewise
    preloads: list[str]


class NodeSite:
    """The folder of one plan."""

    def __init__(self, depot: Depot, prefix: str) -> None:
        self._depot = depot
        self.prefix = os.path.join(depot.folder, os.path.basename(os.path.realpath(prefix)))
        self.folder = os.path.join(self.prefix, SITE)
        self.index = _Index(**json.loads(Path(self.prefix, _INDEX).read_bytes()))

    @classmethod
    def latest(cls, depot: Depot) -> "NodeSite":
        """The first process of a node takes the inventory, while its `sys.path` is still the executor's own."""

        def make_first(link: str) -> None:
            record = depot.record
            inventory = take_inventory(record.environment, record.ray_version)
            Path(depot.folder, _INVENTORY).write_text(json.dumps(codec.to_plain(inventory)))
            plan = depot.ask(GetPlan(record.holder.node_id, inventory), Plan)
            os.symlink(cls.make(depot, plan, own_folders()), link)

        return cls(depot, depot.make_once(_LATEST, make_first))

    @staticmethod
    def make(depot: Depot, plan: Plan, own: list[str]) -> str:
        return depot.make_once(f"site-{plan.id}", partial(_lay_out, plan, own))

    def renewed(self, occasion: str) -> "NodeSite":
        """Returns the site for the driver's libraries of now. A node asks once for each occasion."""
        depot = self._depot

        def ask(link: str) -> None:
            inventory = codec.from_plain(Inventory, json.loads(Path(depot.folder, _INVENTORY).read_bytes()))
            plan = depot.ask(GetPlan(depot.record.holder.node_id, inventory, self.index.plan_id), Plan | Done)
            prefix = self.make(depot, plan, self.index.own_folders) if isinstance(plan, Plan) else self.prefix
            os.symlink(prefix, link)
            os.replace(link, os.path.join(depot.folder, _LATEST))
            os.symlink(prefix, link)

        prefix = depot.make_once(f"site-for-{occasion}", ask)
        return self if os.path.samefile(prefix, self.prefix) else NodeSite(depot, prefix)

    def replaced_in(self, later: "NodeSite", modules: Container[str]) -> str | None:
        """Returns one of these modules of which the later site has another version."""
        for module, (key, *_) in self.index.parcels.items():
            if module in modules and later.index.parcels.get(module, [key])[0] != key:
                return module
        return None

    def supply(self, module: str) -> None:
        """Returns when the module's library is in the site, with all that it requires."""
        if refusal := self.index.refusals.get(module):
            raise ImportError(f"{module} cannot be imported on {network.host_name()}: {refusal}", name=module)
        for key in self.index.parcels[module]:
            self._place(key, f"The library of {module}")

    def preload(self) -> None:
        for key in self.index.preloads:
            self._place(key, "conda's C++ library")
        for name in _PRELOADS if self.index.preloads else ():
            with suppress(OSError):  # it needs a newer glibc, and so will what needs it
                ctypes.CDLL(os.path.join(self.prefix, name))

    def _place(self, key: str, what: str) -> None:
        def place(mark: str) -> None:
            files = self._depot.fetch(key, what, root=self.prefix)
            if not os.path.samefile(files, self.prefix):  # an earlier site has it
                parcels.link_files(os.path.dirname(files), self.prefix)
            Path(mark).touch()

        try:
            self._depot.make_once(f"{os.path.basename(self.prefix)}/.placed-{key}", place)
        except OSError as error:
            raise self._depot.explain(what, error) from None


def _lay_out(plan: Plan, own: list[str], prefix: str) -> None:
    site = Path(prefix, SITE)
    os.mkdir(prefix)
    site.mkdir(parents=True)
    keys: dict[str, list[str]] = {}
    for library in plan.supplied.values():
        for name, text in library.metadata.items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(text, errors="surrogateescape")
        for module in library.modules:
            keys.setdefault(module, []).extend(library.parcels)
    for namespace in {module.rpartition(".")[0] for module in keys}:
        site.joinpath(*namespace.split(".")).mkdir(parents=True, exist_ok=True)
    executors = installed.distributions(own) if plan.refusals else {}
    refusals = {
        module: reason
        for name, reason in plan.refusals.items()
        if (refused := plan.supplied.get(name) or executors.get(name))
        for module in refused.modules
    }
    Path(prefix, _INDEX).write_text(json.dumps(vars(_Index(plan.id, own, keys, refusals, plan.preloads))))


class LibraryFinder:
    """Belongs just before Python's own search of `sys.path`."""

    def __init__(self, depot: Depot, open_site: Callable[[], NodeSite]) -> None:
        self.depot = depot
        self._open_site = open_site
        self._site: NodeSite | None = None
        self._is_opening = False

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        self._leave_site()

    def site(self) -> NodeSite:
        if self._site is None:
            self._is_opening = True
            try:
                site = self._open_site()
            finally:
                self._is_opening = False
            self._enter(site)
            site.preload()
            return site
        return self._site

    def renew(self, occasion: str) -> None:
        self._enter(self.site().renewed(occasion))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        top_level = name.partition(".")[0]
        if self._is_opening or top_level in sys.stdlib_module_names or top_level in installed.NEVER_SUPPLIED:
            return None
        site = self.site()
        if name not in site.index.parcels and name not in site.index.refusals:
            return None
        if not os.path.isdir(site.prefix):  # a Spark task's process outlives the cluster
            return None
        packages = "".join(f"/{part}" for part in name.split(".")[:-1])

        def comes_before_libraries(entry: str) -> bool:
            folder = str(entry).removesuffix(packages)
            return folder not in site.index.own_folders and not (is_in_a_depot(folder) and folder.endswith(SITE))

        found = PathFinder.find_spec(name, list(itertools.takewhile(comes_before_libraries, path or sys.path)))
        if found and found.origin:  # a runtime_env has brought it, or Spark, or Ray has its own copy
            return None
        return SpecAtFirstUse(name, partial(self._supply, site, name))

    def _supply(self, site: NodeSite, name: str) -> ModuleSpec | None:
        site.supply(name)
        folder = os.path.join(site.folder, *name.split(".")[:-1])
        sys.path_importer_cache.pop(folder, None)  # it may have listed the folder within the same tick of the clock
        return PathFinder.find_spec(name, [folder])

    def _enter(self, site: NodeSite) -> None:
        if site is not self._site:
            self._leave_site()
            self._site = site
            own = site.index.own_folders
            place = next((index for index, entry in enumerate(sys.path) if entry in own), len(sys.path))
            sys.path.insert(place, site.folder)

    def _leave_site(self) -> None:
        if self._site and self._site.folder in sys.path:
            sys.path.remove(self._site.folder)


class SpecAtFirstUse(ModuleSpec):
    """Becomes the module's spec as soon as anything but its name is read.

    Libraries ask `find_spec` whether dozens of others are installed, and that must copy none of them. It also keeps the
    copying out of `find_spec`, during which Python lets no other thread import.
    """

    def __init__(self, name: str, find: Callable[[], ModuleSpec | None]) -> None:
        self.name = name
        self._find = find

    def __getattr__(self, attribute: str) -> Any:
        found = self._find()
        if found is None:
            raise ModuleNotFoundError(f"No module named {self.name!r}", name=self.name)
        self.__dict__ = vars(found)
        self.__class__ = ModuleSpec  # type: ignore[assignment]
        return getattr(self, attribute)

"""Supplies a program's own modules to a Ray worker, and to the children of that, each at its first import.

A worker serves one Ray job, whose metadata names the program, so two clients never get each other's modules. After a
reload the program's tasks carry a later revision in a variable, for which Ray starts new workers.

A module that this host has as the very same file is imported in place, so the files beside it are still there.
"""

import importlib.util
import itertools
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ..node.depot import Depot
from ..node.ray import worker
from ..wire import codec
from ..wire.errors import SupplyError
from ..wire.messages.environment import FindModule, Found, GetProgram, OwnModules, ProgramRef
from ..wire.stream import Done
from . import added_files, installed
from .libraries import LibraryFinder, SpecAtFirstUse

VARIABLE = "ZOO_CLUSTER_PROGRAM"  # also its name in a job's metadata


def describe(program: ProgramRef) -> str:
    return json.dumps(codec.to_plain(program))


def program_in(variables: Mapping[str, str]) -> ProgramRef | None:
    """Returns None for a process that works for no client of ours, such as a submitted job's."""
    program: ProgramRef | None = codec.from_plain(ProgramRef | None, json.loads(variables.get(VARIABLE, "null")))
    return program


def occasion_of(program: ProgramRef) -> str:
    return f"{program.id}-{program.revision}"


class OwnCodeFinder:
    """Belongs before the libraries' finder, as a script's folder comes before site-packages."""

    installed: "OwnCodeFinder | None" = None

    def __init__(self, depot: Depot, libraries: LibraryFinder | None) -> None:
        self._depot = depot
        self._libraries = libraries
        self._first_path = list(sys.path)
        self._program: ProgramRef | None = None
        self._modules = OwnModules()
        self._namespaces: set[str] = set()
        self._must_join = False
        self._joining_thread: int | None = None  # its imports are not the program's

    def install(self) -> None:
        OwnCodeFinder.installed = self
        sys.meta_path.insert(sys.meta_path.index(self._libraries or PathFinder), self)
        if VARIABLE in os.environ:
            self.join_program()

    def join_program(self) -> None:
        """An idle worker may not know its job yet, and its node's disk may be full. Then each import tries again."""
        self._must_join = True
        with suppress(SupplyError):
            self._try_to_join()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if self._joining_thread == threading.get_ident():
            return None
        if self._must_join and path is None and name not in sys.stdlib_module_names:
            self._try_to_join()
        parent = name.rpartition(".")[0]
        if parent not in self._namespaces and name not in self._modules.paths:
            return None
        usual = PathFinder.find_spec(name, path)
        from_runtime_env = usual if usual and "/runtime_resources/" in (usual.origin or "") else None
        if from_runtime_env and name.partition(".")[0] not in self._modules.reloaded:
            return None
        if path is None and not from_runtime_env and self._is_overridden(name):
            return None
        found = self._ask(name)
        if found is None:
            return None
        if found.witness is None:
            self._namespaces.add(name)
            return None if usual else ModuleSpec(name, None, is_package=True)
        return SpecAtFirstUse(name, partial(self._supply, name, found, from_runtime_env))

    def _is_overridden(self, name: str) -> bool:
        """Whether a task has put a folder with a module of this name in front, as `torch.hub` does with `utils`."""
        usual_folders = {*self._first_path, *map(os.path.dirname, self._modules.paths[name])}
        found = PathFinder.find_spec(
            name, list(itertools.takewhile(lambda entry: entry not in usual_folders, sys.path))
        )
        return bool(found and found.origin)

    def _try_to_join(self) -> None:
        self._joining_thread = threading.get_ident()
        try:
            if VARIABLE not in os.environ:
                metadata = worker.job_metadata()
                if metadata is None:
                    return
                if VARIABLE in metadata:
                    os.environ[VARIABLE] = metadata[VARIABLE]  # also for children
            program = program_in(os.environ)
            if program and program != self._program:
                self._join(program)
            self._must_join = False
        except OSError as error:
            raise self._depot.explain("The list of the driver's modules", error) from None
        finally:
            self._joining_thread = None

    def _join(self, program: ProgramRef) -> None:
        def ask(path: str) -> None:
            modules = self._depot.ask(GetProgram(program.id), OwnModules, program.address)
            Path(path).write_text(json.dumps(codec.to_plain(modules)))

        if self._libraries:
            self._libraries.renew(occasion_of(program))
        # A client on another host may have left a detached actor behind. A restored run may name an unknown program.
        with suppress(ConnectionError if program.address else FileNotFoundError):
            path = self._depot.make_once(f"modules-{occasion_of(program)}", ask)
            self._modules = OwnModules(**json.loads(Path(path).read_text()))
        self._program = program
        for name in list(sys.modules):  # `preload` may have imported it before the fork
            if name.partition(".")[0] in self._modules.reloaded:
                del sys.modules[name]

    def _ask(self, name: str) -> Found | None:
        """Keeps each answer, which is all there is once a client on another host has left."""
        assert self._program
        kept = Path(self._depot.folder, f"module-{self._program.id}-{name}")
        try:
            found: Found | Done = self._depot.ask(
                FindModule(self._program.id, name), Found | Done, self._program.address
            )
        except OSError as error:
            with suppress(OSError, ValueError):
                return codec.from_plain(Found, json.loads(kept.read_text()))
            raise SupplyError(f"The module {name} cannot be fetched from the program that has it: {error}") from None
        if isinstance(found, Done):
            return None
        if self._program.address:
            with suppress(OSError):
                kept.write_text(json.dumps(codec.to_plain(found)))
        return found

    def _supply(self, name: str, found: Found, outdated: ModuleSpec | None) -> ModuleSpec | None:
        assert self._program
        path = found.path
        if not added_files.is_at_hand(found):
            if found.key is None:
                raise ImportError(found.refusal, name=name)
            folder = self._depot.fetch(found.key, f"The module {name}", self._program.address)
            path = os.path.join(folder, os.path.basename(path))
            if outdated:
                _link_neighbours(outdated, folder)
        if os.path.isdir(path):
            path = os.path.join(path, "__init__.py")
        return importlib.util.spec_from_file_location(name, path)


def _link_neighbours(outdated: ModuleSpec, folder: str) -> None:
    """A module from a working_dir may open the files beside it, and so may its successor."""
    path = (outdated.submodule_search_locations or [str(outdated.origin)])[0]
    for entry in installed.listing(os.path.dirname(path)):
        if entry.name != "__pycache__":
            with suppress(FileExistsError):
                os.symlink(entry.path, os.path.join(folder, entry.name))

"""A user's process as a *program*, whose own modules and added files follow it to the nodes.

A worker keeps the modules that it has imported, and Ray keeps a worker. So the program counts a *revision* whenever
workers could be out of date: it has reloaded one of its modules, has a new one, or a library was installed. Each task
and actor that it submits afterwards names the revision in its runtime_env, and therefore gets a new worker. An edit
alone changes nothing for the workers that there are, as on a laptop, so half-written code cannot reach a running job.

The check runs at every submit. It costs a `stat` for each folder of `sys.path`, unless something has happened.
"""

import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..node.ray.import_hook import after_import
from ..storage.location import as_uri
from ..wire.errors import ConfigError
from ..wire.messages.client import Copying
from ..wire.messages.environment import AddFile, Found, OwnModules, ProgramRef, Publish
from ..wire.specs import ClusterSpec
from ..wire.stream import Done
from . import added_files, installed, source
from .added_files import AddedFile
from .own_modules import OwnModuleSearch, Paths

IPYTHON_PATCHER = "IPython.extensions.deduperreload.deduperreload"


class Program:
    """Any thread may call it. `spark_files` gives the folder of this process's `SparkFiles`, if it has one."""

    def __init__(self, cluster: ClusterSpec, spark_files: Callable[[], str | None]) -> None:
        self._secret = cluster.block_secret
        self._follows_code = cluster.environment != "executor"
        self._spark_files = spark_files
        self._own_source: source.Source | None = None
        self._ref = ProgramRef(secrets.token_hex(6), revision=0)
        self.search = OwnModuleSearch()
        self._lock = threading.RLock()
        self._imports: dict[str, bool] = {}  # since the last check, with whether each was a reload
        self._checking_thread: int | None = None  # its own searches are no news
        self._surroundings: object = None
        self._watched: list[str] = []
        self._libraries: object = None
        self._paths: Paths = {}
        self._reloaded: set[str] = set()
        self._revised_at = time.time()

    def serve_itself(self, listener: socket.socket, ip: str, show: Callable[[Copying], None], undo: ExitStack) -> None:
        """For a client on another host or account, whose files the controller cannot read."""
        self._own_source = undo.enter_context(closing(source.Source(listener, self._secret, show)))
        self._own_source.start()
        self._ref = replace(self._ref, address=(ip, self._own_source.port))

    def watch_imports(self, undo: ExitStack) -> None:
        sys.meta_path.insert(0, self)
        undo.callback(sys.meta_path.remove, self)
        after_import(IPYTHON_PATCHER, lambda module: self._watch_ipython(module, undo), undo)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Only takes note. Python passes a `target` when it reloads."""
        if self._checking_thread != threading.get_ident():
            self._imports[name] = self._imports.get(name, False) or target is not None

    def begin_job(self) -> ProgramRef:
        """Returns what a new Ray job's metadata should say."""
        with self._lock:
            self._check(is_new_job=True)
            return self._ref

    def current(self) -> ProgramRef:
        if self._follows_code and (self._imports or self._surroundings != self._look_around()):
            with self._lock:
                self._check()
        with self._lock:  # another thread may be in the middle of a check
            return self._ref

    def add_file(self, path: str | os.PathLike[str]) -> AddedFile:
        if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
            raise ConfigError(f"add_file needs the path of a file or a folder, not {path!r}.")
        if uri := as_uri(os.fspath(path)):
            return AddedFile(added_files.find_at_uri(uri))
        absolute = os.path.abspath(os.path.expanduser(path))
        if not os.path.basename(absolute):
            raise ConfigError("add_file cannot take the whole disk. Name a folder on it.")
        found = self._tell_source(AddFile(absolute))
        assert isinstance(found, Found)
        return AddedFile(found, self._ref.address)

    def _watch_ipython(self, module: ModuleType, undo: ExitStack) -> None:
        """Where it can, IPython 9's autoreload changes a module's functions in place, and imports nothing."""
        patcher = module.DeduperReloader
        patch_module = patcher.maybe_reload_module

        def patch_and_note(reloader: Any, edited: ModuleType) -> Any:
            self._imports[edited.__name__] = True
            return patch_module(reloader, edited)

        patcher.maybe_reload_module = patch_and_note
        undo.callback(setattr, patcher, "maybe_reload_module", patch_module)

    def _look_around(self) -> object:
        return tuple(sys.path), [_modified_at(folder) for folder in (os.curdir, *self._watched)]

    def _check(self, *, is_new_job: bool = False) -> None:
        self._watched = self.search.watched_folders()
        self._surroundings = self._look_around()
        imports, self._imports = self._imports, {}
        self._checking_thread = threading.get_ident()
        try:
            self._revise_if_needed(dict(imports), is_new_job)
        except BaseException:  # such as Ctrl-C, after which the next submit must still see the reload
            self._surroundings = None
            self._imports.update(imports)
            raise
        finally:
            self._checking_thread = None

    def _revise_if_needed(self, imports: dict[str, bool], is_new_job: bool) -> None:
        checked_at = time.time()
        paths = self.search.find() if self._follows_code else {}
        libraries = installed.fingerprint(self.search.library_folders)
        reloaded = {
            name.partition(".")[0]
            for name, is_reload in imports.items()
            if name.partition(".")[0] in paths and (is_reload or self._is_edited(name))
        }
        has_new_modules = any(self._paths.get(name) != each for name, each in paths.items())
        if not (is_new_job or reloaded or has_new_modules or libraries != self._libraries):
            return
        reloaded = set() if is_new_job else self._reloaded | reloaded  # a job uploads its working_dir anew
        ref = replace(self._ref, revision=self._ref.revision + 1)
        with suppress(ConnectionError):  # the cluster has ended, which the next Ray call will say
            self._tell_source(Publish(ref, OwnModules(paths, sorted(reloaded)), self._spark_files()))
        self._ref = ref
        self._paths = paths
        self._libraries = libraries
        self._reloaded = reloaded
        self._revised_at = checked_at

    def _is_edited(self, name: str) -> bool:
        """Whether this process has just imported a file that is newer than what workers may have."""
        file = installed.attributes_of(sys.modules.get(name)).get("__file__")
        return bool(file) and _modified_at(str(file)) > self._revised_at

    def _tell_source(self, request: Publish | AddFile) -> Found | Done:
        if self._own_source:
            return self._own_source.take(request)
        return source.ask_controller(self._secret, request)


def _modified_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0

"""Puts a node's depot into the import system of one of its Python processes, as that starts.

The fork server does so before it imports Ray, which is therefore fetched like any other library. A worker inherits the
finders, and a new interpreter, such as a task's child, gets its own.
"""

import importlib.util
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial

from ..node.depot import RECORD, Depot
from ..node.ray import http_calls, own_temp_dir, worker
from ..node.ray.import_hook import after_import
from ..wire import tls
from . import added_files, own_code, virtualenvs
from .libraries import LibraryFinder, NodeSite


def enter_node(node_dir: str, *, in_our_virtualenv: bool = False) -> None:
    after_import(virtualenvs.AGENT_MODULE, lambda _: virtualenvs.replace_rays(node_dir), ExitStack())
    if not os.path.exists(os.path.join(node_dir, RECORD)):
        return
    depot = Depot(node_dir)
    added_files.use(depot)
    own_temp_dir.install(node_dir, depot.record.ray_version)
    if tls.identity_of(depot.record.source.secret):
        http_calls.tunnel_log_calls(ExitStack())
        http_calls.tunnel_api_servers_calls(depot.record.source.secret)
    if sys.prefix != depot.record.prefix and not in_our_virtualenv:
        return
    libraries = None
    if depot.record.environment != "executor":
        libraries = LibraryFinder(depot, lambda: NodeSite.latest(depot))
        libraries.install()
        with suppress(OSError):  # the first import tries again, and can raise
            libraries.site()
        worker.outdated_checks.append(partial(_outdated_module, libraries))
    if depot.record.follows_code:
        own_code.OwnCodeFinder(depot, libraries).install()


def expect_imports(modules: list[str], drivers_packages: list[str]) -> None:
    """Has this node preload the modules, unless that might fetch a library which no task has imported."""
    for finder in sys.meta_path:
        if isinstance(finder, LibraryFinder) and any(map(finder.find_spec, drivers_packages)):
            return
    for module in modules:  # one that fails to import would end all preloading
        needs = ("pandas", "pyarrow", "fsspec") if module.startswith("ray.") else (module.partition(".")[0],)
        if all(map(importlib.util.find_spec, needs)):
            worker.set_mark(worker.EXPECTED, module)


def _outdated_module(libraries: LibraryFinder, env_vars: dict[str, str]) -> str | None:
    with suppress(OSError):  # the worker tries again, and can raise
        if program := own_code.program_in(env_vars):
            libraries.site().renewed(own_code.occasion_of(program))
        return libraries.site().replaced_in(NodeSite.latest(libraries.depot), sys.modules)
    return None

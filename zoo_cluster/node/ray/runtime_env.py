"""A runtime_env under the fast start: in the fork server, in a forked worker, and in Ray's runtime-env agent.

Ray applies a runtime_env, and then starts a new interpreter. A fork is as good if nothing that the runtime_env changes
has been read already. So the fork server records the variables that its imports read and the modules that they look
for, and a worker compares its runtime_env with that record. When in doubt, it takes the slow way.
"""

import hashlib
import mmap
import os
import re
import select
import shlex
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import fork_client
from ..fork_request import ForkRequest, run_script
from ..linux.node_dir import MARKER
from . import patches

# Native code reads these as it loads, where no hook sees it.
_READ_BY_INTERPRETER = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "HOME", "MALLOC_", "GLIBC_", "GRPC_", "OPENSSL_", "SSL_")
_READ_BY_NUMERIC_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_", "ARROW_", "MIMALLOC_", "JE_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "TF_", "XLA_", "JAX_"),
)
# Their variables have those prefixes. Any other library is searched for a variable's name.
_NUMERIC_LIBRARY = re.compile(r"/(numpy|scipy|pandas|pyarrow|sklearn|scikit_learn|torch|nvidia|lib-dynload)(\.libs)?/")
# A forked worker applies the first two itself, and Ray makes every worker's output unbuffered.
_HANDLED = ("PYTHONPATH", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")
_READ_AT_START = ("sitecustomize", "usercustomize")

AGENT_RESTART_DELAY_S = 0.5
_PORT_FLAG = "--runtime-env-agent-port="

_read_variables: set[str] = set()
_read_prefixes = set(_READ_BY_INTERPRETER)
_other_libraries: list[str] = []
_sought_modules: set[str] = set()  # also those that were not found


# In the fork server.


class _ImportSpy:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        _sought_modules.add(name)


@contextmanager
def recording() -> Iterator[None]:
    """Notes the variables that Python code reads meanwhile, and the modules that it looks for."""
    environ_class: Any = type(os.environ)
    read = environ_class.__getitem__
    spy: Any = _ImportSpy()

    def read_and_note(environ: Any, name: Any) -> Any:
        _read_variables.add(os.fsdecode(name))
        return read(environ, name)

    environ_class.__getitem__ = read_and_note
    sys.meta_path.insert(0, spy)
    try:
        yield
    finally:
        sys.meta_path.remove(spy)
        environ_class.__getitem__ = read


def note_native_libraries(paths: Iterable[str]) -> None:
    """Notes those that `preload` has loaded."""
    _read_prefixes.update(_READ_BY_NUMERIC_LIBRARIES)
    _other_libraries.extend(path for path in paths if not _NUMERIC_LIBRARY.search(path))


# In a worker.


def enter(context: dict[str, Any]) -> str | None:
    """Applies the variables, the working folder and the module path. Or it changes nothing, and returns why."""
    folder = _working_folder(context.get("command_prefix") or [])
    other_parts = [name for name, value in context.items() if value and name not in ("env_vars", "command_prefix")]
    if folder is None or other_parts:
        return "starts Python in a way of its own"
    if not patches.FORK_RUNTIME_ENV.available():
        return "cannot be applied by this release of zoo_cluster"
    from ray._private.runtime_env.context import update_envs

    before = dict(os.environ)
    old_path = _module_path(".")
    update_envs(context.get("env_vars") or {})
    new_path = _module_path(folder)
    changed = [name for name, value in os.environ.items() if before.get(name) != value]
    obstacle = obstacle_in_variables(changed) or obstacle_in_module_path(old_path, new_path)
    if obstacle:
        os.environ.clear()
        os.environ.update(before)
        return obstacle
    if folder != ".":
        os.chdir(folder)
        os.environ["PWD"] = folder
    _replace_module_path(old_path, new_path)
    return None


def say_once(reason: str) -> None:
    """Writes to the raylet's output, which Ray shows on the driver. A file in the node's folder remembers that."""
    name = f"said-{hashlib.sha256(os.fsencode(reason)).hexdigest()[:16]}"
    with suppress(OSError), open(os.path.join(os.environ[MARKER], name), "x"):
        print(f"zoo_cluster: some workers start slowly, because {reason}.", file=sys.stderr)


def _working_folder(command_prefix: list[str]) -> str | None:
    """Returns None for a prefix that does more than `working_dir` does."""
    match command_prefix:
        case []:
            return "."
        case ["cd", quoted_folder, "&&"]:
            folder = "".join(shlex.split(quoted_folder))
            return folder if os.path.isdir(folder) else None
    return None


def _module_path(folder: str) -> list[str]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return list(dict.fromkeys(os.path.abspath(os.path.join(folder, entry)) for entry in entries))


def _replace_module_path(old: list[str], new: list[str]) -> None:
    if new != old:
        start = sys.path.index(old[0])
        sys.path[start:] = new + [entry for entry in sys.path[start:] if entry not in old]


def obstacle_in_variables(changed: Iterable[str]) -> str | None:
    for name in sorted(changed):
        if name in _HANDLED:
            continue
        if name in _read_variables or name.startswith(tuple(_read_prefixes)):
            return f"sets {name}, which is read as Python starts or as a module is imported"
        if library := next((path for path in _other_libraries if _mentions(path, name)), None):
            return f"sets {name}, which {os.path.basename(library)} may have read as it was preloaded"
    return None


def _mentions(library: str, name: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(os.fsencode(name)) >= 0
    except OSError:
        return True


def obstacle_in_module_path(old: list[str], new: list[str]) -> str | None:
    """Both are the absolute entries of a PYTHONPATH."""
    if [entry for entry in new if entry in old] != old:
        return "takes folders off PYTHONPATH, or changes their order"
    settled = {*sys.modules, *_sought_modules, *_READ_AT_START} - {"__main__"}
    for entry in new:
        if entry in old or not os.path.exists(entry):
            continue
        try:
            names = {name.partition(".")[0] for name in os.listdir(entry) if _is_importable(entry, name)}
        except OSError:
            return "puts something on PYTHONPATH that is no readable folder"
        if shadowing := names & settled:
            return f"brings a module {min(shadowing)}, which was imported from elsewhere"
    return None


def _is_importable(folder: str, name: str) -> bool:
    is_package = os.path.exists(os.path.join(folder, name, "__init__.py"))
    return is_package or name.endswith((".py", ".pyc", ".so"))


# Ray's runtime-env agent, which most nodes never need.


def start_agent_on_demand(listener: socket.socket, fork_server: str, command: list[str]) -> None:
    """Holds the agent's port for ever, and has the agent forked whenever a connection waits and none is running."""
    script_index = next(index for index, word in enumerate(command) if word.endswith(".py"))
    argv = [f"{_PORT_FLAG}0" if word.startswith(_PORT_FLAG) else word for word in command[script_index:]]
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll():
        link = fork_client.request_fork(fork_server, "node.ray.runtime_env", argv, {}, [listener.fileno()])
        link.recv(1)  # returns when the agent has died
        link.close()
        time.sleep(AGENT_RESTART_DELAY_S)


def run(request: ForkRequest) -> None:
    """Runs the agent on the listener that came with the request."""
    folder = os.path.dirname(request.argv[0])
    sys.path[:0] = [folder, os.path.join(folder, "thirdparty_files")]  # Ray ships its own aiohttp there
    from aiohttp import web

    listener = socket.socket(fileno=request.extra_descriptors[0])
    run_app = web.run_app

    def run_on_our_listener(app: object, *, loop: Any = None, **_: object) -> None:
        run_app(app, sock=listener, loop=loop)

    web.run_app = run_on_our_listener
    os.environ["RAY_RAYLET_PID"] = str(os.getppid())  # it exits when its parent is not this process
    run_script(request.argv)

"""Ray's workers, forked from one interpreter that has imported Ray, instead of each importing it anew.

The raylet runs `fork_client.py` with the arguments and variables that it meant for a worker. The fork server's child
takes those on, and runs Ray's own worker script. So the worker must end up as a new interpreter would have. Where that
cannot be had, see `runtime_env.py`, it goes through Ray's setup script, and gets a new interpreter after all.
"""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from .. import worker_journal
from ..fork_request import ForkRequest, run_script
from ..linux import procs
from ..linux.node_dir import MARKER
from . import patches, runtime_env, worker_output
from .import_hook import after_import, around_import
from .worker_setup import ARCHIVE, CONTEXT_FLAG, keep_archive_on_path, with_own_spill_folder

# What a worker imports for its first task. Not NumPy or Arrow: they start threads, and read OMP_NUM_THREADS once.
TASK_IMPORTS = (
    "argparse",
    "pkgutil",
    "pydantic.v1.fields",
    "ray._common.pydantic_compat",
    "ray._common.usage.usage_lib",
    "ray._private.arrow_serialization",
    "starlette.datastructures",
    "zoo_cluster.environment.spark_habits",
    "zoo_cluster.node.ray.copied_variables",
    "zoo_cluster.storage.file_apis",
)
RAY_LIBRARIES = ("ray.data", "ray.train", "ray.tune")
TRAIN_CONTROLLER = "ray.train.v2._internal.execution.controller.controller"
_DATA_EXECUTOR = "ray.data._internal.execution.streaming_executor"
# The server of `preload` imports these unasked. Their native parts are Arrow and a BLAS, which stock Ray loads in every
# worker. Not PyTorch or XGBoost: a task may set variables for them before it imports them.
SAFE_TO_PRELOAD = ("pandas", "scipy.stats", *RAY_LIBRARIES, TRAIN_CONTROLLER, _DATA_EXECUTOR)
IMPORTED = "imported"  # the mark of a module that a worker of this node has begun to import
EXPECTED = "expected"  # and of one that a driver has announced
_START_IMPORTS = ("ray._private.node", "ray._private.parameter", "ray._private.runtime_env.setup_hook", "uvloop")
_RUN_REAPER = ";".join(
    [
        "import sys",
        "sys.path.insert(0,sys.argv[1])",
        "from zoo_cluster.node.worker_reaper import main",
        "main(int(sys.argv[2]),sys.argv[3])",
    ]
)
READINESS_TASK = "zoo_cluster_ready"
THREADS_VARIABLE = "OMP_NUM_THREADS"


# Each takes a worker's env_vars, and says if a library that the fork server has loaded is no longer the driver's.
outdated_checks: list[Callable[[dict[str, str]], str | None]] = []
after_fork: list[Callable[[], None]] = []  # what the server of `preload` leaves each worker to do
instead_of_new_interpreter: Callable[[ForkRequest, str], NoReturn] | None = None  # likewise; it takes the reason


# In the fork server.


def preload() -> None:
    """Imports Ray, but calls nothing of it: a thread or an open channel would not survive the fork."""
    # Ray's C++ side reads these as it loads. They say: a worker of no job yet, whose raylet lives.
    for_import = {"RAY_JOB_ID": "ffffffff", "RAY_RAYLET_PID": str(os.getpid())}
    os.environ.update(for_import)
    try:
        with runtime_env.recording():
            import_module("ray")
    finally:
        for name in for_import:
            del os.environ[name]
    import_if_present(_START_IMPORTS)
    import_module("...lost_hosts", __name__)  # once, instead of in each worker


def import_if_present(names: tuple[str, ...]) -> None:
    for name in names:
        with suppress(Exception), runtime_env.recording():
            import_module(name)


def has_mark(kind: str, module: str) -> bool:
    return os.path.exists(_path_of_mark(kind, module))


def set_mark(kind: str, module: str) -> None:
    with suppress(OSError, KeyError):  # a task may have cleared its variables
        open(_path_of_mark(kind, module), "w").close()


def _path_of_mark(kind: str, module: str) -> str:
    return os.path.join(os.environ[MARKER], f"{kind}-{module}")


# In its children.


def reread_environment() -> None:
    """Has Ray read its RAY_* settings again. It first read them as the fork server imported it."""
    import ray

    if patches.REREAD_SETTINGS.available():
        ray._raylet.Config.initialize("")


def job_metadata() -> dict[str, str] | None:
    """Returns that of the job for which this worker runs, or None while it has no job that the GCS knows.

    The core worker has the job's config too, but if that is read before it has arrived, it stays empty for good.
    """
    rays_worker: Any = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    if not hasattr(rays_worker, "core_worker") or not patches.JOB_METADATA.available():
        return {}
    job_id = rays_worker.core_worker.get_current_job_id()
    if job_id.is_nil():
        return None
    jobs = rays_worker.gcs_client.get_all_job_info(
        job_or_submission_id=job_id.hex(), skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )
    return next((dict(job.config.metadata) for job in jobs.values()), None)


def run(request: ForkRequest) -> None:
    """Becomes a worker reaper, with the worker that the raylet asked for as its child."""
    procs.become_subreaper()
    reaper_pid = os.getpid()
    worker_pid = os.fork()
    request.link.close()
    if worker_pid:
        _become_reaper(worker_pid)
    procs.signal_on_parent_death(reaper_pid)
    os.setpgid(0, 0)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # as the raylet does for its own children
    os.environb.clear()
    os.environb.update(request.env)
    worker_output.leave_out_rays_rotation()
    _run_worker(request)


def _become_reaper(worker_pid: int) -> NoReturn:
    procs.signal_on_parent_death(os.getppid(), signal.SIGINT)
    journal = worker_journal.path_of(os.environ[MARKER], worker_pid)
    # A new image, so that the reaper does not hold a second copy of Ray's pages in YARN's count.
    os.execv(sys.executable, [sys.executable, "-IS", "-c", _RUN_REAPER, ARCHIVE, str(worker_pid), journal])


def _run_worker(request: ForkRequest) -> None:
    """Runs the worker. Its command begins with Ray's setup_worker.py, which would start a new interpreter for it."""
    argv = [with_own_spill_folder(word) for word in request.argv]
    context = _runtime_env_context(argv)
    python = context.pop("py_executable", None) or sys.executable
    if python != sys.executable:
        run_script(argv)
        return
    keep_archive_on_path(context)
    worker_argv = [word for word in argv[1:] if not _is_for_setup(word)]
    sys.path[sys.path.index(ARCHIVE)] = os.path.dirname(worker_argv[0])  # as for a script. PYTHONPATH has ours too
    if reason := _reason_for_new_interpreter(context):
        if instead_of_new_interpreter:
            instead_of_new_interpreter(request, reason)
        runtime_env.say_once(reason)
        context_word = CONTEXT_FLAG + json.dumps(context | {"py_executable": shlex.quote(python)})
        run_script([context_word if word.startswith(CONTEXT_FLAG) else word for word in argv])
        return
    reread_environment()
    for step in after_fork:
        step()
    _defer_arrow()
    for module in SAFE_TO_PRELOAD:
        around_import(module, partial(_marking, module), ExitStack())
    run_script(worker_argv)


@contextmanager
def _marking(module: str, _: object) -> Iterator[None]:
    set_mark(IMPORTED, module)
    yield


def _reason_for_new_interpreter(context: dict[str, Any]) -> str | None:
    """If there is none, it has applied the runtime_env."""
    for check in outdated_checks:
        if module := check(context.get("env_vars") or {}):
            return f"the driver has upgraded {module}, which the node had loaded for all workers"
    obstacle = runtime_env.enter(context) if any(context.values()) else None
    return f"their runtime_env {obstacle}" if obstacle else None


def _runtime_env_context(argv: list[str]) -> dict[str, Any]:
    for word in argv:
        if word.startswith(CONTEXT_FLAG):
            return json.loads(word.removeprefix(CONTEXT_FLAG))
    return {}


def _is_for_setup(word: str) -> bool:
    return word in ("-s", "-S") or word.startswith((CONTEXT_FLAG, "--language="))


def _defer_arrow() -> None:
    """Spares a worker that never uses PyArrow its import, which is half of a forked worker's start.

    Ray imports it in a worker's first task, only to register serializers. No object needs them before it is imported.
    """
    if not patches.DEFER_ARROW.available():
        return
    serializers: Any = sys.modules["ray._private.arrow_serialization"]
    register = serializers._register_custom_datasets_serializers

    def register_when_needed(context: Any) -> None:
        if _runs_tasks():
            _keep_thread_count_for_numpy()
        after_import("pyarrow", lambda _: register(context), ExitStack())

    serializers._register_custom_datasets_serializers = register_when_needed


def _runs_tasks() -> bool:
    """An actor keeps its CPUs for life."""
    return sys.modules["ray"].get_runtime_context().get_actor_id() is None


def _keep_thread_count_for_numpy() -> None:
    """NumPy reads its thread count as it loads. In stock Ray that is in this task, and the next may have other CPUs."""
    count = os.environ.get(THREADS_VARIABLE)
    around_import("numpy", lambda _: _thread_count_of(count), ExitStack())


@contextmanager
def _thread_count_of(count: str | None) -> Iterator[None]:
    earlier = os.environ.get(THREADS_VARIABLE)
    _set_thread_count(count)
    try:
        yield
    finally:
        _set_thread_count(earlier)


def _set_thread_count(count: str | None) -> None:
    if count is None:
        os.environ.pop(THREADS_VARIABLE, None)
    else:
        os.environ[THREADS_VARIABLE] = count

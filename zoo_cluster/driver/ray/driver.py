"""A user's process as a Ray driver: it connects to one chosen raylet, and can connect again after the head was lost.

Ray expects a driver to connect once, and to end with its head. So `connect` adds what a second session needs: a job id
that is new to this process, and an init that can be given up. It also keeps Ray's hands off the signals' handlers.
`session_gates.py` ends the calls of a session that is lost. Importing this file does not import Ray.
"""

import copy
import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

from ...node.ray import patches
from ...wire.errors import ClusterError, ConfigError
from ...wire.views import RayletAddress
from ..exit_hooks import keeping_handler
from .call_gate import FORKED_CHILD

DEFAULT_NAMESPACE = "az"
# Ray's functions in which a thread may be inside its native code.
_RAY_CALLS = {"auto_init_wrapper", "get_objects", "_next_sync", "put_object", "_actor_method_call"}
_SIGNALS_OF_RAY = (signal.SIGTERM, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
INIT_THREAD = "zoo_cluster-ray-init"
INIT_GRACE_S = 1.0  # for the thread to end by itself
POLL_INTERVAL_S = 0.1

_has_connected = False  # through `connect`
_last_job_id = 0


def is_connected() -> bool:
    """Returns whether this process has a Ray session. It does not import Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized"):  # another thread may be importing it
        return False
    return bool(ray.is_initialized())


def connected_to() -> str | None:
    """Returns the address of the GCS that this process is connected to."""
    if not is_connected():
        return None
    if not patches.SESSION_ADDRESS.available():
        return str(sys.modules["ray"].runtime_context.get_runtime_context().gcs_address)
    node = _global_worker().node
    return node.gcs_address if node else None


def _global_worker() -> Any:
    return sys.modules["ray"]._private.worker.global_worker


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for a while."""
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


# Connecting.


def connect(
    raylet: RayletAddress,
    keywords: Mapping[str, Any],
    is_obsolete: Callable[[], bool] = lambda: False,
    metadata: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Calls `ray.init` with the user's keywords, and gives up once `is_obsolete`. Returns the session's addresses."""
    import ray

    global _has_connected
    _has_connected = True
    # Ray writes into these: a folder becomes the name of a package that only this head has.
    users_keywords = copy_containers(dict(keywords))
    job_config = copy.deepcopy(keywords.get("job_config")) or ray.job_config.JobConfig()
    for name, value in {"zoo_cluster_script": script_path(), **(metadata or {})}.items():
        job_config.set_metadata(name, value)
    all_keywords = {
        "namespace": DEFAULT_NAMESPACE,
        **users_keywords,
        **_node_keywords(raylet),
        "address": raylet.gcs_address,
        "job_config": job_config,
    }
    with _keeping_handlers(), _quiet_init(), pinned(raylet), _fresh_job_id():
        context = _init_unless_obsolete(all_keywords, is_obsolete)
    return {**context.address_info, "redis_address": raylet.gcs_address}


def disconnect() -> None:
    if is_connected():
        with _keeping_handlers():
            sys.modules["ray"].shutdown()


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Raises ConfigError for what `ray.init` is sure to refuse, so that no session is given up for it."""
    import ray

    for name in keywords:
        if not patches.takes_keyword(ray.init, name):
            raise ConfigError(f"ray.init has no keyword {name!r}.")
    try:
        runtime_env = copy_containers(dict(keywords.get("runtime_env") or {}))
        # Ray's own check expects these to have been uploaded.
        _check_paths([runtime_env.pop("working_dir", None), *(runtime_env.pop("py_modules", None) or ())])
        ray.runtime_env.RuntimeEnv(**runtime_env)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"runtime_env: {error}") from None


def _check_paths(sources: list[Any]) -> None:
    """Passes over URIs and modules."""
    for source in sources:
        is_path = isinstance(source, (str, os.PathLike)) and "://" not in str(source)
        if is_path and not os.path.exists(source):
            raise ValueError(f"{source} does not exist")


def copy_containers(value: Any) -> Any:
    """Copies dicts and lists but not their items, because `py_modules` may hold modules."""
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_containers(item) for item in value]
    return value


def script_path() -> str:
    """Returns what to call this program in the list of jobs."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    if path:
        return str(os.path.abspath(path))
    return os.environ.get("JPY_SESSION_NAME", "(interactive)")


@contextmanager
def pinned(raylet: RayletAddress) -> Iterator[None]:
    """Makes `ray.init` choose this raylet.

    Ray would take any raylet of this host, the head's first, and that one may be restarted under the driver.
    """
    if not patches.PIN_RAYLET.available():
        yield
        return
    from ray._private import services

    def get_our_node(gcs_address: str, *_: object, **__: object) -> Any:
        return services.get_node(gcs_address, raylet.ray_node_id)

    if hasattr(services, "find_node_ids"):
        patch = replaced(services, "find_node_ids", lambda *_, **__: {raylet.ray_node_id})
    else:
        patch = replaced(services, "get_node_to_connect_for_driver", get_our_node)
    with patch:
        yield


def _node_keywords(raylet: RayletAddress) -> dict[str, str]:
    if not patches.NODE_KEYWORDS.available():
        return {}
    return {"_node_ip_address": raylet.ip, "_temp_dir": raylet.temp_dir}


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Keeps Ray's hands off the handlers of signals. It would replace them as it connects, and reset them as it leaves.

    A JVM in this process, such as JPype's, takes SIGSEGV in its normal work, and dies without its handler.
    """
    constants = import_module("ray._private.ray_constants")
    with ExitStack() as stack:
        stack.enter_context(replaced(faulthandler, "enable", lambda *_, **__: None))
        if hasattr(constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"):  # so that they are not away even for a moment
            stack.enter_context(replaced(constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        for number in _SIGNALS_OF_RAY:
            stack.enter_context(keeping_handler(number))
        yield


@contextmanager
def _quiet_init() -> Iterator[None]:
    """Drops what Ray logs at every connect, and its warning that it is not on the main thread."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO and "SIGTERM handler" not in str(record.msg)

    logger = logging.getLogger("ray._private.worker")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


@contextmanager
def _fresh_job_id() -> Iterator[None]:
    """Makes Ray skip the job ids that this process has had, with whichever head.

    Ids of objects derive from the job's. A reference from an earlier session must not name a new object.
    """
    if not patches.FRESH_JOB_ID.available():
        yield
        return
    state = sys.modules["ray"]._private.state
    next_job_id = state.next_job_id

    def unused_job_id(*arguments: Any, **keywords: Any) -> Any:
        global _last_job_id
        job_id = next_job_id(*arguments, **keywords)
        while job_id.int() <= _last_job_id:
            job_id = next_job_id(*arguments, **keywords)
        _last_job_id = job_id.int()
        return job_id

    with replaced(state, "next_job_id", unused_job_id):
        yield


class _GivenUp(BaseException):
    """Ends an abandoned `ray.init`. It is not an Exception, which Ray's retry loops would swallow."""


def _init_unless_obsolete(keywords: Mapping[str, Any], is_obsolete: Callable[[], bool]) -> Any:
    """Calls `ray.init` on a thread, because it waits for days when the head dies in the middle of it.

    After any error Ray is shut down, and can connect again.
    """
    import ray

    outcome: Future[Any] = Future()

    def call_init() -> None:
        with suppress(_GivenUp):
            try:
                outcome.set_result(ray.init(**keywords))
            except (Exception, SystemExit) as error:
                outcome.set_exception(error)

    thread = threading.Thread(target=call_init, name=INIT_THREAD, daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not is_obsolete():
            thread.join(POLL_INTERVAL_S)
        thread.join(INIT_GRACE_S)
        if not outcome.done():
            raise ConnectionError("its node went away meanwhile")
        return outcome.result()
    except BaseException:
        if not outcome.done():
            _abandon(thread)
        with suppress(Exception):
            _shut_down()
        raise


def _abandon(thread: threading.Thread) -> None:
    """Makes the thread end if it ever comes back from Ray's native code, and replaces the locks that it may hold."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_GivenUp))
    thread.join(INIT_GRACE_S)
    if not patches.ABANDON_INIT.available():
        return
    from ray._private import state, worker

    worker._connect_or_shutdown_lock = threading.RLock()
    state.state._init_lock = threading.Lock()


def _shut_down() -> None:
    import ray

    if patches.ABANDON_INIT.available():
        worker = ray._private.worker.global_worker
        if hasattr(worker, "core_worker"):
            worker.set_is_connected(True)  # or ray.shutdown() would leave its listeners running
    ray.shutdown()


# While connected.


def living_objects() -> set[str] | None:
    """Returns the ids, in hex, of the objects that this process still refers to or may have to rebuild.

    None means that Ray cannot tell.
    """
    if not is_connected():
        return set()
    if not patches.LIVING_OBJECTS.available():
        return None
    reference_counts = _global_worker().core_worker.get_all_reference_counts()
    return {os.fsdecode(object_id) for object_id in reference_counts}  # Ray gives the hex digits as bytes


def threads_in_ray() -> set[int]:
    """Returns the threads that are inside a Ray call, which would end the process if Ray were shut down under it."""
    ray_folder = os.path.dirname(sys.modules["ray"].__file__ or "")
    thread_ids = set()
    for thread_id, innermost_frame in sys._current_frames().items():
        for frame, _ in traceback.walk_stack(innermost_frame):
            code = frame.f_code
            if code.co_name in _RAY_CALLS and code.co_filename.startswith(ray_folder):
                thread_ids.add(thread_id)
    return thread_ids


def explain_deaths(notes: Callable[[], str]) -> Callable[[], None]:
    """Adds the task's id and `notes()` to Ray's errors, which say only that a worker died. Returns how to undo that."""
    from ray import exceptions

    def with_notes(plain_str: Callable[[Any], str]) -> Callable[[Any], str]:
        def describe(error: Any) -> str:
            advice = " ctx.logs(error) has its last output." if hasattr(error, "task_id") else ""
            return plain_str(error) + advice + notes()

        return describe

    def deserialize_objects(worker: Any, serialized: Any, refs: Any, *arguments: Any, **keywords: Any) -> Any:
        values = plain_deserialize(worker, serialized, refs, *arguments, **keywords)
        for value, ref in zip(values, refs, strict=False):
            if type(value) is exceptions.WorkerCrashedError and ref is not None:
                value.task_id = ref.task_id().hex()
        return values

    undo = ExitStack()
    if patches.EXPLAIN_DEATHS.available():
        worker_class = type(_global_worker())
        plain_deserialize = worker_class.deserialize_objects
        undo.enter_context(replaced(worker_class, "deserialize_objects", deserialize_objects))
        for error_class in (exceptions.ActorDiedError, exceptions.WorkerCrashedError):
            undo.enter_context(replaced(error_class, "__str__", with_notes(error_class.__str__)))
    return undo.close


# In a forked child.


class _NoSessionInChild(ClusterError, AttributeError):
    """Ray's finalizers ask with `hasattr` whether there is a core worker."""


def _refuse_in_child(_worker: Any, name: str) -> None:
    raise _NoSessionInChild(FORKED_CHILD) if name == "core_worker" else AttributeError(name)


def _disown_in_child() -> None:
    """Drops a forked child's session. At its exit Ray would tear down the connection that it shares with its parent."""
    if not _has_connected or not is_connected() or not patches.DISOWN_IN_CHILD.available():
        return
    worker = _global_worker()
    global_state = sys.modules["ray"]._private.state.state
    for owner in (worker, global_state):
        attributes = dict(vars(owner))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(attributes))  # never freed
    worker.set_is_connected(False)
    del worker.core_worker
    type(worker).__getattr__ = _refuse_in_child
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # ends it, with its status, before Ray's native exit handlers


os.register_at_fork(after_in_child=_disown_in_child)

"""A `ray.init` that can be given up. Ray's own waits for days when the head dies in the middle of it."""

import ctypes
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ...node.ray import patches

THREAD = "zoo_cluster-ray-init"
GRACE_S = 1.0  # for the thread to end by itself
POLL_INTERVAL_S = 0.1


class _GivenUp(BaseException):
    """Ends an abandoned `ray.init`. It is not an Exception, which Ray's retry loops would swallow."""


def init(keywords: Mapping[str, Any], is_obsolete: Callable[[], bool]) -> Any:
    """Calls `ray.init`, and gives up once `is_obsolete`. After any error Ray is shut down, and can connect again."""
    import ray

    outcome: Future[Any] = Future()

    def call_init() -> None:
        with suppress(_GivenUp):
            try:
                outcome.set_result(ray.init(**keywords))
            except (Exception, SystemExit) as error:
                outcome.set_exception(error)

    thread = threading.Thread(target=call_init, name=THREAD, daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not is_obsolete():
            thread.join(POLL_INTERVAL_S)
        thread.join(GRACE_S)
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
    thread.join(GRACE_S)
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

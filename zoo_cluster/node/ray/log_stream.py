"""Brings the workers' output to the driver, with Ray's log monitor on a thread, and flushes it before a stop.

The Ray runner streams and flushes, and a driver waits for the flush.
A flush ends with a batch that has no line. The GCS keeps the order, so a driver that has seen it has all before it.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import patches

RESTART_DELAY_S = 5
MAX_FLUSH_PASSES = 10  # a worker may never stop printing
_STEPS = ("update_log_filenames", "open_closed_files", "check_log_files_and_publish_updates")

_lock = threading.RLock()
_stream: "_Stream | None" = None


def start(node: Any) -> None:
    threading.Thread(target=_run, args=[node], daemon=True).start()


def flush(mark: str) -> bool:
    """Publishes all that this node's workers have printed, and then the mark. Returns False if it cannot."""
    if _stream is None or not patches.FLUSH_OUTPUT.available():
        return False
    _stream.flush(mark)
    return True


def await_flush(request_flush: Callable[[str], int | None], timeout_s: float) -> bool:
    """On a driver. `request_flush` returns how many nodes have sent the mark, or None if one cannot.

    Returns False if nothing tells when the output is complete.
    """
    if not patches.RECEIVE_FLUSH.available():
        return False
    from ray._private import worker

    if not getattr(worker.global_worker, "logger_thread", None):  # there is none with log_to_driver=False
        return True
    mark = f"zoo_cluster-{os.urandom(8).hex()}"
    arrivals = threading.Semaphore(0)

    def count_marks(batch: dict[str, Any]) -> None:
        if batch.get("task_name") == mark:
            arrivals.release()

    deadline = time.monotonic() + timeout_s
    worker.global_worker_stdstream_dispatcher.add_handler(mark, count_marks)
    try:
        count = request_flush(mark)
        for _ in range(count or 0):
            arrivals.acquire(timeout=max(0.0, deadline - time.monotonic()))
    finally:
        with suppress(KeyError):
            worker.global_worker_stdstream_dispatcher.remove_handler(mark)
    return count is not None


def _run(node: Any) -> None:
    global _stream
    _stream = _Stream(node)
    while True:
        try:
            _stream.monitor.run()
        except Exception as error:
            print(f"the log stream to the driver failed, and resumes: {error!r}", file=sys.stderr, flush=True)
            time.sleep(RESTART_DELAY_S)


class _Stream:
    """Ray's log monitor, whose steps take a lock, so that another thread can flush between them."""

    def __init__(self, node: Any) -> None:
        import logging

        from ray._private import log_monitor

        plain = log_monitor.LogMonitor
        logging.getLogger(plain.__module__).setLevel(logging.WARNING)
        overrides = {name: _locked(getattr(plain, name)) for name in _STEPS if hasattr(plain, name)}
        overrides["get_is_autoscaler_v2"] = lambda *_: False  # there is no autoscaler, and asking is slow
        monitor_class = type(plain.__name__, (plain,), overrides)
        self._publisher = node.get_gcs_client()
        self._ip = node.node_ip_address
        self.monitor = monitor_class(self._ip, node.get_logs_dir_path(), self._publisher, _is_alive)

    def flush(self, mark: str) -> None:
        with _lock:
            self.monitor.update_log_filenames()
            for _ in range(MAX_FLUSH_PASSES):
                self.monitor.open_closed_files()
                if not self.monitor.check_log_files_and_publish_updates():
                    break
            self._publisher.publish_logs({"ip": self._ip, "pid": 0, "job": None, "lines": [], "task_name": mark})


def _locked(step: Callable[..., Any]) -> Callable[..., Any]:
    def run_step(monitor: Any) -> Any:
        with _lock:
            return step(monitor)

    return run_step


def _is_alive(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")

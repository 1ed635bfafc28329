"""Keeps the workers' output and Ray's warnings coming to a driver whose GCS was started again."""

import sys
import threading
import time
from typing import Any

from ...node.ray import patches

RETRY_INTERVAL_S = 0.05
TIMEOUT_S = 30.0


def renew() -> None:
    """Subscribes the current session again, on threads. Ray does that only for its native subscribers."""
    worker: Any = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)  # no import may hold us up
    if worker is None or not worker.connected or not patches.RESUBSCRIBE.available():
        return
    subscribers = [getattr(worker, "gcs_error_subscriber", None)]
    if getattr(worker, "logger_thread", None):  # there is none with log_to_driver=False
        subscribers.append(worker.gcs_log_subscriber)
    for subscriber in filter(None, subscribers):
        threading.Thread(target=_subscribe, args=[subscriber], name="zoo_cluster-subscribe", daemon=True).start()


def _subscribe(subscriber: Any) -> None:
    """It fails until its channel has reconnected. One that has been closed meanwhile does nothing."""
    import ray

    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            subscriber.subscribe()
            return
        except ray.exceptions.RayError:
            time.sleep(RETRY_INTERVAL_S)

"""Rotates a worker's stdout and stderr, in that worker.

Ray's own rotation passes them through a pipe to a thread, so a worker that crashes loses its last lines. Here the
worker writes straight to the files, as on a laptop, and a thread swaps a file that has grown too large.
"""

import os
import threading
import time
from contextlib import suppress

SIZE_VARIABLE = "RAY_ROTATION_MAX_BYTES"
MAX_FILE_BYTES = 32 * 2**20
CHECK_INTERVAL_S = 2.0


def leave_out_rays_rotation() -> None:
    """Call it before Ray's worker starts. The variable is meant for the daemons, unless the user has changed it."""
    if os.environ.get(SIZE_VARIABLE) == str(MAX_FILE_BYTES):
        del os.environ[SIZE_VARIABLE]


def start_rotation(stdout_path: str, stderr_path: str) -> None:
    def run() -> None:
        while True:
            time.sleep(CHECK_INTERVAL_S)
            rotate(1, stdout_path)
            rotate(2, stderr_path)

    if SIZE_VARIABLE not in os.environ:
        threading.Thread(target=run, name="zoo_cluster-rotation", daemon=True).start()


def rotate(descriptor: int, path: str) -> None:
    """Leaves a descriptor alone that the task has pointed elsewhere."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        if status.st_size > MAX_FILE_BYTES and os.path.samestat(status, os.stat(path)):
            os.replace(path, f"{path}.1")
            with open(path, "ab") as file:
                os.dup2(file.fileno(), descriptor)

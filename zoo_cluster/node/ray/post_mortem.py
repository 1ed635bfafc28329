"""Asks the GCS whether Ray meant a worker to end, and notes that in its journal. The Ray runner runs this.

The exit status cannot tell: `ray.kill` and a crash may both give 1, or SIGKILL.
"""

import os
import re
import threading
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from .. import worker_journal
from . import patches

POLL_INTERVAL_S = 0.1
GCS_LEARNS_WITHIN_S = 4.0
MAX_REASON_CHARS = 300
_INTENDED = ("INTENDED_SYSTEM_EXIT", "INTENDED_USER_EXIT")
_OWN_EXIT = re.compile(r"Worker exits with an exit code \d+")  # as by sys.exit
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class PostMortem:
    def __init__(self, node_dir: str, gcs_address: str) -> None:
        self._node_dir = node_dir
        self._gcs_address = gcs_address
        self._missed_at: dict[int, float] = {}  # by pid

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        for pid, path in worker_journal.journals_in(self._node_dir).items():
            if worker_journal.awaits_verdict(worker_journal.read(path)):  # of an earlier start
                worker_journal.append(self._node_dir, pid, died=False, rays_reason="its node was restarted")
        judged: set[int] = set()
        while True:
            time.sleep(POLL_INTERVAL_S)
            journals = worker_journal.journals_in(self._node_dir)
            gone = [pid for pid in journals if not os.path.exists(f"/proc/{pid}")]
            self._missed_at = {pid: self._missed_at.get(pid, time.monotonic()) for pid in gone}
            judged.intersection_update(gone)
            for pid in set(gone) - judged:
                facts = worker_journal.read(journals[pid])
                if not worker_journal.awaits_verdict(facts):
                    judged.add(pid)
                elif verdict := self._judge(pid, facts):
                    worker_journal.append(self._node_dir, pid, time=time.time(), **verdict)

    def _judge(self, pid: int, facts: worker_journal.Facts) -> worker_journal.Facts | None:
        """Returns None if the raylet may not have told the GCS yet."""
        with suppress(Exception):  # the GCS is away
            if verdict := self._ask_gcs(facts["id"]):
                return verdict
        if time.monotonic() - self._missed_at[pid] > GCS_LEARNS_WITHIN_S:
            return {"died": bool(facts.get("exit_code"))}
        return None

    def _ask_gcs(self, worker_id: str) -> worker_journal.Facts | None:
        if not patches.WORKER_EXITS.available():
            return None
        import ray
        from ray.core.generated import common_pb2, gcs_pb2

        row = gcs_pb2.WorkerTableData.FromString(self._gcs.get_worker_info(ray.WorkerID.from_hex(worker_id)))
        if row.is_alive:
            return None
        exit_type = common_pb2.WorkerExitType.Name(row.exit_type)
        return {"died": exit_type not in _INTENDED, "rays_reason": _reason_in(row, exit_type)[:MAX_REASON_CHARS]}

    @cached_property
    def _gcs(self) -> Any:
        import ray

        options = ray._raylet.GcsClientOptions.create(self._gcs_address, None, True, False)
        accessor = ray._raylet.GlobalStateAccessor(options)
        if not accessor.connect():
            raise ConnectionError(self._gcs_address)
        return accessor


def _reason_in(row: Any, exit_type: str) -> str:
    if traceback := row.creation_task_exception.formatted_exception_string.strip():
        return f"its constructor raised {_COLOUR.sub('', traceback.splitlines()[-1])}"
    if exit_type != "SYSTEM_ERROR":
        return _COLOUR.sub("", row.exit_detail).partition("\n")[0]
    own_exit = _OWN_EXIT.search(row.exit_detail)  # any other detail of this type is a guess
    return own_exit[0] if own_exit else ""

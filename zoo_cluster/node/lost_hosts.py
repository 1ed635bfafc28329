"""The file in a node's folder that lists the cluster's lost hosts. The agent writes it, and Ray's processes read it."""

import os
from contextlib import suppress

from .linux.node_dir import read_record, write_record

FILE_NAME = "lost-hosts.json"

LostHosts = dict[str, float]  # an address, and the `time.monotonic()` at which the agent heard of its loss


def write(node_dir: str, hosts: LostHosts) -> None:
    path = os.path.join(node_dir, FILE_NAME)
    with suppress(OSError):  # a full disk is reported elsewhere
        if hosts:
            write_record(path, {"hosts": hosts})
        else:
            os.unlink(path)


def read(node_dir: str) -> LostHosts:
    record = read_record(os.path.join(node_dir, FILE_NAME))
    return record["hosts"] if record else {}

"""Gives a node a working folder that Spark does not delete. The Spark task calls `enter`, and the agent `leave`.

Under Spark Connect a task works in its session's folder of artifacts: files, py-files, and perhaps its Python. The
executor deletes that 30 minutes after the session's last task, or when other sessions need its place in a cache. So the
agent makes a twin of it from hard links, which takes no space, and points every path that it knows at the twin.
"""

import os
import shutil
import sys
from contextlib import suppress

from .linux.node_dir import NodeDir

_SESSION_VARIABLE = "SPARK_JOB_ARTIFACT_UUID"
_TWIN_NAME = "work"


def enter() -> None:
    """Spark reuses a Python worker whose folder it has deleted, and puts the artifacts in a new one of that name."""
    if folder := _find():
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)


def leave(node_dir: NodeDir) -> None:
    """Moves this process, and so all that it starts, to the twin."""
    folder = _find()
    if folder is None:
        return
    twin = os.path.realpath(node_dir.make_folder(_TWIN_NAME, under=os.path.dirname(folder)))
    _link_tree(folder, twin, folder, twin)
    os.chdir(twin)
    sys.executable = sys.executable.replace(folder, twin)
    sys.path[:] = [entry.replace(folder, twin) for entry in sys.path]
    os.environ.update({name: value.replace(folder, twin) for name, value in os.environ.items() if folder in value})


def _find() -> str | None:
    folder = os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
    return folder if os.path.basename(folder) == os.environ.get(_SESSION_VARIABLE) else None


def _link_tree(source: str, target: str, folder: str, twin: str) -> None:
    for entry in list(os.scandir(source)):
        path = os.path.join(target, entry.name)
        with suppress(FileNotFoundError):  # a running Spark task has removed a file of its own
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path).replace(folder, twin), path)
            elif entry.is_dir():
                os.mkdir(path)
                _link_tree(entry.path, path, folder, twin)
            elif entry.is_file():
                _link_or_copy(entry.path, path)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another account's file, or a file system without hard links
        shutil.copy2(source, target)

"""What any process can learn of the disk behind a path: whether another host has it too, and whether it lasts.

Both mistakes lose data. A node that wrongly takes a folder for shared writes where nobody reads, and a driver in a
container writes where YARN or Kubernetes deletes. So a path's name never counts, only what the kernel says of it.
"""

import errno
import functools
import os
import re
import time
from collections.abc import Iterator

from ..wire.immutable import immutable
from ..wire.messages.storage import Stamp

DEFAULT_FOLDER = "~/ray_results"  # of the storage, as in Ray
NETWORK_TYPES = ("nfs", "fuse", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "gfs2", "9p", "virtiofs")
CONTAINER_TYPES = ("overlay", "fuse-overlayfs", "fuse.fuse-overlayfs", "tmpfs")
POD_VOLUME = "kubernetes.io~empty-dir"


@immutable
class Mount:
    point: str
    source_folder: str  # which part of its device it shows
    type: str


def is_within(path: str, folder: str) -> bool:
    """Whether the path leads into the folder, when the links in both are followed."""
    real_folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), real_folder]) == real_folder


def path_and_parents(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        path = parent
        yield path


def has_broken_link(folder: str, recursive: bool) -> bool:
    for parent, _, names in os.walk(folder):
        if not all(os.path.exists(os.path.join(parent, name)) for name in names):
            return True
        if not recursive:
            break
    return False


def mount_of(path: str) -> Mount:
    real_path = os.path.realpath(path)
    found = Mount("/", "/", "")
    for mount in _mounts():
        holds_path = os.path.commonpath([real_path, mount.point]) == mount.point
        if holds_path and len(mount.point) >= len(found.point):  # of two at one point, the later hides the earlier
            found = mount
    return found


def _mounts() -> list[Mount]:
    mounts = []
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        for line in table:
            fields = line.split()
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4])
            mounts.append(Mount(point, fields[3], fields[fields.index("-") + 1]))
    return mounts


def is_on_network(path: str) -> bool:
    kind = mount_of(path).type
    return kind.startswith(NETWORK_TYPES) and kind not in CONTAINER_TYPES


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def stamp_of(path: str) -> Stamp:
    status = os.stat(path)
    return Stamp(path, boot_id(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def has_same_file(theirs: Stamp) -> bool:
    """Whether this process sees the very file that another has stamped, and not a copy under the same name."""
    try:
        ours = stamp_of(theirs.path)
    except OSError:
        return False
    if is_on_network(ours.path):  # each host may number the devices and inodes for itself
        return (ours.size, ours.mtime_ns) == (theirs.size, theirs.mtime_ns)
    if ours.boot_id == theirs.boot_id:
        return ours == theirs
    # Hosts that were cloned from one image agree in all that is older than their boot.
    booted_at_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return (ours.inode, ours.ctime_ns) == (theirs.inode, theirs.ctime_ns) and ours.ctime_ns > booted_at_ns


def ends_with_application(path: str, in_cluster: bool) -> bool:
    """Whether YARN or Kubernetes deletes this path. `in_cluster` says that this process's container is theirs."""
    if "CONTAINER_ID" in os.environ:
        application_dirs = filter(None, os.environ.get("LOCAL_DIRS", "").split(","))
        if any(is_within(path, folder) for folder in application_dirs):
            return True
        # YARN gives every container one HOME, on whichever host that has landed.
        if in_cluster and is_within(path, os.path.expanduser(DEFAULT_FOLDER)) and not is_on_network(path):
            return True
    if not in_cluster:
        return False
    mount = mount_of(path)
    is_pods_root = mount.point == "/" and "KUBERNETES_SERVICE_HOST" in os.environ
    return is_pods_root or mount.type in CONTAINER_TYPES or POD_VOLUME in mount.source_folder


def refusal_of_doomed(path: str) -> PermissionError:
    reason = (
        "This folder is deleted with the Spark application, so what is written there would be lost. "
        "Write to a URI such as s3://... or hdfs://..., or to a mounted volume. For checkpoints, set `storage` to one"
    )
    return PermissionError(errno.EACCES, reason, path)

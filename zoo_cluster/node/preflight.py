"""Finds out, without starting Ray, why it could not run here. The agent runs it first, as does `examine`.

Ray meets these limits with a crash or a hang that names no cause. Each check first raises the soft limit if it may.
"""

import os
import resource
import sys

from ..wire.errors import StartupError
from ..wire.specs import ClusterSpec, NodeSpec
from . import memory, versions
from .linux import host, procs
from .linux.node_dir import NodeDir

MIB = 2**20
GIB = 2**30
MIN_FREE_DISK_BYTES = 16 * MIB
ADDRESS_SPACE_BESIDE_STORE_BYTES = 6 * GIB  # each of Ray's processes reserves some for about fifty threads
AMPLE_OPEN_FILES = 65536
FILES_PER_NODE = 256
FILES_PER_CORE = 32
THREADS_PER_NODE = 150
THREADS_PER_CORE = 50


def check(cluster: ClusterSpec, node: NodeSpec, node_dir: NodeDir) -> memory.Budget:
    """Returns the node's memory budget, and makes its folders. Raises StartupError with the cause and the remedy."""
    if cluster.environment == "executor" or node.on_driver:
        _check_ray(cluster.ray_version)
    budget = memory_budget(cluster, node)
    cores = max(1, node.cores)
    _check_address_space(budget.object_store)
    _check_open_files(cores)
    _check_threads(cores)
    spill_parent = cluster.temp_dir
    if node.local_dir and os.access(node.local_dir, os.W_OK):
        spill_parent = node.local_dir
    _make_folder(node_dir, "ray", cluster.temp_dir)
    _make_folder(node_dir, "spill", spill_parent)
    return budget


def memory_budget(cluster: ClusterSpec, node: NodeSpec) -> memory.Budget:
    budget = memory.budget(cluster, node, _measure_host())
    if budget.store_is_on_disk and not cluster.spills:
        raise StartupError(
            "its /dev/shm is too small for Ray's object store, and with spilling off that may not be a file on disk. "
            "Enlarge /dev/shm, or set spilling to on."
        )
    return budget


def _measure_host() -> memory.Host:
    total, available = host.memory()
    return memory.Host(
        cpus=os.cpu_count() or 1,
        total=total,
        available=available,
        shm_free=host.free_space("/dev/shm"),
        cgroup_limit=host.cgroup_memory_limit(),
    )


def _check_ray(wanted: str) -> None:
    found = versions.ray_version()
    remedy = f"Install ray=={wanted} there, or leave the setting environment at auto."
    if found is None:
        raise StartupError(f"Ray is not installed for its Python, {sys.executable}. {remedy}")
    if found != wanted:
        raise StartupError(f"its Ray is {found} and the driver's is {wanted}. {remedy}")


def _check_address_space(object_store: int) -> None:
    limit = host.raise_limit(resource.RLIMIT_AS)
    needed = object_store + ADDRESS_SPACE_BESIDE_STORE_BYTES  # each of Ray's processes maps the whole store
    if limit is not None and limit < needed:
        raise StartupError(
            f"its address-space limit is {limit / GIB:.1f} GiB, and Ray needs {needed / GIB:.1f} GiB. "
            "Unset spark.executor.pyspark.memory, which sets this limit, and use spark.executor.memoryOverhead; "
            "or raise `ulimit -v`."
        )


def _check_open_files(cores: int) -> None:
    limit = host.raise_limit(resource.RLIMIT_NOFILE, AMPLE_OPEN_FILES)
    needed = FILES_PER_NODE + FILES_PER_CORE * cores
    if limit is not None and limit < needed:
        raise StartupError(f"its open-file limit is {limit}, and Ray needs at least {needed}. Raise `ulimit -n`.")


def _check_threads(cores: int) -> None:
    limits = [left for left in (host.cgroup_threads_left(), _user_threads_left()) if left is not None]
    needed = THREADS_PER_NODE + THREADS_PER_CORE * cores
    if limits and min(limits) < needed:
        raise StartupError(
            f"its thread limit leaves room for {max(0, min(limits))} more threads, and Ray needs about {needed}. "
            "Raise `ulimit -u`, or the container's pids limit."
        )


def _user_threads_left() -> int | None:
    limit = host.raise_limit(resource.RLIMIT_NPROC)
    user = os.getuid()
    if limit is None or user == 0:  # the kernel does not hold root's threads against the limit
        return limit
    return limit - sum(proc.threads for proc in procs.scan() if procs.owner(proc.pid) == user)


def _make_folder(node_dir: NodeDir, name: str, parent: str | None) -> None:
    shown = parent or os.path.dirname(node_dir.path)
    remedy = "Set temp_dir to a writable folder with free space."
    try:
        free = host.free_space(node_dir.make_folder(name, parent))
    except OSError as error:
        raise StartupError(f"the temp folder {shown} is not writable ({error.strerror}). {remedy}") from None
    if free < MIN_FREE_DISK_BYTES:
        raise StartupError(f"the temp folder {shown} is full ({free // MIB} MiB free). {remedy}")

"""Find out, without starting Ray, why it could not run here."""

import os
import resource
import sys

from ..adapters import versions
from ..model.errors import StartupError
from ..model.messages import Plan, Seat
from ..policy import memory
from ..system import host, procs
from ..system.home import Home

GIB = 2**30
DISK = 16 * 2**20


def check(plan: Plan, seat: Seat, home: Home) -> memory.Budget:
    """Also makes the node's folders. Raises StartupError with the cause and the remedy."""
    _check_ray(plan["ray_version"])
    total, available = host.memory()
    facts = memory.Host(os.cpu_count() or 1, total, available, host.free_space("/dev/shm"), host.cgroup_memory_limit())
    budget = memory.budget(plan, seat, facts)
    _check_limits(max(1, seat["cores"]), budget.object_store)
    spill_under = seat["local_dir"] if os.access(seat["local_dir"] or "", os.W_OK) else None
    for name, under in (("ray", plan["temp_dir"]), ("spill", spill_under or plan["temp_dir"])):
        where = under or os.path.dirname(home.path)
        remedy = "Set temp_dir to a writable folder with free space."
        try:
            free = host.free_space(home.make_folder(name, under))
        except OSError as error:
            raise StartupError(f"the temp folder {where} is not writable ({error.strerror}). {remedy}") from None
        if free < DISK:
            raise StartupError(f"the temp folder {where} is full ({free // 2**20} MiB free). {remedy}")
    return budget


def _check_ray(wanted: str) -> None:
    found = versions.ray_version()
    remedy = f"Install ray=={wanted} there, or ship the driver's environment with --archives and set PYSPARK_PYTHON."
    if found is None:
        raise StartupError(f"Ray is not installed for its Python, {sys.executable}. {remedy}")
    if found != wanted:
        raise StartupError(f"its Ray is {found} and the driver's is {wanted}. {remedy}")


def _check_limits(cores: int, object_store: int) -> None:
    # Each of Ray's processes maps the whole store, and reserves address space for some fifty threads.
    space, needed = host.raise_limit(resource.RLIMIT_AS), object_store + 6 * GIB
    if space is not None and space < needed:
        raise StartupError(
            f"its address-space limit is {space / GIB:.1f} GiB, and Ray needs {needed / GIB:.1f} GiB. "
            "Unset spark.executor.pyspark.memory, which sets this limit, and use spark.executor.memoryOverhead; "
            "or raise `ulimit -v`."
        )
    files, needed = host.raise_limit(resource.RLIMIT_NOFILE, 65536), 256 + 32 * cores
    if files is not None and files < needed:
        raise StartupError(f"its open-file limit is {files}, and Ray needs at least {needed}. Raise `ulimit -n`.")
    left, needed = host.cgroup_threads_left(), 150 + 50 * cores
    if (most := host.raise_limit(resource.RLIMIT_NPROC)) is not None:
        mine = (proc for proc in procs.scan() if procs.owner(proc.pid) == os.getuid() != 0)
        left = min(left if left is not None else most, most - sum(proc.threads for proc in mine))
    if left is not None and left < needed:
        raise StartupError(
            f"its thread limit leaves room for {max(0, left)} more threads, and Ray needs about {needed}. "
            "Raise `ulimit -u`, or the container's pids limit."
        )

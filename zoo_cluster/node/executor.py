"""What a Spark task finds out about its executor, and which of its surroundings it hands to an agent.

Spark tells a Python task no executor id, so that comes from the command line of the JVM above it. A user's process
calls `environment` too, for the agent on its own host.
"""

import os
import pkgutil
import site
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder
from itertools import pairwise

from ..wire.immutable import immutable
from .depot import is_in_a_depot
from .linux import procs

# Spark's thread limit, its secret, and what leads to some other Ray.
DROPPED_VARIABLES = frozenset(
    {"OMP_NUM_THREADS", "PYTHON_WORKER_FACTORY_SECRET", "RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_RAYLET_PID"}
)
# Under Kubernetes' statefulset and deployment allocators, an executor asks the driver for its id after it has started.
_UNASSIGNED_ID = "EXECID"
SPARK_FILES = "ZOO_CLUSTER_SPARK_FILES"  # the folder of `SparkFiles`, for the node's workers
EXECUTOR_PID = "ZOO_CLUSTER_EXECUTOR"  # likewise; a node that is not on an executor lacks it
_PRINT_PATH = "import os,sys;sys.stdout.buffer.write(os.fsencode('\\0'.join(['',*sys.path,''])))"


@immutable
class Whereabouts:
    """Where a task runs."""

    executor: str  # its id, which is "driver" in local mode
    cores: int | None  # None in local mode
    jvm: procs.Identity
    gpus: list[str]
    local_dir: str | None


def whereabouts() -> Whereabouts:
    """Describes the calling task's executor, mostly from the command line of its JVM."""
    from pyspark import TaskContext

    task = TaskContext.get()
    jvm = _find_jvm()
    arguments = os.fsdecode(procs.read(jvm.pid, "cmdline")).split("\0")
    flags = dict(pairwise(arguments))
    executor_id = flags.get("--executor-id", "driver")
    if executor_id == _UNASSIGNED_ID:
        executor_id = flags["--hostname"].strip("[]")
    cores = None
    if "--executor-id" in flags:
        cores = int(flags["--cores"])
    gpu_resource = task.resources().get("gpu")
    gpus = []
    if gpu_resource:
        gpus = list(dict.fromkeys(gpu_resource.addresses))
    return Whereabouts(
        executor=executor_id,
        cores=cores,
        jvm=jvm.identity,
        gpus=gpus,
        local_dir=_local_dir(task.partitionId()),
    )


def _local_dir(partition_id: int) -> str | None:
    folders = _list_in_variable("SPARK_LOCAL_DIRS")
    if not folders:
        return None
    return folders[partition_id % len(folders)]


def _list_in_variable(name: str) -> list[str]:
    return [item for item in os.environ.get(name, "").split(",") if item]


def _find_jvm() -> procs.Proc:
    """Returns the nearest ancestor that runs Spark, however many launchers stand between."""
    ancestor = procs.look_up(os.getppid())
    while ancestor:
        if _runs_spark(ancestor):
            return ancestor
        ancestor = procs.look_up(ancestor.parent)
    # Spark goes on using a Python worker whose daemon was killed. That one has only its folder in common with the JVM.
    own_session = [proc for proc in procs.scan() if proc.session == os.getsid(0)]
    jvms = [proc for proc in own_session if _shares_our_folder(proc) and _runs_spark(proc)]
    if len(jvms) != 1:
        raise OSError("has a Python worker that cannot find its JVM")
    return jvms[0]


def _runs_spark(proc: procs.Proc) -> bool:
    return proc.name == "java" or b"\0org.apache.spark." in procs.read(proc.pid, "cmdline")


def _shares_our_folder(proc: procs.Proc) -> bool:
    try:
        return os.path.samefile(f"/proc/{proc.pid}/cwd", ".")
    except OSError:
        return False


# What a node inherits.


def visible_devices(addresses: list[str]) -> str:
    """Returns CUDA_VISIBLE_DEVICES for these GPUs.

    Spark's addresses are device numbers, or positions among the devices that the container is shown.
    """
    shown = _list_in_variable("CUDA_VISIBLE_DEVICES")
    are_devices = set(addresses) <= set(shown)
    could_be_positions = all(address.isdigit() and int(address) < len(shown) for address in addresses)
    if could_be_positions and not are_devices:
        return ",".join(shown[int(address)] for address in addresses)
    return ",".join(addresses)


def environment(keep: list[str]) -> dict[str, str]:
    """Returns this task's environment for an agent, without those of DROPPED_VARIABLES that are not in `keep`."""
    dropped = DROPPED_VARIABLES.difference(keep)
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env["PYTHONPATH"] = _python_path()
    return env


def spark_files() -> dict[str, str]:
    """Returns the variable that tells a node where this Spark task has its shipped files."""
    from pyspark import SparkFiles

    return {SPARK_FILES: os.path.abspath(SparkFiles.getRootDirectory())}


def _python_path() -> str:
    """Returns the PYTHONPATH with which a new interpreter imports what this one would.

    Python puts PYTHONPATH before site-packages. So it is the place for what is before them here: py-files, a PEX's
    wheels, pyspark.zip. A folder that comes after them would move to the front, and could hide a newer library there.
    """
    site_folders = _site_folders()
    entries = _entries()
    first_site = next((index for index, entry in enumerate(entries) if entry in site_folders), len(entries))
    early = entries[:first_site]
    late = entries[first_site:]
    if site_folders.issuperset(late):
        return os.pathsep.join(early)
    found_anyway = site_folders | _path_of_new_interpreter(early)  # with the folders that .pth files name
    appended = [entry for entry in late if entry not in found_anyway]
    if any(_would_hide(entry, late[: late.index(entry)]) for entry in appended):
        # Only if need be, because site-packages then also come before the virtualenv of a runtime_env.
        return os.pathsep.join(entries)
    return os.pathsep.join(early + appended)


def _entries() -> list[str]:
    """Returns the usable entries of `sys.path`, without the standard library's."""
    standard = {sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")}
    standard |= {os.path.join(folder, "lib-dynload") for folder in standard}
    entries = [os.path.abspath(entry) for entry in sys.path if not entry.endswith(".jar") and not is_in_a_depot(entry)]
    return [entry for entry in dict.fromkeys(entries) if entry not in standard and os.path.exists(entry)]


def _site_folders() -> set[str]:
    own = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()}
    return own.union(site.getsitepackages())


def _path_of_new_interpreter(python_path: list[str]) -> set[str]:
    """Asks one, because a .pth file may run code. The separators keep apart whatever that code prints."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(python_path)}
    ended = subprocess.run([sys.executable, "-c", _PRINT_PATH], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return set(os.fsdecode(ended.stdout).split("\0"))


def _would_hide(folder: str, earlier_folders: list[str]) -> bool:
    return any(PathFinder.find_spec(module.name, earlier_folders) for module in pkgutil.iter_modules([folder]))

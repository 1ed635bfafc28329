"""How much memory a node and its object store get."""

import math
from typing import NamedTuple

from ..model.errors import StartupError
from ..model.messages import Container, Plan, Seat

MIB = 2**20
JVM_NATIVE = 256 * MIB  # what a JVM and Spark's Python workers use beside the heap
DAEMONS = 450 * MIB  # resident sizes of an idle head, summed as YARN does
PER_CORE = 150 * MIB  # an idle Ray worker, and the Spark worker that may hold its slot
MIN_STORE = 80 * MIB
MAX_DEFAULT_STORE = 200 * 10**9  # Ray's own cap


class Host(NamedTuple):
    cpus: int
    total: int
    available: int
    shm_free: int
    cgroup_limit: int | None


class Budget(NamedTuple):
    total: int
    object_store: int
    tasks: int  # Ray's `memory` resource


def room_in(container: Container) -> int:
    return container["overhead"] + container["extra"] - JVM_NATIVE


def driver_shortfall(container: Container | None) -> str | None:
    """Only a warning: a driver's JVM seldom fills its heap."""
    needed = DAEMONS + 2 * PER_CORE
    if container is None or room_in(container) >= needed:
        return None
    return (
        f"The driver's container leaves {max(0, room_in(container)) // MIB} MiB beside the JVM, and may be killed: "
        f"Ray needs {needed // MIB} MiB there. Set {container['setting']} to at least {(needed + JVM_NATIVE) // MIB}m."
    )


def budget(plan: Plan, seat: Seat, host: Host) -> Budget:
    container, on_driver = plan["container"], seat["on_driver"]
    of_executor = 1 if on_driver else seat["cores"] / seat["executor_cores"]
    of_host = 0.5 if on_driver else seat["cores"] / max(host.cpus, seat["executor_cores"])
    fixed = DAEMONS + PER_CORE * seat["cores"]
    if plan["memory"] and not on_driver:
        total, remedy = plan["memory"], "raise ray_node_memory"
    elif container:
        total, remedy = int(room_in(container) * of_executor), f"raise {container['setting']}"
        needed = fixed + max(2 * MIN_STORE, 2 * (plan["object_store"] or 0))
        if total < needed and not on_driver:
            overhead = math.ceil((needed / of_executor + JVM_NATIVE - container["extra"]) / (128 * MIB)) * 128
            raise StartupError(
                f"its container leaves {max(0, total) // MIB} MiB beside the JVM, and Ray with its object store needs "
                f"{needed // MIB} MiB. Set {container['setting']} to at least {overhead}m, plus what your tasks use. "
                "An explicit ray_node_memory overrides this check."
            )
    elif host.cgroup_limit:
        share = host.cgroup_limit // seat.get("neighbours", 1)
        total = int(min(host.available, share - plan["heap"] - JVM_NATIVE) * of_executor)
        total, remedy = total // (2 if on_driver else 1), "raise the container's memory limit"
    else:
        total, remedy = int(host.available * of_host), "use larger hosts"
    total = max(total, 2 * MIN_STORE)
    in_container = bool(container) or bool(plan["memory"])
    # YARN counts the store's pages once for the raylet and again for each worker that reads them.
    part = 1 / (2 + max(1, seat["cores"])) if container and container["counts_rss"] else 0.3
    usable = total - fixed if in_container else total
    shm_share = host.shm_free * 0.9 * (of_executor if container and not container["counts_rss"] else of_host)
    store = max(MIN_STORE, int(min(usable * min(part, 0.3), shm_share, MAX_DEFAULT_STORE)))
    asked = plan["object_store"]
    allowance = total if in_container or host.cgroup_limit else host.total
    if asked and on_driver:
        store = asked if asked <= min(host.shm_free, allowance) else store
    elif asked:
        if asked > host.shm_free and "plasma-directory" not in plan["extra_params"]:
            raise StartupError(
                f"object_store_memory is {asked // MIB} MiB, but /dev/shm has {host.shm_free // MIB} MiB free. "
                "Lower object_store_memory, or enlarge /dev/shm."
            )
        if asked > allowance:
            raise StartupError(
                f"object_store_memory is {asked // MIB} MiB, but the node may use {allowance // MIB} MiB in all. "
                f"Lower object_store_memory, or {remedy}."
            )
        store = asked
    return Budget(max(total, store), store, max(MIN_STORE, total - store))

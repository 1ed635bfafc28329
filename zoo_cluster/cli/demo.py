"""`zoo-cluster demo` starts a cluster, works on every node, stops it, and checks that nothing is left."""

import math
import sys
import time
from argparse import Namespace

from ..context import RayContext
from ..driver.leak_check import LeakCheck
from ..driver.spark.conf import is_local_master
from ..wire.errors import ClusterError
from .launching import settings_in, spark

NUMBERS_PER_NODE = 5_000_000
DEFAULT_MASTER = "local[2]"
DEFAULT_NODES = 2
_SETTINGS_THAT_COUNT_NODES = {"num_ray_nodes", "ray_node_cpu_cores", "config"}


def count_primes(low: int, high: int) -> int:
    """Counts the primes in [low, high), with a segmented sieve."""
    is_prime = bytearray([1]) * (high - low)
    for factor in range(2, math.isqrt(high) + 1):
        first_multiple = low + (-low) % factor
        start = max(factor * factor, first_multiple) - low
        multiples = range(start, len(is_prime), factor)
        is_prime[start::factor] = bytes(len(multiples))
    zero_and_one = range(low, min(2, high))
    return is_prime.count(1) - len(zero_and_one)


def demo(options: Namespace) -> None:
    settings = settings_in(options)
    print("Starting Spark ...", flush=True)
    with spark(options, "zoo-cluster demo", DEFAULT_MASTER) as sc:
        if sc.master == DEFAULT_MASTER and _SETTINGS_THAT_COUNT_NODES.isdisjoint(settings):
            settings["num_ray_nodes"] = DEFAULT_NODES
        start_began = time.monotonic()
        with RayContext(sc, **settings) as ctx:
            print(f"Ray is up after {time.monotonic() - start_began:.1f} s.\n", flush=True)
            _count_on_every_node(ctx)
            print(f"\n{ctx.status()}\n")
            leak_check = LeakCheck(ctx.status())
            stop_began = time.monotonic()
        _report_stop(leak_check, time.monotonic() - stop_began, is_local_master(sc.master))


def _count_on_every_node(ctx: RayContext) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the nodes lack this module
    task = ray.remote(count_primes)
    submitted = []
    for member in ctx.status().membership.members:
        low = member.rank * NUMBERS_PER_NODE
        high = low + NUMBERS_PER_NODE
        on_this_node = NodeAffinitySchedulingStrategy(member.node_id, soft=False)
        count_ref = task.options(scheduling_strategy=on_this_node).remote(low, high)
        submitted.append((member, low, high, count_ref))
    for member, low, high, count_ref in submitted:
        print(f"Node {member.rank} on {member.host} counted {ray.get(count_ref):,} primes from {low:,} to {high:,}.")


def _report_stop(leak_check: LeakCheck, stop_s: float, is_local: bool) -> None:
    leaks = leak_check.left()
    if leaks:
        raise ClusterError(f"Stopped in {stop_s:.1f} s, but these are left: {', '.join(leaks)}")
    where = "" if is_local else " on this host, and every executor confirmed its own end"
    print(f"Stopped in {stop_s:.1f} s. Nothing is left of its {leak_check}{where}.")

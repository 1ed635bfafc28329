"""`zoo-cluster demo`."""

import time
from argparse import Namespace

from ..adapters.spark_app import is_local_master
from ..context import RayContext
from ..driver.footprint import Footprint
from ..model.errors import ClusterError
from .launching import settings_in, spark

SPAN = 5_000_000


def count_primes(low: int, high: int) -> int:
    """A segmented sieve over [low, high)."""
    sieve = bytearray([1]) * (high - low)
    for factor in range(2, int(high**0.5) + 1):
        first = max(factor * factor, -(-low // factor) * factor) - low
        sieve[first::factor] = bytes(len(range(first, len(sieve), factor)))
    return sieve.count(1) - len(range(low, min(2, high)))


def demo(options: Namespace) -> None:
    settings = settings_in(options)
    print("Starting Spark ...", flush=True)
    with spark(options, "zoo-cluster demo", "local[2]") as context:
        if context.master == "local[2]" and not settings.keys() & {"num_ray_nodes", "ray_node_cpu_cores", "config"}:
            settings["num_ray_nodes"] = 2
        begun = time.monotonic()
        with RayContext(context, **settings) as ctx:
            print(f"Ray is up after {time.monotonic() - begun:.1f} s.\n", flush=True)
            _work(ctx)
            print(f"\n{ctx.status()}\n")
            footprint, begun = Footprint(ctx.status()), time.monotonic()
        took = time.monotonic() - begun
        if left := footprint.left():
            raise ClusterError(f"Stopped in {took:.1f} s, but these are left: {', '.join(left)}")
        where = "" if is_local_master(context.master) else " on this host, and every executor confirmed its own end"
        print(f"Stopped in {took:.1f} s. Nothing is left of its {footprint}{where}.")


def _work(ctx: RayContext) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task, members = ray.remote(count_primes), ctx.status().membership.members
    places = [NodeAffinitySchedulingStrategy(member.node_id, soft=False) for member in members]
    spans = [(member.rank * SPAN, (member.rank + 1) * SPAN) for member in members]
    counts = ray.get([task.options(scheduling_strategy=p).remote(*span) for p, span in zip(places, spans, strict=True)])
    for member, (low, high), count in zip(members, spans, counts, strict=True):
        print(f"Node {member.rank} on {member.host} counted {count:,} primes from {low:,} to {high:,}.")

"""Actors: a pool, a queue, a named async actor, a restart, a placement group and a pool of processes."""

import asyncio
import os

import ray
from ray.util import ActorPool
from ray.util.multiprocessing import Pool
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.queue import Queue
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

ray.init(namespace="shop", runtime_env={"env_vars": {"CURRENCY": "EUR"}})


@ray.remote(max_restarts=1)
class Till:
    def price(self, cents):
        return f"{cents / 100:.2f} {os.environ['CURRENCY']}"

    def crash(self):
        os._exit(1)


@ray.remote
class Ledger:
    def __init__(self):
        self.entries = []
        self.is_closed = asyncio.Event()

    async def add(self, cents):
        self.entries.append(cents)

    async def close(self):
        self.is_closed.set()

    async def total(self):
        await self.is_closed.wait()
        return sum(self.entries)


@ray.remote
def book(orders):
    ledger = ray.get_actor("ledger")
    while (cents := orders.get()) is not None:
        ray.get(ledger.add.remote(cents))


tills = [Till.remote() for _ in range(2)]
prices = list(ActorPool(tills).map(lambda till, cents: till.price.remote(cents), [5, 150, 999]))
assert prices == ["0.05 EUR", "1.50 EUR", "9.99 EUR"]
ray.wait([tills[0].crash.remote()])
assert ray.get(tills[0].price.options(max_task_retries=-1).remote(1)) == "0.01 EUR"

ledger = Ledger.options(name="ledger", lifetime="detached").remote()
assert ray.get(ray.get_actor("ledger", namespace="shop").add.remote(0)) is None
total = ledger.total.remote()
orders = Queue(maxsize=4)
bookers = [book.remote(orders) for _ in range(2)]
for order in [*range(20), None, None]:
    orders.put(order)
ray.get(bookers)
ledger.close.remote()

group = placement_group([{"CPU": 1}, {"CPU": 1}], strategy="PACK")
ray.get(group.ready(), timeout=60)
placed = [
    Till.options(num_cpus=1, scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
    for bundle in range(2)
]
assert ray.get([till.price.remote(100) for till in placed]) == ["1.00 EUR"] * 2
remove_placement_group(group)

with Pool(2) as pool:
    assert pool.map(abs, range(-3, 1)) == [3, 2, 1, 0]
print("RESULT", ray.get(total))

import random
from dataclasses import replace

import pytest

from zoo_cluster.node.block_store import Store, next_copy

DRIVER = Store("driver", "driver-host", None, address="driver:1")


def random_stores(rng):
    stores = []
    for number in range(rng.randint(1, 6)):
        host = f"host{rng.randrange(3)}"
        stores.append(Store(f"node{number}", host, f"{host}-{rng.randrange(2)}", address=f"{host}:{number}"))
    return stores


def protected(holders, stores, turn):
    holders = list(holders)
    while target := next_copy(holders, [*stores, DRIVER], turn):
        holders.append(target)
    return holders


@pytest.mark.parametrize("seed", range(100))
def test_two_copies_outlive_any_one_host_executor_or_node_that_has_a_peer(seed):
    rng = random.Random(seed)
    stores = random_stores(rng)
    holders = protected([rng.choice(stores)], stores, seed)
    assert len(holders) == min(2, len(stores))
    for unit in ("host", "executor", "node_id"):
        if len({getattr(store, unit) for store in stores}) > 1:
            assert len({getattr(store, unit) for store in holders}) == 2


def test_the_driver_gets_a_copy_only_when_no_other_node_can():
    leaving = Store("a", "host1", "1", address="host1:1", is_leaving=True)
    other = Store("b", "host2", "2", address="host2:1")
    assert protected([leaving], [leaving, other], 0) == [leaving, other]
    assert protected([leaving], [leaving, replace(other, address=None)], 0) == [leaving, DRIVER]
    assert protected([DRIVER], [other], 0) == [DRIVER, other]


def test_copies_rotate_among_equal_stores():
    stores = [Store(f"node{number}", f"host{number}", str(number), address="somewhere:1") for number in range(4)]
    assert {next_copy(stores[:1], stores, turn) for turn in range(3)} == set(stores[1:])

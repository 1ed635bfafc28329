"""The parts of map_batches that need no cluster: formats, batching, leases and scaling."""

import random
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from zoo_cluster import ConfigError
from zoo_cluster.data.streaming.actor import BatchFunction
from zoo_cluster.data.streaming.pools import LEASES_PER_ACTOR, ActorState, ClusterView, Lease, Pool, Scaler
from zoo_cluster.data.streaming.service import PoolSpec, build_pool_spec, check_batch_size
from zoo_cluster.data.streaming.task import rebatch
from zoo_cluster.wire.messages.streaming import ActorAddress, JoinPool
from zoo_cluster.wire.states import NodeState
from zoo_cluster.wire.views import NodeView

IDS = pa.table({"id": [1, 2]})


def apply(fn, table=IDS, schema=None, batch_format="numpy"):
    return BatchFunction(fn, (), {}, (), {}, batch_format, schema or table.schema)(table)


@pytest.mark.parametrize("batch_format", ["numpy", "pandas"])
def test_large_longs_beside_nulls_survive_a_filter(batch_format):
    table = pa.table({"id": [2**62 + 1, None, 3]})
    kept = apply(lambda batch: {"id": batch["id"][:2]}, table, batch_format=batch_format)
    assert kept["id"].to_pylist() == [2**62 + 1, None]


def test_an_untouched_column_keeps_nulls_and_a_change_in_place_counts():
    def change(batch):
        batch["id"] *= 2
        batch["text"][0] = "new"
        batch["nest"][0]["a"] = 7
        return batch

    table = pa.table({"id": [1, 2], "text": ["a", None], "nest": [{"a": 1}, None], "ratio": [None, 0.5]})
    assert apply(change, table).to_pydict() == {
        "id": [2, 4],
        "text": ["new", None],
        "nest": [{"a": 7}, None],
        "ratio": [None, 0.5],
    }


@pytest.mark.parametrize(
    "column",
    [
        np.arange(12, dtype=np.float32).reshape(2, 3, 2),
        np.arange(12, dtype=np.float32).reshape(2, 3, 2).transpose(0, 2, 1),
        np.zeros((2, 0, 2), np.float32),
        [np.ones((1, 2), np.float32), np.ones((2, 3), np.float32)],
        pd.Series([np.ones((1, 2), np.float32), np.ones((2, 3), np.float32)]),
    ],
)
def test_tensors_become_nested_arrays(column):
    schema = pa.schema({"tensor": pa.list_(pa.list_(pa.float32()))})
    result = apply(lambda batch: {"tensor": column}, schema=schema)
    assert result["tensor"].to_pylist() == [row.tolist() for row in column]


def refill(batch):
    reused = np.zeros(1, np.int64)
    for number in batch["id"]:
        reused[0] = number
        yield {"id": reused}


async def awaited(batch):
    return batch


async def awaited_parts(batch):
    for part in refill(batch):
        yield part


@pytest.mark.parametrize("fn", [refill, awaited, awaited_parts])
def test_generators_and_coroutines_give_every_row(fn):
    assert apply(fn) == IDS


@pytest.mark.parametrize("result", [{}, {"id": []}, iter([]), pd.DataFrame()])
def test_a_batch_may_give_no_row(result):
    assert apply(lambda batch: result) == IDS.schema.empty_table()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "not NoneType"),
        ({"other": [1]}, r"columns \['other'\], but schema has \['id'\]"),
        ({"id": [1.5]}, "Column 'id'"),
        ({"id": [2**70]}, "Column 'id'"),
        ({"id": 1}, "Column 'id'.*not int"),
        ({"id": "12"}, "Column 'id'.*not str"),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), "a column twice"),
    ],
)
def test_a_result_that_does_not_fit_the_schema_is_explained(result, message):
    with pytest.raises(ConfigError, match=message):
        apply(lambda batch: result)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        ("text", {}, "function or a class"),
        (object, {}, "needs a method __call__"),
        (len, {"fn_constructor_args": [1]}, "need fn to be a class"),
        (len, {"vectors": "dense"}, "vector_to_array"),
        (len, {"concurrency": 0}, "concurrency"),
        (len, {"concurrency": (3, 2)}, "concurrency"),
        (len, {"batch_format": "torch"}, "batch_format"),
        (len, {"num_gpu": 1}, "no keyword 'num_gpu'"),
        (len, {"num_cpus": -1}, "num_cpus"),
        (len, {"fn_args": [threading.Lock()]}, "cannot be sent to Ray"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(fn, options, message):
    with pytest.raises(ConfigError, match=message):
        build_pool_spec(fn, IDS.schema, **options)


@pytest.mark.parametrize("batch_size", [0, 1.5, "auto", True])
def test_a_bad_batch_size_is_refused(batch_size):
    with pytest.raises(ConfigError, match="batch_size"):
        check_batch_size(batch_size)


def test_only_equal_calls_have_one_fingerprint():
    calls = [{}, {}, {"fn_args": [1]}, {"concurrency": 2}, {"num_gpus": 1}, {"batch_format": "pandas"}]
    first, second, *others = (build_pool_spec(len, IDS.schema, **options).fingerprint for options in calls)
    assert first == second
    assert len({first, *others}) == 5


@pytest.mark.parametrize("seed", range(20))
def test_rebatching_keeps_the_rows_and_their_order(seed):
    chance = random.Random(seed)
    rows = pa.table({"id": range(200)})
    cuts = sorted(chance.choices(range(200), k=chance.randint(0, 30)))
    parts = [rows[begin:end] for begin, end in zip([0, *cuts], [*cuts, 200], strict=True)]
    size = chance.randint(1, 250)
    batches = list(rebatch(parts, size))
    assert pa.concat_tables(batches) == rows
    assert all(len(batch) == size for batch in batches[:-1])
    assert 0 < len(batches[-1]) <= size


class World:
    """Pools on two simulated nodes. Its Ray places an actor at the next step, if the cluster has what it needs."""

    def __init__(self, **totals):
        self.totals = totals
        self.nodes = {
            host: NodeView(host, host, "executor", NodeState.RUNNING, rank=rank, cores=2)
            for rank, host in enumerate("ab")
        }
        self.known_totals = [totals]
        self.pools = []
        self.scaler = Scaler()
        self.now = 0.0

    def add_pool(self, min_actors=1, max_actors=None, fingerprint=None, **resources):
        self.pools.append(
            Pool(PoolSpec(fingerprint or f"call {len(self.pools)}", "fn", min_actors, max_actors, resources))
        )
        return self.pools[-1]

    def ask(self, pool, task_id="task", host="a", stage_id=0):
        lease = Lease(pool.join(JoinPool("id", task_id, stage_id, host)), lambda: None)
        pool.acquire(lease, self.now)
        return lease

    def run(self, seconds):
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            unplaced = sum(len(pool.actors_in(ActorState.PENDING)) for pool in self.pools)
            view = ClusterView(self.nodes, 60, 300, False, self.known_totals, unplaced)
            self.scaler.run_pass(self.pools, view, self.now)
            for pool in self.pools:
                for actor in pool.actors_in(ActorState.PENDING):
                    self._place(pool, actor)

    def _place(self, pool, actor):
        for name, amount in pool.spec.resources.items():
            used = sum(
                other.spec.resources.get(name, 0) * len(other.actors_in(ActorState.READY, ActorState.DRAINING))
                for other in self.pools
            )
            if used + amount > self.totals.get(name, 0) and (name != "CPU" or actor.reserves_cpu):
                return
        host = actor.preferred_node or "a"
        pool.actor_placed(actor, ActorAddress(host, host, actor.id, "ip", 1), self.now)
        pool.actor_loaded(actor, self.now)


def test_an_actor_whose_worker_is_slow_to_start_is_not_taken_to_lack_a_cpu():
    world = World()
    pool = world.add_pool(2, 2, CPU=2)
    world.ask(pool)
    one_of_two_is_unplaced = ClusterView(world.nodes, 60, 300, unplaced_work=1)
    for now in range(20):
        world.scaler.run_pass([pool], one_of_two_is_unplaced, now)
    assert ([actor.reserves_cpu for actor in pool.actors.values()], world.scaler.warnings) == ([True, True], [])
    world.scaler.run_pass([pool], one_of_two_is_unplaced, 60)
    assert [actor.reserves_cpu for actor in pool.actors.values()] == [True, False]


def test_a_batch_leaves_its_host_only_when_the_actors_there_are_full():
    world = World()
    pool = world.add_pool(2, 2)
    leases = [world.ask(pool, host="b")]
    world.run(1)
    pool.release(leases.pop(), world.now)
    leases = [world.ask(pool, host="b") for _ in range(2 * LEASES_PER_ACTOR + 1)]
    assert [lease.actor and lease.actor.host for lease in leases] == ["b", "b", "a", "a", None]


def test_a_task_on_a_host_without_actors_keeps_its_place():
    world = World()
    pool = world.add_pool(1, 1)
    running = [world.ask(pool), world.ask(pool)]
    world.run(1)
    remote = world.ask(pool, "remote", host="c")
    local = world.ask(pool)
    pool.release(running[0], world.now)
    assert remote.actor
    assert not local.actor


def test_actors_follow_the_tasks_up_to_the_cores_and_go_when_idle():
    world = World()
    pool = world.add_pool()
    leases = [world.ask(pool, f"task {number}", host="b") for number in range(2)]
    world.run(1)
    assert [actor.host for actor in pool.actors.values()] == ["b", "b"]
    leases += [world.ask(pool, f"task {number}") for number in range(2, 8)]
    world.run(100)
    assert len(pool.actors) == 4
    for lease in leases:
        pool.release(lease, world.now)
    world.run(59)
    assert len(pool.actors) == 4
    world.run(2)
    assert not pool.actors


def test_a_repeated_call_ends_the_unused_actors_of_the_earlier_one():
    world = World()
    pools = [world.add_pool(fingerprint=name) for name in ("repeated", "other", "repeated")]
    for pool in pools:
        lease = world.ask(pool)
        world.run(1)
        pool.release(lease, world.now)
        pool.leave("task")
    assert [len(pool.actors) for pool in pools] == [0, 1, 1]


def test_an_actor_on_a_draining_node_finishes_its_batch_and_one_on_a_lost_node_does_not():
    world = World()
    pool = world.add_pool(1, 1)
    lease = world.ask(pool)
    world.run(1)
    world.nodes["a"] = NodeView("a", "a", "executor", NodeState.DRAINING, rank=0, cores=2)
    world.run(10)
    assert lease.actor.state is ActorState.DRAINING
    later = world.ask(pool)
    assert later.actor.host == "b"
    pool.release(lease, world.now)
    del world.nodes["b"]
    world.run(4)
    assert lease.actor.state is later.actor.state is ActorState.GONE


@pytest.mark.parametrize("seed", range(30))
def test_chained_steps_finish_however_they_compete(seed):
    """A batch passes through every pool in turn, and the next one begins only then."""
    chance = random.Random(seed)
    world = World(CPU=chance.randint(1, 4), GPU=chance.randint(1, 2))
    needs = [{}, {"CPU": 1}, {"GPU": 1}, {"GPU": 0.5}, {"CPU": 1, "GPU": 1}]
    pools = [world.add_pool(size, size, **chance.choice(needs)) for size in chance.choices(range(1, 5), k=3)]
    for pool in pools * 3:
        lease = world.ask(pool)
        deadline = world.now + 30
        while not lease.actor and world.now < deadline:
            world.run(0.25)
        assert lease.actor, pool.spec
        pool.release(lease, world.now)


def test_waiting_for_resources_ends_in_an_error_that_the_retries_get_at_once():
    world = World(GPU=0)
    world.known_totals = [{"GPU": 1}]  # other work holds it
    pool = world.add_pool(GPU=1)
    lease = world.ask(pool)
    world.run(299)
    assert lease.task.error is None
    world.run(10)
    assert "start_timeout (300 s)" in lease.task.error
    assert world.ask(pool, "retry").task.error == lease.task.error
    assert world.ask(pool, "another query", stage_id=1).task.error is None


def test_actors_that_keep_dying_as_they_start_fail_the_tasks():
    world = World()
    pool = world.add_pool()
    lease = world.ask(pool)
    for _ in range(3):
        assert lease.task.error is None
        world.scaler.run_pass([pool], ClusterView(world.nodes, 60, 300), 0)
        pool.actor_died(*pool.actors.values(), "no such package")
    assert "no such package" in lease.task.error

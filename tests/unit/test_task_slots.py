"""How Spark counts the tasks that hold nodes: their share of a core, and executorAllocationRatio."""

import math
from types import SimpleNamespace

import pytest

from zoo_cluster.controller.core import capacity
from zoo_cluster.driver.launchers.padding import RELEASE_S, SETTLE_S, Padding, empty_tasks
from zoo_cluster.wire.allocation import Allocation, ExecutorProfile, Shape


@pytest.mark.parametrize(
    ("task_cpus", "executor_cores", "node_cores", "slots"),
    [(0.5, 2, 2, 4), (0.5, 2, 1, 2), (1.5, 3, 3, 2), (1.5, 2, 2, 1), (0.1, 3, 3, 30), (0.333333334, 1, 1, 2)],
)
def test_a_node_holds_the_slots_of_its_cores(task_cpus, executor_cores, node_cores, slots):
    allocation = Allocation(executor_cores=executor_cores, task_cpus=task_cpus)
    assert capacity.usual_node(Shape(node_cores, reserves_slots=True), allocation).slots == slots


@pytest.mark.parametrize("ratio", [0.1, 0.3, 0.5, 0.7, 0.99])
@pytest.mark.parametrize("slots", [1, 3, 4])
def test_empty_tasks_bring_the_nodes_executors_and_one_more_only_for_a_further_task(ratio, slots):
    def executors(tasks):
        return math.ceil(tasks * ratio / slots)  # as in Spark's ExecutorAllocationManager

    for nodes in range(200):
        tasks = nodes * slots + empty_tasks(nodes * slots, ratio)
        assert (executors(tasks), executors(tasks + 1)) == (nodes, nodes + 1)


class Spark:
    """Has the jobs of a Padding, and its clock."""

    def __init__(self, ratio):
        self.now = 0
        self.jobs = []
        conf = {"executorAllocationRatio": ratio, "executorIdleTimeout": "2min"}
        app = SimpleNamespace(dynamic=True, conf={f"spark.dynamicAllocation.{name}": conf[name] for name in conf})
        self.padding = Padding(app, self._start, lambda: self.now)

    def _start(self, count, shape):
        job = SimpleNamespace(count=count)
        job.is_done = lambda: job not in self.jobs
        job.cancel = lambda: self.jobs.remove(job)
        self.jobs.append(job)
        return job

    def waiting_after(self, seconds):
        self.padding.poll()
        self.now += seconds
        self.padding.poll()
        return [job.count for job in self.jobs]


def test_empty_tasks_follow_the_nodes_tasks_of_each_profile():
    spark = Spark("0.25")
    spark.padding.add(["a", "b"], Shape())
    spark.padding.add(["c"], Shape(executor=ExecutorProfile(4)))
    assert spark.waiting_after(SETTLE_S) == [6, 3]
    spark.padding.remove(["a"])
    assert spark.waiting_after(SETTLE_S) == [3, 3]
    spark.padding.remove(["b", "c"])
    assert spark.waiting_after(1000) == []


def test_empty_tasks_that_have_run_come_back_when_their_executor_may_be_gone():
    spark = Spark("0.5")
    spark.padding.add(["a"], Shape())
    assert spark.waiting_after(SETTLE_S) == [1]
    spark.jobs.clear()
    assert spark.waiting_after(120) == []
    assert spark.waiting_after(RELEASE_S) == [1]
    spark.jobs.clear()
    assert spark.waiting_after(1) == []
    spark.padding.note_lost_executor()
    assert spark.waiting_after(0) == [1]


def test_sparks_default_ratio_needs_no_empty_tasks():
    spark = Spark("1.0")
    spark.padding.add(["a"], Shape())
    assert spark.waiting_after(1000) == []

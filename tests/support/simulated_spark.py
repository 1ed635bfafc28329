"""Spark for the simulation: its executors, and the tasks that offer them."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

from zoo_cluster.wire.allocation import Allocation, Executor
from zoo_cluster.wire.messages.task import TaskOffer

RETRIED_TASK_CHANCE = 0.05


class Spark:
    """Executors, and the tasks that the core asks for."""

    def __init__(self, world, size, cores, gpus=0):
        self._world = world
        self._size = size
        self._gpus = gpus
        self._cores = cores
        self._ids = itertools.count()
        self._has_news = False
        self.executors = {}
        self.tasks = {}  # those with an open link: request id to executor
        self.launches = []  # the time and the size of each
        self.delays_s = {}  # by executor: how long its tasks wait for a slot
        self.replaces_executors = True
        self.knows_only_addresses = False
        for _ in range(size):
            self.add_executor()

    def add_executor(self, profile=None):
        executor_id = str(next(self._ids))
        cores, gpus = (profile.cores, profile.gpus) if profile else (self._cores, self._gpus)
        addresses = tuple(map(str, range(gpus)))
        self.executors[executor_id] = Executor(executor_id, f"host{executor_id}", cores, addresses, profile=profile)
        self._has_news = True
        return self.executors[executor_id]

    def decommission(self, executor_id, grace_s=20):
        if executor_id in self.executors:
            self.executors[executor_id] = replace(self.executors[executor_id], decommissioning=True)
            self._has_news = True
            self._world.later(grace_s, partial(self.lose_executor, executor_id))

    def lose_executor(self, executor_id):
        world = self._world
        if self.executors.pop(executor_id, None) is None:
            return
        self._has_news = True
        for agent in [agent for agent in world.agents.values() if agent.executor == executor_id]:
            world.observe.agent_leaving(agent.node_id, "its executor ended")
            world.end_agent(agent.node_id)
        if self.replaces_executors:
            world.later(3, self.add_executor)

    def report_allocation(self):
        if not self._has_news:
            return
        self._has_news = False
        executors = dict(self.executors)
        if self.knows_only_addresses:
            executors = {name: replace(each, host=f"address{name}") for name, each in executors.items()}
        self._world.observe.allocation_changed(self._allocation(executors))

    def _allocation(self, executors):
        sizes = {"executor_cores": self._cores, "executor_gpus": self._gpus}
        return Allocation(executors, expected_executors=self._size, max_executors=self._size, **sizes)

    def cancel_waiting_tasks(self, but):
        """A cancelled task may start all the same."""

    def run_tasks(self, tasks, group, shape):
        world = self._world
        self.launches.append((world.now, len(tasks)))
        for request_id, executor_id in tasks.items():
            attempts = 2 if world.chance.random() < RETRIED_TASK_CHANCE else 1
            for _ in range(attempts):
                world.later(self.delays_s.get(executor_id, 0.3), partial(self._offer, request_id, executor_id, group))

    def _offer(self, request_id, executor_id, group):
        if request_id in self.tasks:  # the service turns away a second copy
            return
        if not self.executors:
            self._world.observe.tasks_ended((request_id,), None)
            return
        executor = self.executors.get(executor_id)
        if executor is None:
            executor = self._world.chance.choice(list(self.executors.values()))
        if executor.host in self._world.hosts_without_python:
            self._world.observe.tasks_ended((request_id,), f"a Spark task failed on {executor.host}", executor.id)
            return
        self.tasks[request_id] = executor
        self._world.observe.task_offered(
            TaskOffer(request_id, executor.id, executor.host, executor.cores, self._gpus_for(executor), group)
        )

    def _gpus_for(self, executor):
        """Returns those that no node has, which include what Spark would assign."""
        taken = {gpu for node in self._world.fleet.nodes.values() if node.executor == executor.id for gpu in node.gpus}
        return [gpu for gpu in executor.gpus if gpu not in taken]

    def cancel_task(self, request_id):
        del self.tasks[request_id]
        self._world.observe.task_left(request_id)


class DynamicSpark(Spark):
    """Dynamic allocation: a task waits for a slot, a waiting task brings an executor, and an idle executor goes."""

    EXECUTOR_START_S = 4
    IDLE_TIMEOUT_S = 10

    def __init__(self, world, max_executors, cores, gpus=0):
        super().__init__(world, 0, cores, gpus)
        self.replaces_executors = False
        self._max_executors = max_executors
        self._waiting = {}  # by request id: the group and the profile
        self._coming = Counter()  # by profile
        self._used_at = {}
        self._has_news = True

    def _allocation(self, executors):
        return replace(super()._allocation(executors), dynamic=True, max_executors=self._max_executors)

    def run_tasks(self, tasks, group, shape):
        self.launches.append((self._world.now, len(tasks)))
        self._waiting |= dict.fromkeys(tasks, (group, shape.executor))

    def cancel_waiting_tasks(self, but):
        self._waiting = {request_id: task for request_id, task in self._waiting.items() if request_id in but}

    def lose_executor(self, executor_id):
        for request_id in [request_id for request_id, executor in self.tasks.items() if executor.id == executor_id]:
            self.cancel_task(request_id)
        super().lose_executor(executor_id)

    def report_allocation(self):
        self._schedule()
        self._add_executors()
        self._remove_idle_executors()
        super().report_allocation()

    def _slots(self, profile):
        return 1 if profile else self._cores

    def _schedule(self):
        running = Counter(executor.id for executor in self.tasks.values())
        for request_id, (group, profile) in list(self._waiting.items()):
            for executor in self.executors.values():
                if executor.profile == profile and running[executor.id] < self._slots(profile):
                    running[executor.id] += 1
                    del self._waiting[request_id]
                    self._offer(request_id, executor.id, group)
                    break
        self._used_at |= dict.fromkeys(running, self._world.now)

    def _add_executors(self):
        present = Counter(executor.profile for executor in self.executors.values())
        for profile, tasks in Counter(profile for _, profile in self._waiting.values()).items():
            is_short = self._coming[profile] * self._slots(profile) < tasks
            if is_short and present[profile] + self._coming[profile] < self._max_executors:
                self._coming[profile] += 1
                self._world.later(self.EXECUTOR_START_S, partial(self._register, profile))

    def _register(self, profile):
        self._coming[profile] -= 1
        self._used_at[self.add_executor(profile).id] = self._world.now

    def _remove_idle_executors(self):
        for executor_id in list(self.executors):
            if self._world.now - self._used_at[executor_id] > self.IDLE_TIMEOUT_S:
                self.lose_executor(executor_id)

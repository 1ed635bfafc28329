"""The real reconciler in a made-up world: Spark, agents and Ray are a queue of timed, seeded happenings."""

import heapq
import itertools
import random
from collections import Counter
from functools import partial

from zoo_cluster.driver.commands import Commands
from zoo_cluster.driver.intake import Intake
from zoo_cluster.driver.ledger import Ledger
from zoo_cluster.driver.reconciler import Reconciler
from zoo_cluster.model import settings as model
from zoo_cluster.model.errors import ClusterError
from zoo_cluster.model.fleet import Allocation, Executor

FAULTS = {
    "raylet": 40,
    "agent": 20,
    "executor": 10,
    "brief cut": 15,
    "cut": 5,
    "evacuate": 2,
    "cancel": 5,
    "replace": 2,
    "decommission": 1,
}


class Agent:
    def __init__(self, node):
        self.node, self.report, self.cut = node, {"epoch": 0}, False


class World:
    def __init__(self, executors=3, cores=1, seed=0, **settings):
        self.chance, self._numbers, self._queue = random.Random(seed), itertools.count(), []
        self.ledger = Ledger(model.merge(model.from_arguments(settings)), self, "driver")
        self.fleet, self.intake = self.ledger.fleet, Intake(self.ledger)
        self.commands, self._reconciler = Commands(self.ledger, self.intake), Reconciler(self.ledger, self.intake)
        self.cores, self.size, self.executors, self.agents = cores, executors, {}, {}
        self.events, self.changes, self.saves, self.starts = [], [], 0, Counter()
        self.delays, self.hanging_hosts, self.launches = {}, set(), []
        self.broken_hosts, self.replaces_executors, self.keeps_events = set(), True, True
        for _ in range(executors):
            self.add_executor()

    def later(self, delay, work):
        heapq.heappush(
            self._queue, (self.ledger.now + delay * self.chance.uniform(0.5, 1.5), next(self._numbers), work)
        )

    def step(self, seconds=0.25):
        now = self.ledger.now = self.ledger.now + seconds
        while self._queue and self._queue[0][0] <= now:
            heapq.heappop(self._queue)[2]()
        if self._allocation_changed:
            self._allocation_changed = False
            self.intake.allocated(Allocation(dict(self.executors), False, False, self.size, self.size, self.cores))
        for agent in self.agents.values():
            if not agent.cut:
                agent.node.heard = now
        self._reconciler.run_pass()
        self.check()

    def run(self, seconds, step=0.25):
        for _ in range(int(seconds / step)):
            self.step(step)
        return self

    def check(self):
        nodes = list(self.fleet.nodes.values())
        ranks = [node.rank for node in nodes if node.rank is not None]
        assert len(ranks) == len(set(ranks)), "ranks are unique"
        assert [node for node in nodes if node.is_head] == [self.fleet.head] * bool(self.fleet.head), "one head"
        assert not self.fleet.head or self.fleet.head.rank == (0 if self.fleet.head.executor else None)
        self.most_nodes = max(self.most_nodes, sum(bool(node.executor) for node in nodes))
        self.most_ranks = max(self.most_ranks, len(ranks))

    most_nodes = most_ranks = 0
    drain_time = 1

    def node(self, rank):
        return self.commands.node(rank)

    def ranks(self):
        return sorted(node.rank for node in self.fleet.members() if node.state == "RUNNING")

    # What Spark does.

    def add_executor(self):
        name = str(next(self._numbers))
        self.executors[name], self._allocation_changed = Executor(name, f"host{name}", self.cores), True

    def lose_executor(self, name):
        if self.executors.pop(name, None):
            self._allocation_changed = True
            for agent in [agent for agent in self.agents.values() if agent.node.executor == name]:
                self.intake.leaving(agent.node, "its executor ended")
                self.end_agent(agent.node)
            if self.replaces_executors:
                self.later(3, self.add_executor)

    def launch(self, requests):
        def offer(ticket, name):
            if self.executors and ticket not in self.intake.tenancies:
                executor = self.executors.get(name) or self.chance.choice(list(self.executors.values()))
                self.intake.offered(ticket, executor.id, executor.host, executor.cores, [])

        self.launches.append((self.ledger.now, len(requests)))
        for ticket, name in requests.items():
            for _ in range(2 if self.chance.random() < 0.05 else 1):  # a retried task
                self.later(self.delays.get(name, 0.3), partial(offer, ticket, name))

    def withdraw(self):
        pass

    def release(self, ticket):
        self.intake.task_left(ticket)

    # What agents do.

    def seat(self, ticket, node):
        self.later(0.1, lambda: self.intake.spawned(ticket, None))
        self.launch_driver_node(node)

    def launch_driver_node(self, node):
        def call():
            self.agents[node.id] = agent = Agent(node)
            if node.host in self.broken_hosts:
                agent.report["failure"] = "Ray is not installed"
            self._hello(agent)

        self.later(0.3, call)

    def _hello(self, agent):
        agent.cut = False
        if self.intake.greeted(agent.node.id, {"ip": agent.node.host}, agent.report):
            self.intake.probed(agent.node, None)
        else:
            self.end_agent(agent.node)

    def tell(self, agent, **news):
        agent.report = {**agent.report, **news}
        if not agent.cut and self.agents.get(agent.node.id) is agent:
            self.intake.reported(agent.node, agent.report)

    def order(self, node, order):
        agent, epoch = self.agents.get(node.id), order["epoch"]
        assert epoch or not order["run"], "Ray runs only after an order to start"
        if agent is None or agent.cut:
            return
        if order["run"] and epoch != agent.report["epoch"]:
            agent.report, name = {"epoch": epoch}, f"{node.id}/{epoch}"
            self.starts[node.id] += 1
            up = {"ray_id": name, "head": order["head"] or name, "address": name}
            if node.host not in self.hanging_hosts:
                self.later(0.5, lambda: agent.report == {"epoch": epoch} and self.tell(agent, **up))
        elif order["drain"]:
            self.later(self.drain_time, lambda: self.tell(agent, failure="its raylet exited with status 0"))

    def dismiss(self, node):
        if (agent := self.agents.get(node.id)) and not agent.cut:
            self.later(0.1, lambda: self.end_agent(node))

    def end_agent(self, node):
        if (agent := self.agents.pop(node.id, None)) and not agent.cut:
            self.intake.link_closed(node)

    # What the driver's process does.

    def connect(self, node):
        self.later(0.1, self.intake.session_opened)

    def disconnect(self, reason):
        self.later(self.chance.choice([0.1, 5]), self.intake.session_closed)  # ray.shutdown() waits for a dead head

    def save(self, done):
        self.saves += 1
        self.later(0.5, done)

    def move_data(self, node, done):
        return False

    def publish(self, membership):
        self.fleet.published = membership.version

    def settled(self):
        self.changes.append(self.fleet.membership)

    def record(self, kind, message, node=None, state=None):
        if self.keeps_events:
            self.events.append((kind, message))

    def said(self, kind):
        return [message for each, message in self.events if each == kind]

    def inflict(self, fault, node):
        """Returns whether the node could have that fault."""
        agent = self.agents.get(node.id)
        if agent is None or agent.cut or (node.executor is None and fault not in ("raylet", "agent")):
            return False
        if fault == "raylet":
            self.tell(agent, failure="its raylet was killed by SIGKILL")
        elif fault == "agent":
            self.end_agent(node)
        elif fault == "executor":
            self.lose_executor(node.executor)
        elif fault in ("cut", "brief cut"):
            agent.cut = True
            self.later(8 if fault == "brief cut" else 80, lambda: node.id in self.agents and self._hello(agent))
        elif fault == "evacuate":
            self.tell(agent, evacuate="a spot instance")
        elif fault == "cancel":
            for ticket in list(node.holders):
                self.intake.task_left(ticket)
        elif fault == "decommission" and (executor := self.executors.get(node.executor)):
            self.executors[executor.id] = Executor(executor.id, executor.host, executor.cores, decommissioning=True)
            self._allocation_changed = True
            self.later(20, lambda: self.lose_executor(executor.id))
        elif fault == "replace":
            try:
                self.commands.replace(node.rank, force=True)
            except ClusterError:
                return False
        return True

    def storm(self, faults, at_a_time, step):
        """Random faults, then time to settle."""
        while faults > 0:
            nodes = list(self.fleet.nodes.values())
            for fault in self.chance.choices(list(FAULTS), FAULTS.values(), k=self.chance.randint(0, 2 * at_a_time)):
                faults -= bool(nodes) and self.inflict(fault, self.chance.choice(nodes))
            self.step(step)
            assert not self.ledger.is_ending, self.fleet.reason
            if self.fleet.state == "PROTECTED":
                self.commands.resume()

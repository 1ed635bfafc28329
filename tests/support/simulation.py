"""The controller's real core in a made-up world: Spark, agents, Ray and a client are a queue of timed, seeded events.

The world drives the core only through its interface and its effects. Tests read `World.fleet`, and never write it.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import replace
from functools import partial

from zoo_cluster.controller.core import effects
from zoo_cluster.controller.core.core import Core
from zoo_cluster.controller.core.node import DEPARTING
from zoo_cluster.wire import settings as model
from zoo_cluster.wire.calls import refuse
from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.messages import client as notices
from zoo_cluster.wire.messages.agent import Heartbeat, SetDesiredState, StopAgent
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import GCS, AgentInfo, Demand, GcsReport, HealthResult, NodeReport, RayInfo, Usage
from zoo_cluster.wire.specs import DrainMode
from zoo_cluster.wire.views import Hold, HoldKind

from .simulated_ray import DRIVER_HOST, Agent, Client, Ray
from .simulated_spark import Spark

# How often a storm picks each.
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
GCS_FAULTS = {"GCS": 8, "frozen GCS": 2, "damaged store": 1}  # these go to the head, whichever node is picked
STEERING = {"scale": 8, "isolate": 4, "pause": 3, "autoscale": 4, "load": 8, "hold": 6}
BAD_HOSTS = {"broken host": 4, "hanging host": 1, "crashing host": 4, "failing tasks": 2}
CRASH_AFTER_S = 20

REPORT_INTERVAL_S = 1


class World:
    """The clock, the agents, and the service's part: it carries out the core's effects."""

    def __init__(self, executors=3, cores=1, seed=0, gpus=0, spark=Spark, **settings):
        self.chance = random.Random(seed)
        self.settings = model.merge(model.from_arguments({"on_save": "true", "gcs_restart": True, **settings}))
        self.core = Core(self.settings, DRIVER_HOST)
        self.observe = self.core.observe
        self.command = self.core.command
        self.query = self.core.query
        self.fleet = self.core._store.fleet
        self._queue = []
        self._numbers = itertools.count()

        self.spark = spark(self, executors, cores, gpus)
        self.ray = Ray(self, cores)
        self.client = Client(self)
        self.agents = {}
        self.broken_hosts = set()  # agents fail their checks there
        self.hanging_hosts = set()  # Ray never comes up there
        self.unreachable_hosts = set()
        self.crashing_hosts = set()  # raylets die there, CRASH_AFTER_S after each start
        self.hosts_without_python = set()  # tasks fail there before they make an offer
        self.crashes = 0
        self.stillborn_agents = 0  # this many of the next agents on executors die before they call
        self.drain_s = 1
        self.gcs_start_s = 0.2

        self.audits_rest = False  # runs the passes that the service would leave out, too
        self.passes = 0
        self.keeps_history = True
        self.events = []
        self.specs = {}
        self.starts = Counter()  # of Ray, by node
        self.most_nodes = 0  # without those that drain for a decommission, which may exceed MAX
        self.most_ranks = 0

    # Time.

    @property
    def now(self):
        return self.core.now

    @property
    def is_quiet(self):
        return not self._queue

    def later(self, delay_s, work):
        due = self.now + delay_s * self.chance.uniform(0.5, 1.5)
        heapq.heappush(self._queue, (due, next(self._numbers), work))

    def step(self, seconds=0.25):
        self.core.advance(seconds)
        self._carry_out_effects()
        while self._queue and self._queue[0][0] <= self.now:
            _, _, work = heapq.heappop(self._queue)
            work()
            self._carry_out_effects()
        self.spark.report_allocation()
        for agent in self.agents.values():
            if self.now - agent.reported_at >= agent.report_interval_s:
                self._send_report(agent)
        self._crash_raylets()
        self._carry_out_effects()
        if self.core.pass_is_due:
            self.passes += 1
            self.core.run_pass()
            self._carry_out_effects()
        elif self.audits_rest:
            self.core.run_pass()
            assert not self.core.take_effects() and not self.core.pass_is_due, "a pass that is not due does nothing"
        self._check_invariants()

    def run(self, seconds, step=0.25):
        for _ in range(int(seconds / step)):
            self.step(step)
        return self

    # What tests look at.

    def _check_invariants(self):
        fleet = self.fleet
        nodes = list(fleet.nodes.values())
        ranks = [node.rank for node in fleet.members()]
        assert len(ranks) == len(set(ranks)), "ranks are unique"
        heads = [node for node in nodes if node.is_head]
        assert heads == ([fleet.head] if fleet.head else []), "there is one head"
        if fleet.head:
            assert fleet.head.rank == (0 if fleet.head.executor else None)
        on_notice = sum(node.departure.is_notice for node in nodes if node.departure and node.state in DEPARTING)
        self.most_nodes = max(self.most_nodes, sum(node.executor is not None for node in nodes) - on_notice)
        self.most_ranks = max(self.most_ranks, len(ranks))

    def node(self, rank):
        (node,) = [node for node in self.fleet.members() if node.rank == rank]
        return node

    def ranks(self):
        return sorted(node.rank for node in self.fleet.members() if node.state == "RUNNING")

    def sizes(self):
        """The running nodes of each group that has any."""
        return dict(Counter(node.group for node in self.fleet.members() if node.state == "RUNNING"))

    def said(self, kind):
        return [event.message for event in self.events if event.kind == kind]

    @property
    def saves(self):
        return len(self.client.heard(notices.SaveRequested))

    @property
    def changes(self):
        """The memberships that on_change would have seen."""
        return [notice.snapshot.membership for notice in self.client.heard(notices.MembershipSettled)]

    # What the service does.

    def _carry_out_effects(self):
        while queued := self.core.take_effects():
            for effect in queued:
                self._carry_out(effect)

    def _carry_out(self, effect):
        match effect:
            case effects.LogEvent():
                if self.keeps_history:
                    self.events.append(effect)
            case effects.SendToAgent(node_id, message):
                self._deliver(node_id, message)
            case effects.CallAgent():
                self.ray.answer(effect)
            case effects.ProbeAgent(node_id, ip):
                error = "the driver cannot reach it" if ip in self.unreachable_hosts else None
                self.observe.probe_ended(node_id, error)
            case effects.RequestTasks(tasks, group, shape):
                self.spark.run_tasks(tasks, group, shape)
            case effects.CancelTasks(but):
                self.spark.cancel_waiting_tasks(but)
            case effects.AssignTask(request_id, spec):
                executor = self.spark.tasks[request_id]
                self.later(0.1, partial(self.observe.agent_spawned, request_id, None))
                self._spawn(spec, executor.host, executor.id)
            case effects.ReleaseTask(request_id):
                self.spark.tasks.pop(request_id, None)
            case effects.StartDriverAgent(spec):
                self.later(0.1, partial(self.observe.driver_agent_spawned, spec.node_id, None))
                self._spawn(spec, DRIVER_HOST, None)
            case effects.NotifyClients(notice):
                self.client.hear(notice)
            case effects.RequestSave(save_id):
                self.client.hear(notices.SaveRequested(save_id, self.query.snapshot(str)))
            case effects.AnnounceMembership():
                self.client.hear(notices.MembershipSettled(self.query.snapshot(str)))
            case effects.KeepFailureLogs() | effects.ForgetNode():
                pass  # there are no logs
            case _:
                refuse(effect)

    # What agents do.

    def _spawn(self, spec, host, executor_id):
        if self.keeps_history:
            self.specs[spec.node_id] = spec
        if executor_id is not None and self.stillborn_agents:
            self.stillborn_agents -= 1
            return
        self.later(0.3, partial(self._boot, Agent(spec.node_id, host, executor_id, spec)))

    def _boot(self, agent):
        if agent.executor is not None and agent.executor not in self.spark.executors:
            return
        self.agents[agent.node_id] = agent
        if agent.host in self.broken_hosts:
            agent.report = NodeReport(failure="Ray is not installed")
        self._say_hello(agent)

    def _say_hello(self, agent):
        if agent.node_id not in self.agents:
            return
        agent.is_cut_off = False
        info = AgentInfo(agent.host, node_dir=f"/tmp/{agent.node_id}", probe_port=1)
        if not self.observe.agent_greeted(agent.reporter.hello(agent.node_id, info, agent.report)):
            self.end_agent(agent.node_id)

    def tell(self, agent, **news):
        """Changes an agent's report, and sends it."""
        agent.report = replace(agent.report, **news)
        if agent.report.failure:
            agent.kill_ray()
        self._send_report(agent)

    def _send_report(self, agent):
        if not agent.is_cut_off and agent.node_id in self.agents:
            agent.reported_at = self.now
            message = agent.reporter.update(agent.report, [])
            if isinstance(message, Heartbeat):
                self.observe.agent_beat(agent.node_id, message, self.now)
            else:
                self.observe.agent_reported(agent.node_id, message.report, self.now)

    def _deliver(self, node_id, message):
        agent = self.agents.get(node_id)
        if agent is None or agent.is_cut_off:
            return
        match message:
            case SetDesiredState(desired):
                self._obey(agent, desired)
            case StopAgent():
                self.later(0.1, partial(self.end_agent, node_id))
            case _:
                refuse(message)

    def _obey(self, agent, desired):
        assert desired.epoch or not desired.run_ray, "Ray runs only after an order to start"
        agent.lost_hosts = tuple(desired.lost_hosts)
        agent.report_interval_s = desired.report_interval_s
        is_new_epoch = desired.epoch != agent.report.epoch
        if agent.raylet_lives and (is_new_epoch or not desired.run_ray):
            if self.client.leaves_lost_raylets:
                assert not self.client.uses(agent), "a raylet outlives its clients"
            agent.kill_ray()
        if not desired.run_ray:
            return
        if is_new_epoch:
            agent.report = NodeReport(desired.epoch)
            agent.gcs_attempt = 0
            self.starts[agent.node_id] += 1
            if agent.host not in self.hanging_hosts:
                self.later(0.5, partial(self._ray_comes_up, agent, desired))
        elif agent.raylet_lives and desired.gcs_attempt != agent.gcs_attempt:
            assert agent.report.ray.gcs_is_stored, "only a GCS with a store is started again"
            agent.gcs_attempt = desired.gcs_attempt
            agent.gcs_lives = False
            if agent.host not in self.hanging_hosts:
                self.later(self.gcs_start_s, partial(self._gcs_comes_back, agent, desired))
        elif desired.drain and desired.drain_attempt != agent.drain_attempt:
            agent.drain_attempt = desired.drain_attempt
            self._drain(agent, desired)

    def _ray_comes_up(self, agent, desired):
        if agent.report != NodeReport(desired.epoch):
            return
        ray_id = f"{agent.node_id}/{desired.epoch}"
        is_head = desired.gcs_address is None
        if desired.resume_gcs:
            assert is_head, "only a head goes on from a store"
            assert agent.gcs_address, "only from its own"
            if agent.store_is_damaged:
                self.tell(agent, failure="its GCS was killed by SIGABRT")
                return
            self.ray.forget_what_is_not_stored()
        else:
            agent.gcs_address = ray_id if is_head else None
            agent.store_is_damaged = False
        if not is_head and not self.ray.has_gcs(desired.gcs_address):
            self.tell(agent, failure="Ray failed with RuntimeError: Failed to connect to GCS")
            return
        agent.raylet_lives = True
        agent.raylet_started_at = self.now
        agent.gcs_lives = is_head
        is_stored = is_head and self.settings.gcs_restart and self.ray.has_store
        gcs_address = desired.gcs_address or agent.gcs_address
        self.tell(agent, ray=RayInfo(ray_id, gcs_address, raylet_address=ray_id, gcs_is_stored=is_stored))

    def _gcs_comes_back(self, agent, desired):
        if not agent.raylet_lives or (agent.report.epoch, agent.gcs_attempt) != (desired.epoch, desired.gcs_attempt):
            return
        failure = "its GCS was killed by SIGABRT" if agent.store_is_damaged else None
        agent.gcs_lives = failure is None
        self.ray.forget_what_is_not_stored()
        self.tell(agent, gcs=GcsReport(desired.gcs_attempt, failure), usage=None)

    def _drain(self, agent, desired):
        if desired.drain is DrainMode.IF_IDLE and not self.ray.idle_s:
            self.tell(agent, refused_drain=desired.drain_attempt)
            return
        if desired.drain_time_left_s is not None:
            agent.drain_deadline = self.now + desired.drain_time_left_s
        self.tell(agent, accepted_drain=desired.drain_attempt)
        self.later(self.drain_s, partial(self.tell, agent, failure="its raylet exited with status 0"))

    def end_agent(self, node_id):
        agent = self.agents.pop(node_id, None)
        if agent and not agent.is_cut_off:
            self.observe.link_closed(node_id)

    def cut_off(self, node, seconds):
        """Breaks the link between a node's agent and the controller, unnoticed by either."""
        agent = self.agents[node.id]
        agent.is_cut_off = True
        self.later(seconds, partial(self._say_hello, agent))

    # Trouble.

    def _crash_raylets(self):
        for agent in self.agents.values():
            is_due = agent.host in self.crashing_hosts and self.now - agent.raylet_started_at >= CRASH_AFTER_S
            if is_due and agent.raylet_lives:
                self.crashes += 1
                self.tell(agent, failure="its raylet was killed by SIGSEGV")

    def break_gcs(self, how="GCS"):
        """Returns whether there was a GCS to break."""
        head = self.fleet.head
        agent = head and self.agents.get(head.id)
        if agent is None or not agent.gcs_lives:
            return False
        agent.gcs_lives = False
        agent.store_is_damaged = how == "damaged store"
        failure = "its GCS was killed by SIGKILL"
        if how == "frozen GCS":
            self._report_frozen_gcs(agent, agent.report.ray, agent.gcs_attempt, since=self.now)
        elif agent.report.ray.gcs_is_stored:
            self.tell(agent, gcs=GcsReport(agent.gcs_attempt, failure))
        else:
            self.tell(agent, failure=failure)
        return True

    def _report_frozen_gcs(self, agent, ray, attempt, since):
        if agent.raylet_lives and (agent.report.ray, agent.gcs_attempt) == (ray, attempt):
            self.tell(agent, usage=Usage(frozen_daemon=GCS, frozen_s=self.now - since))
            if agent.node_id in self.agents:
                self.later(REPORT_INTERVAL_S, partial(self._report_frozen_gcs, agent, ray, attempt, since))

    def spoil_host(self, how, node):
        """Makes a node's host bad for a while, and ends the node, so that the next one meets that."""
        if node.executor is None:
            return
        hosts = {
            "broken host": self.broken_hosts,
            "hanging host": self.hanging_hosts,
            "crashing host": self.crashing_hosts,
            "failing tasks": self.hosts_without_python,
        }[how]
        hosts.add(node.host)
        self.later(self.chance.choice([5, 60, 400]), partial(hosts.discard, node.host))
        self.inflict("agent", node)

    def inflict(self, fault, node):
        """Returns whether the node could have that fault."""
        agent = self.agents.get(node.id)
        if agent is None or agent.is_cut_off:
            return False
        if node.executor is None and fault not in ("raylet", "agent"):
            return False
        match fault:
            case "raylet":
                self.tell(agent, failure="its raylet was killed by SIGKILL")
            case "agent":
                self.end_agent(node.id)
            case "executor":
                self.spark.lose_executor(node.executor)
            case "brief cut":
                self.cut_off(node, 8)
            case "cut":
                self.cut_off(node, 80)
            case "evacuate":
                self.tell(agent, health=HealthResult(evacuate="a spot instance"))
            case "cancel":
                for request_id in sorted(node.slots.holders):
                    self.spark.cancel_task(request_id)
            case "decommission":
                self.spark.decommission(node.executor)
            case "replace":
                try:
                    self.command.replace(node.rank, force=True)
                except ClusterError:
                    return False
            case _:
                raise ValueError(fault)
        return True

    def steer(self, what, node):
        """Does what a user might. It stays within the settings' MAX, and undoes pauses, isolations and holds."""
        chance = self.chance
        match what:
            case "scale":
                max_nodes = chance.randint(1, self.settings.num_ray_nodes.high)
                self.command.scale(Range(chance.randint(1, max_nodes), max_nodes))
                for name, group in self.settings.groups.items():
                    max_nodes = chance.randint(0, group["num_ray_nodes"].high)
                    self.command.scale(Range(chance.randint(0, max_nodes), max_nodes), name)
            case "isolate":
                if node.executor is not None:
                    self.command.isolate(node.host, force=True)
                    self.later(chance.choice([1, 30]), partial(self._readmit, node.host))
            case "pause":
                self.command.pause()
                self.later(chance.choice([1, 10, 60]), self.command.resume)
            case "autoscale":
                self.command.change_settings({"autoscale": chance.random() < 0.7, "idle_timeout": 1})
            case "load":
                self.ray.idle_s = chance.choice([0, 100])
                self.ray.demand = chance.choice([[], [Demand({"CPU": 1}, chance.randint(1, 9))]])
            case "hold":
                name = f"hold {next(self._numbers)}"
                self.command.set_hold(Hold(name, chance.choice([HoldKind.BLOCKS, HoldKind.WORK]), (node.id,)))
                self.later(chance.choice([1, 30]), partial(self.command.release_hold, name))
            case _:
                raise ValueError(what)

    def _readmit(self, host):
        if host in self.fleet.exclusions.isolated:
            self.command.readmit(host)

    def storm(self, faults, at_a_time, step, steering=False, bad_hosts=False):
        """Inflicts random faults. With `steering`, a user's commands come between them, and the size is restored."""
        weights = FAULTS | GCS_FAULTS
        if steering:
            weights = weights | STEERING
        if bad_hosts:
            weights = weights | BAD_HOSTS
        while faults > 0:
            nodes = list(self.fleet.nodes.values())
            count = self.chance.randint(0, 2 * at_a_time) if nodes else 0
            for trouble in self.chance.choices(list(weights), list(weights.values()), k=count):
                node = self.chance.choice(nodes)
                if trouble in STEERING:
                    self.steer(trouble, node)
                elif trouble in BAD_HOSTS:
                    self.spoil_host(trouble, node)
                elif trouble in GCS_FAULTS:
                    self.break_gcs(trouble)
                elif self.inflict(trouble, node):
                    faults -= 1
            self.step(step)
            assert not self.query.is_ending, self.fleet.reason
            if self.query.state == "PROTECTED":
                self.command.resume()
        if steering:
            self.command.change_settings({"num_ray_nodes": self.settings.num_ray_nodes, "autoscale": False})
            for name, group in self.settings.groups.items():
                self.command.scale(group["num_ray_nodes"], name)


def running(*arguments, **settings):
    """Returns a world whose cluster has started."""
    world = World(*arguments, **settings).run(20 if "spark" in settings else 10)
    assert world.query.state == "RUNNING"
    return world

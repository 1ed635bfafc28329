"""Ray for the simulation: its nodes, its GCS, and the driver that uses them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from zoo_cluster.wire.calls import refuse
from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.groups import GROUP_LABEL
from zoo_cluster.wire.messages import client as notices
from zoo_cluster.wire.messages.agent import (
    EndRayNodes,
    PollGcs,
    PublishMembership,
    Reporter,
    RestoreRequest,
    TellDrivers,
    WithdrawRequest,
)
from zoo_cluster.wire.reports import GcsState, NodeReport, RayJob, RayNodeState
from zoo_cluster.wire.specs import NodeSpec
from zoo_cluster.wire.views import Hold, HoldKind

RAYLETS_RECONNECT_S = 2  # to a new GCS, which knows of no work until then
DRIVER_HOST = "driver"
NODE_LABELS = {"zone": "earth"}


@dataclass
class Agent:
    """An agent, and the Ray on its node."""

    node_id: str
    host: str
    executor: str | None
    spec: NodeSpec
    report: NodeReport = NodeReport()
    reporter: Reporter = field(default_factory=Reporter)
    reported_at: float = 0
    report_interval_s: float = 1
    is_cut_off: bool = False
    raylet_lives: bool = False
    raylet_started_at: float = 0
    drain_attempt: int = 0
    drain_deadline: float | None = None  # as Ray was told
    gcs_address: str | None = None  # of the GCS that it has a store of, or runs
    gcs_lives: bool = False
    gcs_attempt: int = 0
    store_is_damaged: bool = False
    lost_hosts: tuple[str, ...] = ()

    def kill_ray(self):
        self.raylet_lives = False
        self.gcs_lives = False


class Ray:
    """The GCS, and the work that it sees."""

    def __init__(self, world, cores):
        self._world = world
        self._cores = cores
        self.idle_s = 0  # of every node; 0 is busy
        self.busy_groups = set()  # whatever `idle_s` is
        self.demand = []
        self.placement_groups = []
        self.requested = []  # by request_resources()
        self.resources_by_host = {}  # beside the cores
        self.told = []  # on the drivers' output
        self.order_error = None  # of WithdrawRequest, RestoreRequest and TellDrivers
        self.failing_pollers = set()  # ids of nodes
        self._jobs = {}
        self._ended_jobs = 0
        self.published = None
        self.polls = 0
        self.end_attempts = 0
        self.end_error = None
        self.ignores_ends = False
        self.has_store = True  # as a release of Ray
        self._knows_work_from = 0

    def has_gcs(self, address):
        return any(agent.gcs_lives and agent.gcs_address == address for agent in self._world.agents.values())

    def forget_what_is_not_stored(self):
        self.requested = []
        self._knows_work_from = self._world.now + RAYLETS_RECONNECT_S
        for agent in self._world.agents.values():
            agent.drain_deadline = None

    def start_job(self, name):
        self._jobs[name] = RayJob(name, DRIVER_HOST, "", 1, name, actors=0, elapsed_s=0, ended=False)

    def end_job(self, name):
        del self._jobs[name]
        self._ended_jobs += 1

    def raylets(self, gcs_address):
        """Returns the agents whose raylets are alive in this GCS, by Ray's id."""
        living = [agent for agent in self._world.agents.values() if agent.raylet_lives]
        return {agent.report.ray.node_id: agent for agent in living if agent.report.ray.gcs_address == gcs_address}

    def answer(self, call):
        world = self._world
        caller = world.agents.get(call.node_id)
        if not (caller and caller.raylet_lives and self.has_gcs(caller.report.ray.gcs_address)):
            world.later(1, partial(world.observe.call_ended, call, None, "the GCS did not answer"))
            return
        raylets = self.raylets(caller.report.ray.gcs_address)
        match call.request:
            case PollGcs() if call.node_id in self.failing_pollers:
                world.later(1, partial(world.observe.call_ended, call, None, "DecodeError"))
            case PollGcs():
                self.polls += 1
                world.observe.call_ended(call, self._state(raylets), None)
            case PublishMembership(membership):
                self.published = membership
                world.observe.call_ended(call, None, None)
            case EndRayNodes(ray_node_ids):
                self._end([raylets[ray_id] for ray_id in ray_node_ids])
                world.observe.call_ended(call, None, self.end_error)
            case WithdrawRequest() | RestoreRequest() | TellDrivers() if self.order_error:
                world.observe.call_ended(call, None, self.order_error)
            case WithdrawRequest(bundles):
                if self.requested == bundles:
                    self.requested = []
                world.observe.call_ended(call, None, None)
            case RestoreRequest(bundles):
                self.requested = self.requested or bundles
                world.observe.call_ended(call, None, None)
            case TellDrivers(messages):
                self.told += messages
                world.observe.call_ended(call, None, None)
            case _:
                refuse(call.request)

    def _state(self, raylets):
        nodes = {ray_id: self._node_state(agent) for ray_id, agent in raylets.items()}
        jobs = list(self._jobs.values())
        if self._world.now < self._knows_work_from:
            nodes = {ray_id: replace(node, working=False, free=node.total) for ray_id, node in nodes.items()}
            return GcsState(nodes, [], [], jobs, self._ended_jobs, self.requested)
        return GcsState(nodes, self.demand, self.placement_groups, jobs, self._ended_jobs, self.requested)

    def _node_state(self, agent):
        spec = agent.spec
        total = {}
        labels = NODE_LABELS
        if agent.executor is not None:
            cores = spec.cores if len(self._world.fleet.groups) > 1 else self._cores
            total = {"CPU": cores, **spec.resources, **self.resources_by_host.get(agent.host, {})}
            total |= {"GPU": len(spec.gpus)} if spec.gpus else {}
            labels = labels | spec.labels | {GROUP_LABEL: spec.group}
        idle_s = 0 if spec.group in self.busy_groups else self.idle_s
        free = total if idle_s else {}
        return RayNodeState(idle_s=idle_s, working=not idle_s, total=total, free=free, labels=labels)

    def _end(self, agents):
        self.end_attempts += 1
        if self.end_error is None and not self.ignores_ends:
            for agent in agents:
                agent.raylet_lives = False


class Client:
    """The user's process: it follows the driver's raylet, and runs the hooks."""

    def __init__(self, world):
        self._world = world
        self.notices = []
        self.sessions = {}  # the raylets that it is connected to, by the name of its hold
        self.leaves_lost_raylets = True
        self.finishes_saves = True

    def heard(self, notice_type):
        return [notice for notice in self.notices if isinstance(notice, notice_type)]

    def hear(self, notice):
        world = self._world
        if world.keeps_history:
            self.notices.append(notice)
        match notice:
            case notices.RayletReady(raylet):
                world.later(0.1, partial(self._connect, raylet))
            case notices.RayletLost() if self.leaves_lost_raylets:
                for name in self.sessions:
                    delay_s = world.chance.choice([0.1, 5])  # ray.shutdown() waits for a dead head
                    world.later(delay_s, partial(self.disconnect, name))
            case notices.SaveRequested(save_id) if self.finishes_saves:
                world.later(0.5, partial(world.command.finish_save, save_id))

    def _connect(self, raylet):
        name = f"session {raylet.generation}"
        with suppress(ClusterError):  # it is lost already
            self._world.command.set_hold(Hold(name, HoldKind.RAYLET, (raylet.node_id,), raylet.generation))
            self.sessions[name] = raylet

    def disconnect(self, name):
        self.sessions.pop(name, None)
        self._world.command.release_hold(name)

    def uses(self, agent):
        return any(raylet.ray_node_id == agent.report.ray.node_id for raylet in self.sessions.values())

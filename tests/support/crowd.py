"""Tasks and agents that speak the real protocol over real sockets, and start no Ray."""

import random
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from zoo_cluster.wire import codec, network
from zoo_cluster.wire.allocation import Allocation, Executor
from zoo_cluster.wire.calls import Call, Reply
from zoo_cluster.wire.channel import Channel
from zoo_cluster.wire.connection import Connection
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.messages import agent
from zoo_cluster.wire.messages.owner import AllocationChanged
from zoo_cluster.wire.messages.task import AgentSpawned, StartAgent, TaskOffer
from zoo_cluster.wire.reports import AgentInfo, GcsState, NodeReport, RayInfo, RayNodeState, Usage

PIDS = list(range(4000, 4012))
RESOURCES = {"CPU": 1.0, "memory": 1e9, "object_store_memory": 1e9, "node:10.0.0.1": 1.0}


class CrowdLauncher:
    """Stands in for Spark. `tell_crowd(method, argument)` must reach the crowd's thread or process."""

    def __init__(self, executors, tell_crowd):
        self._executors = {str(number): Executor(str(number), f"host{number}", 1) for number in range(executors)}
        self._tell_crowd = tell_crowd

    def start(self, emit):
        count = len(self._executors)
        allocation = Allocation(self._executors, expected_executors=count, max_executors=count, executor_cores=1)
        emit(AllocationChanged(allocation))

    def request(self, tasks, group, shape):
        self._tell_crowd("start_tasks", tasks)

    def start_driver_agent(self, node):
        self._tell_crowd("start_agent", node.node_id)

    def cancel(self, in_use):
        pass

    def note_released(self, request_id):
        pass

    def close(self):
        pass


@dataclass
class CrowdAgent:
    link: Connection
    reporter: agent.Reporter
    report: NodeReport = NodeReport()
    interval_s: float = 1.0


class Crowd:
    """Every task and agent of one cluster, on one event loop.

    The agents report as real ones do: through the same `Reporter`, as often as they were last told, each at its own
    moment, and with a load and a memory size that differ in every sample.
    """

    def __init__(self, port, secret, node_dir=None):
        self.loop = EventLoop()
        self.is_running = True
        self._port = port
        self._secret = secret
        self._node_dir = node_dir
        self._agents = {}
        self._chance = random.Random(0)
        self._probed = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._probed.setblocking(False)
        self.loop.watch(self._probed, self._accept_probes)

    def _accept_probes(self):
        """All at once: real agents have a port each, whose queue never overflows."""
        with suppress(BlockingIOError):
            while True:
                self._probed.accept()[0].close()

    def run(self):
        while self.is_running:
            self.loop.run_once(0.05)
        for each in self._agents.values():
            each.link.close()
        self._probed.close()
        self.loop.close()

    def start_tasks(self, tasks):
        for request_id, executor in tasks.items():
            self._connect(TaskOffer(request_id, executor, f"host{executor}", cores=1), self._on_task_message)

    def start_agent(self, node_id):
        info = AgentInfo("127.0.0.1", node_dir=self._node_dir or "/nowhere", probe_port=self._probed.getsockname()[1])
        reporter = agent.Reporter()
        link = self._connect(reporter.hello(node_id, info, NodeReport()), partial(self._on_agent_message, node_id))
        self._agents[node_id] = CrowdAgent(link, reporter)
        self.loop.call_later(self._chance.uniform(0.5, 2.5), partial(self._keep_reporting, node_id))

    def kill_raylet(self, node_id):
        each = self._agents[node_id]
        each.link.send(agent.LogTail({"node.log": "the last output"}, complete=True))
        each.report = replace(each.report, failure="its raylet died")
        self._report(each)

    def _connect(self, greeting, on_message):
        link = Connection(self.loop, Channel(network.begin_connect("127.0.0.1", self._port), self._secret, caller=True))
        link.on_message = partial(on_message, link)
        link.send(greeting)
        return link

    def _on_task_message(self, link, encoded):
        self.start_agent(codec.decode(StartAgent, encoded).node.node_id)
        link.send(AgentSpawned())

    def _on_agent_message(self, node_id, link, encoded):
        match codec.decode(agent.ToAgent, encoded):
            case agent.StopAgent():
                link.close()
                self._agents.pop(node_id, None)
            case agent.SetDesiredState(desired):
                self._obey(node_id, desired)
            case Call() as call:
                link.send(Reply.success(call.id, self._answer(call.open(agent.AgentRequest))))

    def _obey(self, node_id, desired):
        each = self._agents[node_id]
        each.interval_s = desired.report_interval_s
        if desired.run_ray and desired.epoch != each.report.epoch:
            ray_node_id = f"{node_id}/{desired.epoch}".rjust(56, "0")
            ray = RayInfo(ray_node_id, "10.0.0.1:20000", "10.0.0.1:20001", "10.0.0.1:20002")
            each.report = NodeReport(desired.epoch, ray)
            self._report(each)
        elif each.report.ray and not desired.run_ray:
            each.report = NodeReport(desired.epoch)
            self._report(each)

    def _report(self, each):
        load = round(self._chance.uniform(0, 0.1), 2)
        usage = Usage(4000, PIDS, load, used_memory=10**8 + self._chance.randrange(10**6))
        each.link.send(each.reporter.update(replace(each.report, usage=usage), []))

    def _keep_reporting(self, node_id):
        if each := self._agents.get(node_id):
            self._report(each)
            self.loop.call_later(each.interval_s, partial(self._keep_reporting, node_id))

    def _answer(self, request):
        if isinstance(request, agent.PollGcs):
            idle = RayNodeState(idle_s=1.5, total=RESOURCES, free=RESOURCES)
            return GcsState({each.report.ray.node_id: idle for each in self._agents.values() if each.report.ray})
        if isinstance(request, agent.ReadLogs):
            return agent.LogChunk({"node.log": "live output"}, {"node.log": 11})
        return None

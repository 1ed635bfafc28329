"""One Ray node as its agent sees it: started, watched, drained and ended on the driver's orders."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from ..adapters import ray_options, spark_executor
from ..model.errors import StartupError
from ..model.messages import Message, Order, Plan, Seat
from ..policy.memory import Budget
from ..system import network, procs
from ..system.home import Home, remove_tree
from ..system.loop import Loop
from .children import Child, ForkServer, Hook


def environment(plan: Plan, seat: Seat) -> dict[str, str]:
    env = {**ray_options.node_environment(plan), **os.environ, **plan["env"]}
    if "PYTHONPATH" in plan["env"]:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
    if seat["gpus"] is not None:
        env["CUDA_VISIBLE_DEVICES"] = spark_executor.visible_devices(seat["gpus"])
    return env | ray_options.auth_environment(plan["token"])


class RayNode:
    """`facts` is what the driver must know of the current epoch. `changed` is called when it cannot wait."""

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        seat: Seat,
        home: Home,
        budget: Budget,
        server: ForkServer,
        changed: Callable[[], None],
        answered: Callable[[Message], None],
    ) -> None:
        self._loop, self._plan, self._seat, self._home, self._budget = loop, plan, seat, home, budget
        self._server, self._changed, self._answered = server, changed, answered
        self._ports = network.Ports(plan["port_range"])
        self._order: Order | None = None
        self._leader: Child | None = None
        self._hook: Hook | None = None
        self._prepared = not plan["pre_hook"]
        self._drains = 0
        self._addresses: Message = {}
        self.daemons: dict[int, str] = {}
        self.marks: list[tuple[str, float]] = []
        self.facts: Message = {"epoch": 0}
        self._advance()

    def obey(self, order: Order) -> None:
        earlier, self._order = self._order, order
        if earlier and earlier["run"] and (not order["run"] or order["epoch"] != earlier["epoch"]):
            self.end()
        if order["epoch"] != self.facts["epoch"]:
            first = self.facts["epoch"] == 0
            self.facts = {**(self.facts if first else {}), "epoch": order["epoch"]}
            self._changed()
        self._advance()

    def _advance(self) -> None:
        order = self._order
        wanted = order is not None and order["run"]
        if "failure" in self.facts:
            return
        if not self._prepared:
            if self._hook is None and (wanted or self.facts["epoch"] == 0):
                self._hook = self._run_hook(self._plan["pre_hook"], 0, self._pre_hook_ended)
        elif order and wanted and self._leader is None:
            try:
                self._start(order["head"])
            except (StartupError, OSError) as error:
                self.fail(str(error))
        elif order and order["drain"] and order["drain_count"] != self._drains and "ray_id" in self.facts:
            self._drains = order["drain_count"]
            self.ask({"id": "drain", "what": "drain", "how": order["drain"]})

    def _run_hook(self, hook: Message | None, interval: float, on_outcome: Callable[[Message], None]) -> Hook:
        request = {"hook": hook, "interval": interval}
        return Hook(self._loop, self._server, request, self._plan["hook_timeout"], on_outcome)

    def _pre_hook_ended(self, outcome: Message) -> None:
        self._hook, self._prepared = None, True
        if error := outcome["error"] or outcome.get("evacuate"):
            self.fail(f"pre_hook failed: {error}")
        self._advance()

    def _start(self, head: str | None) -> None:
        plan, home, ip = self._plan, self._home.path, self._seat["ip"]
        for folder in ("ray", "spill"):  # what an earlier epoch left
            for entry in os.scandir(self._home.file(folder)):
                if entry.is_dir(follow_symlinks=False) and entry.name != "blocks":
                    remove_tree(entry.path)
        self._ports.release()
        options = ray_options.for_node(plan, self._seat, self._budget, home, head, self._ports)
        env = {"DASHBOARD_METRIC_PORT": str(self._ports.take())} if head is None else {}
        if "ray-client-server-port" in options:  # it forks for each client, and gRPC's fork handlers can crash that
            env["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        request: Message = {"job": "agent.leader", "options": options, "home": home, "env": env}
        request |= {"fast": plan["fast"], "dashboard": plan["dashboard"], "secret": plan["shelf_secret"]}
        with self._ports.listen(ip) as shelf:
            self._addresses = {
                "address": network.join(ip, options["node-manager-port"]),
                "shelf": network.join(ip, shelf.getsockname()[1]),
                "dashboard_port": options.get("dashboard-port"),
                "client_port": options.get("ray-client-server-port"),
            }
            self._leader = Child(self._loop, self._server, request, self._heard, [shelf.fileno()])

    def _heard(self, message: Message | None) -> None:
        if message is None:
            self.fail("the process that leads its Ray daemons died")
        elif "failure" in message:
            self.fail(message["failure"])
        elif "mark" in message:
            self.marks.append((message["mark"], time.monotonic()))
        elif "up" in message:
            self.daemons = dict(message["daemons"])
            self.facts |= {**message["up"], **self._addresses}
            self._changed()
            self._advance()
        elif message["answer"]["id"] != "drain":
            self._answered(message["answer"])
        else:
            self.facts["drain_accepted" if message["answer"].get("value") else "drain_refused"] = self._drains
            self._changed()

    def ask(self, question: Message) -> None:
        if self._leader and "ray_id" in self.facts:
            self._leader.lines.send(**question)
        else:
            self._answered({"id": question["id"], "error": "Ray is not running on this node"})

    def tick(self, now: float) -> None:
        if self._hook:
            self._hook.tick(now)
        if self._plan["health_check"] and self.daemons and (self._hook is None or self._hook.ended):
            self._hook = self._run_hook(self._plan["health_check"], self._plan["health_interval"], self._checked)

    def _checked(self, outcome: Message) -> None:
        failed = self.facts.get("failed_checks", 0) + 1 if outcome["error"] else 0
        news = {"failed_checks": failed, "check_error": outcome["error"]}
        if "evacuate" in outcome:
            news["evacuate"] = outcome["evacuate"]
        if any(self.facts.get(name) != value for name, value in news.items()):
            self.facts |= news
            self._changed()

    def fail(self, reason: str) -> None:
        if "failure" not in self.facts:
            print(f"zoo_cluster: {reason}", flush=True)
            self.facts["failure"] = reason[:2000]
            self._changed()
            if not (self._seat["on_driver"] and "ray_id" in self.facts):  # the driver must leave its raylet first
                self.end()

    def end(self) -> None:
        """Kill Ray and all that came from it. The fork server stays, for a quick restart."""
        for child in (self._leader, self._hook):
            if child:
                child.close()
        self._leader = self._hook = None
        self._prepared, self.daemons = not self._plan["pre_hook"], {}
        server = self._server.process
        # One that has not yet served our requests would serve them after this.
        spare = server is not None and "ray_id" in self.facts and server.poll() is None
        procs.kill_descendants([server.pid] if server and spare else [])
        if server and not spare:
            with suppress(OSError):
                server.wait()

"""What clients and the service can tell the cluster. A command changes the facts, and the next pass acts on them.

A new request that steers the cluster, such as `readmit`, takes three files:

1. wire/messages/client.py: its class, and its place in `Steering`;
2. this file: its case in `steer`, which mypy insists on, and what it does;
3. the client's method that sends it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...wire.calls import refuse
from ...wire.errors import ClusterError, ConfigError
from ...wire.events import EventKind
from ...wire.messages import client as api
from ...wire.parsers import Range
from ...wire.settings import parse_live_values, parse_value
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState, NodeState
from ...wire.views import Hold, describe_end
from . import capacity, clients, drain, hosts, sizing
from .node import Departure, DepartureKind, Node, rank_order
from .store import ClusterStore


class Commands:
    """A command that cannot be carried out raises ClusterError or ConfigError, and changes nothing."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._fleet = store.fleet

    def _begin(self) -> None:
        """Refuses a command to a cluster that is ending. Any other gets a pass."""
        fleet = self._fleet
        if fleet.is_ending:
            raise ClusterError(describe_end(fleet.reason, fleet.ending.failed))
        self._store.request_pass()

    # Steering.

    def steer(self, request: api.Steering) -> str | None:
        """Returns the request's result."""
        match request:
            case api.Scale():
                self.scale(parse_value("num_ray_nodes", (request.min_nodes, request.max_nodes)), request.group)
            case api.Replace():
                return self.replace(request.rank, request.force)
            case api.Isolate():
                self.isolate(request.host, request.force)
            case api.Readmit():
                self.readmit(request.host)
            case api.Pause():
                self.pause()
            case api.Resume():
                self.resume()
            case api.ChangeSettings():
                self.change_settings(parse_live_values(request.values))
            case _:
                refuse(request)
        return None

    def scale(self, nodes: Range, group: str = DEFAULT_GROUP) -> None:
        self._begin()
        sizing.scale(self._store, group, nodes)
        self._reset_backoff()

    def replace(self, rank: int, force: bool) -> str:
        """Returns the id of the node that will go."""
        self._begin()
        fleet = self._fleet
        settings = self._store.settings
        node = self._node_with(rank)
        if node.is_head and not force:
            raise ClusterError(f"Rank {rank} is the head. Replacing it ends all tasks and actors: pass force=True.")
        if fleet.paused or not fleet.may_launch(settings):
            raise ClusterError(f"The cluster is {fleet.state}, and launches nothing. Call resume() first.")
        must_go_first = node.is_head or not capacity.has_room(fleet, fleet.groups[node.group])
        if must_go_first and "reschedule" not in settings.recovery:
            raise ClusterError("That node would have to go first, and the recovery setting does not allow reschedule.")
        if node.departure is None or node.departure.is_optional:
            departure = Departure("replace() was called", DepartureKind.REQUESTED)
            drain.plan_departure(self._store, node, departure)
        return node.id

    def isolate(self, host: str, force: bool) -> None:
        """The host gets no new node, and the next pass plans the departure of those that it has."""
        self._begin()
        name = hosts.find(self._fleet, host)
        head = self._fleet.head
        moves_head = head is not None and head.on_executor and head.host == name
        if moves_head and not force:
            raise ClusterError(f"The head runs on {name}. Moving it ends all tasks and actors: pass force=True.")
        self._fleet.exclusions.isolated.add(name)
        self._store.log(EventKind.HOST, f"{name} is isolated", host=name)

    def readmit(self, host: str) -> None:
        """Also forgets the host's failures, and its evacuated executors."""
        self._begin()
        name = hosts.find(self._fleet, host)
        exclusions = self._fleet.exclusions
        exclusions.isolated.discard(name)
        exclusions.barred.pop(name, None)
        hosts.records(self._fleet).pop(name, None)
        for executor in self._fleet.allocation.executors.values():
            if executor.host == name:
                exclusions.evacuated.pop(executor.id, None)
        self._reset_backoff()
        self._store.log(EventKind.HOST, f"{name} is readmitted", host=name)

    def pause(self) -> None:
        """Until `resume` nothing is repaired, launched or scaled, and no timeout of a loss runs."""
        self._begin()
        self._fleet.paused = True

    def resume(self) -> None:
        self._begin()
        self._fleet.paused = False
        self._fleet.bootstrap_failures.reset()
        hosts.try_all_again(self._store, "resume() was called")
        self._fleet.gcs.busy_at = self._store.now
        self._reset_backoff()

    def change_settings(self, values: Mapping[str, Any]) -> None:
        """Takes parsed values of settings that may change while the cluster runs."""
        self._begin()
        if not values:
            return
        store = self._store
        changed = dataclasses.replace(store.settings, **values)
        if "num_ray_nodes" in values and changed.num_ray_nodes:
            self.scale(changed.num_ray_nodes)
        store.settings = changed
        if "autoscale" in values and not changed.autoscale:
            for group in self._fleet.groups.values():
                group.wanted = group.max_nodes
        listed = ", ".join(f"{name} = {value}" for name, value in values.items())
        store.log(EventKind.CONFIG, f"the config file was reread: {listed}")

    def _reset_backoff(self) -> None:
        self._fleet.launches.refusals = 0
        self._fleet.launches.not_before = 0

    def _node_with(self, rank: int) -> Node:
        members = self._fleet.members()
        for node in members:
            if node.rank == rank and not isinstance(rank, bool):
                return node
        raise ConfigError(f"No node has rank {rank!r}. The ranks are {sorted(map(rank_order, members))}.")

    # What clients do for the cluster.

    def add_client_node(self, host: str, pid: int) -> str:
        """Returns the id under which the client is to start its agent."""
        self._begin()
        return clients.add_node(self._store, host, pid)

    def remove_client_node(self, node_id: str) -> None:
        clients.remove_node(self._store, node_id)

    def set_hold(self, hold: Hold) -> None:
        """Sets a hold, or replaces the one of that name. A cluster that is ending takes no new one."""
        if hold.name not in self._fleet.holds:
            self._begin()
        clients.set_hold(self._store, hold)

    def release_hold(self, name: str) -> None:
        clients.release_hold(self._store, name)

    def finish_save(self, save_id: int) -> None:
        clients.finish_save(self._store, save_id)

    def report_raylet_failure(self, generation: int, error: str) -> None:
        """Fails the driver's node, if a client cannot connect to its current raylet."""
        fleet = self._fleet
        driver = fleet.driver
        if driver is None or not fleet.raylet.is_on(driver) or generation != fleet.raylet.generation:
            return
        if fleet.state is ClusterState.STARTING:
            self._store.end(f"The driver cannot connect to Ray: {error}", failed=True)
        else:
            driver.run.failure = f"the driver cannot connect to it: {error}"
            self._store.request_pass()

    def log(self, kind: EventKind, message: str, node_id: str | None = None) -> None:
        node = self._fleet.nodes.get(node_id) if node_id else None
        self._store.log(kind, message, node)

    # The cluster's end, in the order of its steps.

    def stop(self, reason: str, failed: bool = False) -> None:
        """Only begins the end: clients first get the time that their holds allow."""
        self._store.end(reason, failed=failed)

    def retire_nodes(self) -> None:
        """Tells every agent to stop. A node with no agent to confirm that is STOPPED at once."""
        for node in self._fleet.all_nodes():
            self._store.retire(node, "the cluster stops")
            never_spawned = node.agent.info is None and (node.run.failure is not None or node.is_client)
            if never_spawned or node.agent.link_closed_at is not None:
                self._store.move(node, NodeState.STOPPED)

    def abandon_nodes(self) -> None:
        """Gives up the nodes that did not confirm their end."""
        store = self._store
        nodes = self._fleet.all_nodes()
        unreached = sorted({node.host for node in nodes if node.agent.info})
        for node in nodes:
            store.retire(node, "it did not confirm its end", unreachable=True)
        if unreached:
            self._fleet.ending.unreached_hosts = tuple(unreached)
            outlook = f"They clear themselves within lease_ttl ({store.settings.lease_ttl:g} s)."
            store.log(EventKind.WARNING, f"no answer from {', '.join(unreached)} at the stop. {outlook}")

    def finish(self) -> None:
        state = ClusterState.FAILED if self._fleet.ending.failed else ClusterState.STOPPED
        self._store.move_cluster(state, self._fleet.reason)

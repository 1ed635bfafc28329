"""What clients and the service can tell the cluster. A command changes the facts, and the next pass acts on them."""

import dataclasses
from typing import Any

from ...wire.errors import ClusterError, ConfigError
from ...wire.events import EventKind
from ...wire.parsers import Range, suggestion
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState, NodeState
from ...wire.views import Hold, describe_end
from . import advice as do
from . import capacity, client_nodes, group_sizes, holds, host_records, placement, saves
from .actions import apply_action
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

    def scale(self, nodes: Range, group: str = DEFAULT_GROUP) -> None:
        self._begin()
        group_sizes.scale(self._store, group, nodes)
        self._reset_backoff()

    def replace(self, rank: int, force: bool) -> str:
        """Returns the id of the node that will go."""
        self._begin()
        fleet = self._fleet
        settings = self._store.settings
        node = self._node_with(rank)
        if node.is_head and not force:
            raise ClusterError(f"Rank {rank} is the head. Replacing it ends all tasks and actors: pass force=True.")
        if fleet.paused or not placement.may_launch(fleet, settings):
            raise ClusterError(f"The cluster is {fleet.state}, and launches nothing. Call resume() first.")
        must_go_first = node.is_head or not capacity.has_room(fleet, fleet.groups[node.group])
        if must_go_first and "reschedule" not in settings.recovery:
            raise ClusterError("That node would have to go first, and the recovery setting does not allow reschedule.")
        if node.departure is None or node.departure.is_optional:
            departure = Departure("replace() was called", DepartureKind.REQUESTED)
            apply_action(self._store, do.PlanDeparture(node, departure))
        return node.id

    def isolate(self, host: str, force: bool) -> None:
        self._begin()
        name = self._find_host(host)
        head = self._fleet.head
        moves_head = head is not None and head.executor is not None and head.host == name
        if moves_head and not force:
            raise ClusterError(f"The head runs on {name}. Moving it ends all tasks and actors: pass force=True.")
        self._fleet.exclusions.isolated.add(name)
        self._store.log(EventKind.HOST, f"{name} is isolated", host=name)

    def readmit(self, host: str) -> None:
        self._begin()
        name = self._find_host(host)
        exclusions = self._fleet.exclusions
        exclusions.isolated.discard(name)
        exclusions.failing.pop(name, None)
        for executor in self._fleet.allocation.executors.values():
            if executor.host == name:
                exclusions.evacuated.pop(executor.id, None)
        self._reset_backoff()
        self._store.log(EventKind.HOST, f"{name} is readmitted", host=name)

    def pause(self) -> None:
        self._begin()
        self._fleet.paused = True

    def resume(self) -> None:
        self._begin()
        self._fleet.paused = False
        self._fleet.bootstrap_failures.reset()
        for host, record in self._fleet.exclusions.failing.items():
            record.lost_a_node = False  # each gets another try before it is judged
            if record.is_barred:
                host_records.retry(self._store, host, "resume() was called")
        self._fleet.gcs.busy_at = self._store.now
        self._reset_backoff()

    def change_settings(self, values: dict[str, Any]) -> None:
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

    def _find_host(self, name_or_address: str) -> str:
        fleet = self._fleet
        host_names = self._store.host_names
        host_names.apply_news()
        hosts = [executor.host for executor in fleet.allocation.executors.values()]
        hosts += fleet.exclusions.hosts_out_of_use()
        known = {host.lower(): host for host in hosts}
        for node in fleet.nodes.values():
            if node.executor is None:
                continue
            known[node.host.lower()] = node.host
            if node.agent.info:
                known[node.agent.info.ip.lower()] = node.host
        key = host_names.name_of(str(name_or_address).strip()).lower()
        if key not in known:
            raise ConfigError(f"No executor runs on a host {name_or_address!r}.{suggestion(key, known)}")
        return known[key]

    # What clients do for the cluster.

    def add_client_node(self, host: str, pid: int) -> str:
        """Returns the id under which the client is to start its agent."""
        self._begin()
        return client_nodes.add(self._store, host, pid)

    def remove_client_node(self, node_id: str) -> None:
        client_nodes.remove(self._store, node_id)

    def set_hold(self, hold: Hold) -> None:
        """Sets a hold, or replaces the one of that name. A cluster that is ending takes no new one."""
        if hold.name not in self._fleet.holds:
            self._begin()
        holds.set_hold(self._store, hold)

    def release_hold(self, name: str) -> None:
        holds.release_hold(self._store, name)

    def finish_save(self, save_id: int) -> None:
        saves.finish_save(self._store, save_id)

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
        self._store.end(reason, failed=failed)

    def retire_nodes(self) -> None:
        """Tells every agent to stop. A node with no agent to confirm that is STOPPED at once."""
        for node in self._fleet.all_nodes():
            self._store.retire(node, "the cluster stops")
            never_spawned = node.agent.info is None and (node.run.failure is not None or node.role == "client")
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

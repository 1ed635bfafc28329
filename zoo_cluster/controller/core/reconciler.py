"""One pass: ask each policy in turn, carry out what it advises, and derive the cluster's state."""

from collections.abc import Callable

from ...wire.events import EventKind
from ...wire.messages.client import MembershipSettled
from ...wire.settings import Settings
from ...wire.snapshot import Member, Membership
from ...wire.states import ClusterState, NodeState
from . import (
    client_nodes,
    cluster_state,
    draining,
    gcs_restart,
    group_sizes,
    holds,
    host_records,
    hosts,
    lost_hosts,
    offers,
    placement,
    ranks,
    recovery,
    saves,
    scaling,
    starting,
    switching,
)
from .actions import apply_action
from .advice import Action
from .fleet import Fleet
from .gcs_calls import GcsCalls
from .node import SERVING, rank_order
from .snapshots import take_snapshot
from .store import ClusterStore

Policy = Callable[[Fleet, Settings, float], list[Action]]

BEFORE_OFFERS: tuple[Policy, ...] = (
    recovery.repair,
    hosts.set_aside,
    switching.plan_departures,
    switching.follow_notices,
    switching.switch,
    draining.finish_drains,
    scaling.scale,
    recovery.give_up,
    ranks.close_gaps,
)
AFTER_OFFERS: tuple[Policy, ...] = (starting.find_head, starting.start_ray, placement.launch)
IN_MEMBERSHIP = (*SERVING, NodeState.DRAINING)


class Reconciler:
    """Brings the fleet one step closer to what is wanted."""

    def __init__(self, store: ClusterStore, gcs_calls: GcsCalls) -> None:
        self._store = store
        self._fleet = store.fleet
        self._gcs_calls = gcs_calls

    def run_pass(self) -> None:
        store = self._store
        store.pass_is_due = False
        if not self._fleet.is_ending:
            self._decide()
        if self._fleet.is_ending:
            offers.decline_offers(store)
            return
        self._follow(starting.follow_raylet)
        self._update_membership()
        client_nodes.reconcile(store)
        lost_hosts.announce(store)
        self._gcs_calls.make_due_calls()
        if self._fleet.state is ClusterState.STARTING:
            self._finish_start()
        else:
            self._update_state()

    def _decide(self) -> None:
        self._store.host_names.apply_news()
        offers.list_known_executors(self._fleet)
        group_sizes.fit_to_application(self._store)
        self._keep_time()
        self._follow(gcs_restart.follow_gcs)
        self._manage(BEFORE_OFFERS)
        if not self._fleet.is_ending:
            offers.answer_offers(self._store)
        self._manage(AFTER_OFFERS)

    def _manage(self, policies: tuple[Policy, ...]) -> None:
        for policy in policies:
            if self._fleet.paused or self._fleet.is_ending:
                return
            self._follow(policy)

    def _follow(self, policy: Policy) -> None:
        store = self._store
        for action in policy(self._fleet, store.settings, store.now):
            apply_action(store, action)

    def _keep_time(self) -> None:
        fleet = self._fleet
        now = self._store.now
        holds.keep_time(self._store)
        saves.keep_time(self._store)
        host_records.keep_time(self._store)
        exclusions = fleet.exclusions
        exclusions.avoided = _unexpired(exclusions.avoided, now)
        exclusions.evacuated = _unexpired(exclusions.evacuated, now)
        making_room = any(node.drain.vacates for node in fleet.nodes.values())
        if fleet.paused or making_room:  # no timeout runs meanwhile
            fleet.losses.below_min_since = None
            if fleet.losses.awaits_replacement:
                fleet.losses.last_at = now

    def _update_membership(self) -> None:
        state = self._fleet.membership
        present = [node for node in self._fleet.members() if node.state in IN_MEMBERSHIP]
        ranks_now = {node.ray.node_id: node.rank for node in present if node.ray}
        ranks_before = {member.node_id: member.rank for member in state.current.members}
        if ranks_now == ranks_before:
            return
        members = [
            Member(rank_order(node), node.host, node.ray.raylet_address, node.ray.node_id)
            for node in sorted(present, key=rank_order)
            if node.ray
        ]
        state.current = Membership(state.current.version + 1, None, tuple(members))
        state.changed_at = self._store.now
        noun = "node" if len(members) == 1 else "nodes"
        self._store.log(EventKind.MEMBERSHIP, f"version {state.current.version}: {len(members)} {noun}")

    def _finish_start(self) -> None:
        fleet = self._fleet
        if cluster_state.has_started(fleet):
            fleet.losses.first_cause = None
            fleet.membership.announced = (fleet.membership.current.version, fleet.raylet.generation)
            self._store.move_cluster(ClusterState.RUNNING)

    def _update_state(self) -> None:
        store = self._store
        fleet = self._fleet
        state, reason = cluster_state.cluster_state(fleet, store.settings)
        store.move_cluster(state, reason)
        if not fleet.below_min(fleet.serving()):
            fleet.losses.below_min_since = None
        elif fleet.losses.below_min_since is None:
            fleet.losses.below_min_since = store.now
        if not cluster_state.is_settled(fleet):
            return
        if state is ClusterState.RUNNING:
            fleet.losses.first_cause = None
        self._announce_membership()

    def _announce_membership(self) -> None:
        """Tells clients of a new membership or a new raylet, once that has stood for a while."""
        store = self._store
        fleet = self._fleet
        membership = fleet.membership
        news = (membership.current.version, fleet.raylet.generation)
        if news == membership.announced or fleet.switching or not membership.is_published:
            return
        if store.now - membership.changed_at >= cluster_state.quiet_needed_s(fleet, store.settings):
            membership.announced = news
            membership.settled_version = membership.current.version
            store.notify(MembershipSettled(take_snapshot(store)))


def _unexpired(deadlines: dict[str, float], now: float) -> dict[str, float]:
    return {name: deadline for name, deadline in deadlines.items() if deadline > now}

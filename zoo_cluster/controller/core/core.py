"""The controller's decisions behind one interface, and the reconciler: one pass over all the topics.

A pass goes over every node, so an idle cluster must not need many. One is due for three reasons only: there is news,
a deadline that a policy waits for has come (see `Clock`), or an agent has fallen silent. A heartbeat is no news.
"""

import math

from ...wire.settings import Settings
from ...wire.specs import NO_DRIVER_SHARE, DriverShare
from ...wire.states import ClusterState
from . import clients, cluster_state, drain, gcs, health, hosts, placement, recovery, scaling, sizing, starting
from .commands import Commands
from .effects import Effect
from .observations import Observations
from .queries import Queries
from .store import ClusterStore, Policy

SILENCE_CHECK_INTERVAL_S = 0.25  # while an agent is silent


class Core:
    """Observations and commands go in, and effects and immutable answers come out. One thread owns it."""

    def __init__(self, settings: Settings, driver_host: str, driver_share: DriverShare = NO_DRIVER_SHARE) -> None:
        self._store = ClusterStore(settings, driver_host, driver_share)
        self._fleet = self._store.fleet
        self._gcs_calls = gcs.GcsCalls(self._store)
        self._roll_call_at = 0.0
        self.observe = Observations(self._store, self._gcs_calls)
        self.command = Commands(self._store)
        self.query = Queries(self._store)

    @property
    def now(self) -> float:
        """The seconds that `advance` has been given."""
        return self._store.now

    @property
    def pass_is_due(self) -> bool:
        return self._store.has_news or self.now >= self._store.clock.alarm

    @property
    def next_alarm(self) -> float:
        """The time up to which nothing can fall due without news."""
        return min(self._store.clock.alarm, self._roll_call_at, self._gcs_calls.next_poll_at)

    def advance(self, seconds: float) -> None:
        """This may queue effects."""
        self._store.clock.now += seconds
        if self.now >= self._gcs_calls.next_poll_at:
            self._gcs_calls.make_due_calls()
        if self.now >= self._roll_call_at:
            self._call_roll()

    def _call_roll(self) -> None:
        """Silence has no alarm on the clock: each heartbeat moves its deadline, so it would always ring for nothing."""
        silent_at = health.first_silence_at(self._fleet, self._store.settings, self.now)
        if silent_at <= self.now:
            self._store.request_pass()
        self._roll_call_at = silent_at if silent_at > self.now else self.now + SILENCE_CHECK_INTERVAL_S

    def request_pass(self, within_s: float = 0) -> None:
        if self._store.clock.has_reached(self.now + within_s):
            self._store.request_pass()

    def take_effects(self) -> list[Effect]:
        """Returns the effects that were queued since the last call, in the order in which to carry them out."""
        return self._store.take_effects()

    def run_pass(self) -> None:
        """Brings the fleet one step closer to what is wanted."""
        store = self._store
        store.has_news = False
        store.clock.alarm = math.inf
        try:
            self._reconcile()
        except Exception:
            self.request_pass(SILENCE_CHECK_INTERVAL_S)  # the policies that did not run have set no alarm
            raise

    def _reconcile(self) -> None:
        store = self._store
        if not self._fleet.is_ending:
            self._take_stock()
            self._decide()
        if self._fleet.is_ending:
            placement.decline_offers(store)
            return
        self._follow(clients.follow_raylets)
        cluster_state.update_membership(store)
        health.pace_reports(store)
        hosts.announce_lost(store)
        self._gcs_calls.make_due_calls()
        if self._fleet.state is ClusterState.STARTING:
            cluster_state.finish_start(store)
        else:
            cluster_state.update_state(store)

    def _take_stock(self) -> None:
        """Updates the facts that follow from others, or from the time."""
        store = self._store
        hosts.apply_new_names(self._fleet)
        placement.list_known_executors(self._fleet)
        sizing.fit_to_application(store)
        clients.keep_time(store)
        hosts.keep_time(store)
        recovery.keep_time(store)

    def _decide(self) -> None:
        """The order matters: each policy sees what those before it have done."""
        self._follow(gcs.follow_restart)
        self._follow(recovery.repair)
        self._manage(hosts.set_aside, drain.plan_departures, drain.follow_notices, drain.switch)
        self._follow(drain.finish_drains)
        self._manage(scaling.scale, recovery.give_up, starting.close_rank_gaps)
        if not self._fleet.is_ending:
            placement.answer_offers(self._store)
        self._manage(starting.find_head)
        self._follow(starting.start_ray)
        self._manage(placement.launch)

    def _manage(self, *policies: Policy) -> None:
        """Follows policies that rest during a pause. The others then confine themselves to `Fleet.managed_nodes`."""
        if not self._fleet.paused:
            for policy in policies:
                self._follow(policy)

    def _follow(self, policy: Policy) -> None:
        store = self._store
        if self._fleet.is_ending:
            return
        for action in policy(self._fleet, store.settings, store.clock):
            action(store)
            store.request_pass()  # for the policies that have had their turn

"""Decides when to report work that the cluster can never run."""

from ...wire.events import EventKind
from ...wire.reports import GcsState
from . import feasibility
from .store import ClusterStore

CONFIRM_S = 2.0  # the GCS hears of a node's resources a little after the node itself


class InfeasibleWork:
    """Reports each shape once in a cluster's life."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._first_seen_at: dict[str, float] = {}
        self._reported: set[str] = set()

    def report_new(self, gcs: GcsState) -> list[str]:
        """Takes in a poll of the GCS. Makes an event for each shape that is due, and returns their messages."""
        store = self._store
        fleet = store.fleet
        fleet.gcs.known_nodes = feasibility.remember_nodes(fleet)
        if not fleet.is_sized:
            return []
        found = feasibility.find_infeasible(fleet, gcs)
        self._first_seen_at = {shape: self._first_seen_at.get(shape, store.now) for shape in found}
        messages = []
        for shape, message in found.items():
            if shape not in self._reported and store.now - self._first_seen_at[shape] >= CONFIRM_S:
                self._reported.add(shape)
                store.log(EventKind.INFEASIBLE, message)
                messages.append(message)
        return messages

"""Asks clients to run on_save, and waits for them within a deadline."""

from ...wire.messages.client import SaveRequested
from .fleet import RunningSave
from .node import Departure, SaveState
from .snapshots import take_snapshot
from .store import ClusterStore

REPLY_SLACK_S = 5.0  # beyond hook_timeout, which the client itself enforces


def begin_save(store: ClusterStore, departures: tuple[Departure, ...]) -> None:
    """Saves before these departures, or with none before the cluster fails."""
    save = RunningSave(store.now + store.settings.hook_timeout + REPLY_SLACK_S, departures)
    if store.settings.on_save is None:
        _set_state(store, save, SaveState.DONE)
        return
    save_id = store.next_number()
    store.fleet.saves[save_id] = save
    _set_state(store, save, SaveState.RUNNING)
    store.notify(SaveRequested(save_id, take_snapshot(store)))


def finish_save(store: ClusterStore, save_id: int) -> None:
    save = store.fleet.saves.pop(save_id, None)
    if save:
        _set_state(store, save, SaveState.DONE)


def keep_time(store: ClusterStore) -> None:
    """Stops waiting for the saves that are overdue."""
    for save_id, save in list(store.fleet.saves.items()):
        if store.now >= save.deadline:
            finish_save(store, save_id)


def _set_state(store: ClusterStore, save: RunningSave, state: SaveState) -> None:
    for departure in save.departures:
        departure.save = state
    if not save.departures:
        store.fleet.ending.save = state
    store.request_pass()

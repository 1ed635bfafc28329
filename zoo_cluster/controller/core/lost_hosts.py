"""Tells every agent which hosts are lost, so that Ray's processes stop waiting for answers from there."""

from .fleet import Fleet
from .store import ClusterStore

ANNOUNCE_FOR_S = 120.0  # Ray calls a lost node's address for a while longer, and each call must be ended


def announce(store: ClusterStore) -> None:
    """Sends the list once in a pass, however many hosts were lost since the last."""
    fleet = store.fleet
    lost = fleet.lost_hosts
    lost.dead_since = {ip: since for ip, since in lost.dead_since.items() if store.now - since < ANNOUNCE_FOR_S}
    ips = []
    if lost.dead_since:
        ips = sorted(lost.dead_since.keys() - _ips_in_use(fleet))
    if ips == lost.announced:
        return
    lost.announced = ips
    for node in fleet.all_nodes():
        store.send_desired_state(node)


def _ips_in_use(fleet: Fleet) -> set[str | None]:
    """Returns where a node may still live. A connection does not show which of a host's nodes it leads to.

    A node counts until Ray has marked it dead: before that, Ray would spend a call's retries on the same address.
    """
    of_nodes = {node.agent.info.ip for node in fleet.all_nodes() if node.agent.info}
    return {orphan.ip for orphan in fleet.gcs.orphans.values()} | of_nodes

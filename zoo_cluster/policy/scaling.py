"""How many nodes are wanted, and which ones go."""

from ..model import actions as do
from ..model.actions import Action
from ..model.fleet import Fleet, RayView
from ..model.settings import Settings
from ..model.states import ClusterState, NodeState

STALE = 5.0
Resources = dict[str, float]


def scale(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    members = fleet.members()
    if len(members) > fleet.wanted:
        staying = [node for node in members if node.state is not NodeState.DRAINING]
        last = sorted(staying, key=lambda node: node.rank or 0)[fleet.wanted :]
        surplus = [do.Drain(node, "the cluster scales in") for node in last if not node.is_head]
        if surplus:
            return [*surplus]
    view = fleet.ray
    if view is None or now - view.at > STALE or fleet.state is ClusterState.STARTING:
        return []
    if settings.auto_stop is not None and view.at - fleet.busy_at >= settings.auto_stop:
        return [do.End(f"it was idle for auto_stop ({settings.auto_stop:g} s)", failed=False)]
    if not settings.autoscale:
        return []
    seen = [node for node in members if node.state is NodeState.RUNNING and node.ray_id in view.nodes]
    extra = nodes_for_demand(view, [view.nodes[node.ray_id or ""] for node in seen], fleet.high)
    target = max(fleet.low, min(fleet.high, max(len(members), len(seen) + extra)))
    if target != fleet.wanted:
        return [do.Want(target, "Ray has pending work" if target > fleet.wanted else "no work waits for them")]
    if extra:
        return []
    idle = [
        node
        for node in seen
        if (node.rank or 0) >= fleet.low
        and min(view.nodes[node.ray_id or ""]["idle"], now - node.since) >= max(settings.idle_timeout, 1)
    ]
    spare = sum(node.state is NodeState.RUNNING for node in members) - fleet.low
    idle.sort(key=lambda node: -(node.rank or 0))
    return [do.Drain(node, "it is idle", only_if_idle=True) for node in idle[: max(0, spare)]]


def nodes_for_demand(view: RayView, existing: list[dict[str, Resources]], most: int) -> int:
    """The nodes to add so that all pending work fits. Work that fits no node adds none."""
    if not existing or not (view.demand or view.groups):
        return 0
    largest = max(existing, key=lambda node: node["total"].get("CPU", 0))["total"]
    empty = {name: amount for name, amount in largest.items() if not name.startswith("node:")}
    bins = [dict(node["free"]) for node in existing]

    def place(bundle: Resources, count: int, used: set[int] | None) -> None:
        if not any(bundle.values()) or not _times(bundle, empty):
            return
        index = 0
        while count and index < len(existing) + most:
            if index == len(bins):
                bins.append(dict(empty))
            fits = min(count, _times(bundle, bins[index])) if used is None or index not in used else 0
            for name, amount in bundle.items():
                bins[index][name] = bins[index].get(name, 0) - fits * amount
            if fits and used is not None:
                used.add(index)
            count, index = count - fits, index + 1

    for group in view.groups:
        used: set[int] | None = set() if group["spread"] else None
        for bundle in group["bundles"]:
            place(bundle, 1, used)
    for bundle, count in sorted(view.demand, key=lambda item: -item[0].get("CPU", 0)):
        place(bundle, count, None)
    return len(bins) - len(existing)


def _times(bundle: Resources, free: Resources) -> int:
    return max(0, min(int(free.get(name, 0) / amount + 1e-6) for name, amount in bundle.items() if amount))


def is_busy(view: RayView) -> bool:
    """Whether anything runs, waits or lives. Objects alone do not count: a forgotten notebook holds those forever."""
    return (
        bool(view.demand or view.groups)
        or any(job["actors"] for job in view.jobs)
        or any(node["working"] for node in view.nodes.values())
    )

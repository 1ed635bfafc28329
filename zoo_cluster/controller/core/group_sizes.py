"""Sets each group's shape and its MIN and MAX: from the settings, from the application's size, and by scale()."""

from ...wire import settings as model
from ...wire.errors import ClusterError, DoesNotFit
from ...wire.events import EventKind
from ...wire.parsers import Range
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState
from ...wire.views import no_such_group
from . import sizing
from .fleet import Fleet
from .store import ClusterStore


def fit_to_application(store: ClusterStore) -> None:
    fleet = store.fleet
    if not fleet.is_sized:
        _size_groups(store)
    if fleet.default_group.follows_executors:
        _follow_executors(fleet)


def _size_groups(store: ClusterStore) -> None:
    fleet = store.fleet
    settings = store.settings
    try:
        sizes = sizing.fit(fleet.allocation, settings)
    except DoesNotFit as error:
        fleet.ending.does_not_fit = True
        store.end(str(error), failed=True)
        return
    if sizes is None:
        return
    fleet.is_sized = True
    for name, (shape, nodes) in sizes.items():
        group = fleet.groups[name]
        group.shape = shape
        group.min_nodes = nodes.low
        group.max_nodes = nodes.high
        group.max_at_start = nodes.high
        group.wanted = nodes.low if settings.autoscale else nodes.high
    can_follow = not fleet.allocation.dynamic and not fleet.allocation.is_partial
    fleet.default_group.follows_executors = settings.num_ray_nodes is None and can_follow


def _follow_executors(fleet: Fleet) -> None:
    """Keeps one node per executor.

    An executor and its replacement can both be there for a moment, as after a pod was deleted by force.
    So MAX also falls again, but never below the size at the start, and it evicts no node.
    """
    group = fleet.default_group
    executors = sum(not executor.decommissioning for executor in fleet.allocation.executors.values())
    if executors > group.max_nodes:
        group.max_nodes = executors
        group.wanted = executors
        if fleet.state is ClusterState.STARTING:
            group.min_nodes = executors
    elif executors < group.max_nodes:
        in_use = max(executors, group.count(fleet.members()), group.min_nodes, group.max_at_start)
        group.max_nodes = min(group.max_nodes, in_use)
        group.wanted = min(group.wanted, group.max_nodes)


def scale(store: ClusterStore, name: str, nodes: Range) -> None:
    fleet = store.fleet
    if not fleet.is_sized:
        raise ClusterError("The cluster is still starting.")
    if name not in fleet.groups:
        raise no_such_group(name, fleet.groups)
    model.check_head_has_a_node(store.settings, name, nodes)
    sizes = {
        each.name: sizing.GroupSize(each.shape, Range(each.min_nodes, each.max_nodes)) for each in fleet.groups.values()
    }
    group = fleet.groups[name]
    sizing.check_fits(fleet.allocation, sizes | {name: sizing.GroupSize(group.shape, nodes)})
    group.min_nodes = nodes.low
    group.max_nodes = nodes.high
    group.follows_executors = False
    if store.settings.autoscale:
        group.wanted = min(max(group.wanted, nodes.low), nodes.high)
    else:
        group.wanted = nodes.high
    of_group = "" if name == DEFAULT_GROUP else f" of group {name}"
    store.log(EventKind.SCALE, f"num_ray_nodes{of_group} is now {nodes}")

"""What the next node of a group would offer to Ray."""

from ...wire.groups import GROUP_LABEL
from ...wire.reports import RayNodeState, Resources
from . import capacity, fitting
from .fleet import Fleet, NodeGroup

ACCELERATOR_LABEL = "ray.io/accelerator-type"
ANY_MEMORY = 2**60


def new_node_of(fleet: Fleet, group: NodeGroup) -> RayNodeState:
    """Returns an empty node like the last one seen. Before that the settings tell, and what they leave open fits."""
    seen = fleet.gcs.last_seen.get(group.name)
    if seen is not None:
        return fitting.new_node_like(seen)
    size = capacity.usual_node(group.shape, fleet.allocation)
    total: Resources = {
        "CPU": size.cores,
        "GPU": size.gpus,
        "memory": group.settings.ray_node_memory or ANY_MEMORY,
        **group.settings.resources,
    }
    labels = {GROUP_LABEL: group.name}
    if size.gpus:
        total[fitting.ACCELERATOR_PREFIX + fitting.UNKNOWN] = 1
        labels[ACCELERATOR_LABEL] = fitting.UNKNOWN
    return RayNodeState(total=total, free=total, labels=labels | group.settings.labels)


def remember_nodes(fleet: Fleet) -> dict[str, RayNodeState]:
    """Returns the largest node that each group has now, or else the one that it had last."""
    present = {}
    for node in sorted(fleet.serving(), key=lambda node: node.cores):
        in_ray = fleet.gcs.of(node)
        if in_ray is not None and not in_ray.dead and in_ray.total:
            present[node.group] = in_ray
    return fleet.gcs.last_seen | present

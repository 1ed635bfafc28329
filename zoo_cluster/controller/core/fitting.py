"""Whether a piece of Ray's work fits a node, and how often."""

import re
from dataclasses import replace

from ...wire.reports import Demand, LabelConstraint, RayNodeState, Resources

ROUNDING_SLACK = 1e-6
NODE_RESOURCE_PREFIX = "node:"  # Ray names a node's address, and the head, as resources
NODE_ID_LABEL = "ray.io/node-id"
ACCELERATOR_PREFIX = "accelerator_type:"
UNKNOWN = "*"  # stands for any accelerator or label, on a node that has not been seen yet
# Every node has one of each of these without listing it. Serve's max_replicas_per_node asks for them.
_IMPLICIT_RESOURCE_PREFIX = "node:__internal_implicit_resource_"
# A placement group's share of a node has a name such as CPU_group_0_<the group's id>.
_GROUP_RESOURCE = re.compile(r".+_group_(\d+_)?[0-9a-f]{36}")


def amount_of(name: str, resources: Resources) -> float:
    if name.startswith(_IMPLICIT_RESOURCE_PREFIX):
        return resources.get(name, 1)
    if name.startswith(ACCELERATOR_PREFIX) and name not in resources:
        return resources.get(ACCELERATOR_PREFIX + UNKNOWN, 0)
    return resources.get(name, 0)


def times_that_fit(bundle: Resources, resources: Resources, most: int) -> int:
    """Returns how many copies of a bundle fit, up to `most`."""
    times = [int(amount_of(name, resources) / amount + ROUNDING_SLACK) for name, amount in bundle.items() if amount]
    return max(0, min([most, *times]))


def can_run(work: Demand, node: RayNodeState) -> bool:
    """Returns whether the node could run one piece of this work, if it had nothing else to do."""
    return has_labels_for(work, node) and times_that_fit(work.resources, node.total, most=1) == 1


def has_labels_for(work: Demand, node: RayNodeState) -> bool:
    if not work.selectors:
        return True
    return any(_satisfies(node, selector) for selector in work.selectors)


def _satisfies(node: RayNodeState, selector: list[LabelConstraint]) -> bool:
    known = [rule for rule in selector if node.labels.get(rule.key) != UNKNOWN]
    return all((node.labels.get(rule.key) in rule.values) != rule.negated for rule in known)


def is_in_placement_group(work: Demand) -> bool:
    return any(_GROUP_RESOURCE.fullmatch(name) for name in work.resources)


def new_node_like(node: RayNodeState) -> RayNodeState:
    """Returns an empty node of the same kind, without all that belongs to this one alone."""
    total = {name: amount for name, amount in node.total.items() if not _is_particular(name)}
    labels = node.labels | {NODE_ID_LABEL: ""}
    return replace(node, total=total, free=total, labels=labels)


def _is_particular(resource: str) -> bool:
    return resource.startswith(NODE_RESOURCE_PREFIX) or bool(_GROUP_RESOURCE.fullmatch(resource))

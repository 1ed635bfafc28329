"""For processes other than the one that started the cluster: tasks, actors and second drivers."""

import json
import os

from ..node.ray import gcs
from ..wire.errors import ClusterError
from ..wire.snapshot import Membership
from .ray import driver


def membership() -> Membership:
    """The cluster's nodes by rank, and the caller's own rank. For tasks, actors and connected drivers."""
    if not driver.is_connected():
        return _membership_from_environment()
    published = gcs.read_membership()
    if published is None:
        raise ClusterError("This Ray cluster has no membership: zoo_cluster did not start it, or is rebuilding it.")
    return published.membership


def _membership_from_environment() -> Membership:
    """`zoo-cluster run` gives it to a script that has not called ray.init() yet."""
    text = os.environ.get("ZOO_CLUSTER_MEMBERSHIP")
    if not text:
        raise ClusterError("membership() needs a connection to Ray. Call init() or attach() first.")
    return Membership.from_dict(json.loads(text))

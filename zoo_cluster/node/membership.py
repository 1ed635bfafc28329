"""`zoo_cluster.membership()`, for any process that uses the cluster: a task, an actor, a Ray job or a driver.

The controller publishes the membership in the GCS, so a caller needs only its connection to Ray.
"""

import json
import os
import sys

from ..wire.errors import ClusterError
from ..wire.snapshot import Membership
from .ray import gcs

VARIABLE = "ZOO_CLUSTER_MEMBERSHIP"


def membership() -> Membership:
    """The cluster's nodes by rank, and the caller's own rank. For tasks, actors and connected drivers."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized") or not ray.is_initialized():  # a thread may be importing it
        return _from_environment()
    published = gcs.read_membership()
    if published is None:
        raise ClusterError("This Ray cluster has no membership: zoo_cluster did not start it, or is rebuilding it.")
    return published.membership


def _from_environment() -> Membership:
    """`zoo-cluster run` gives it to a script that has not called ray.init() yet."""
    text = os.environ.get(VARIABLE)
    if not text:
        raise ClusterError("membership() needs a connection to Ray. Call init() or attach() first.")
    return Membership.from_dict(json.loads(text))

"""The environment of a node's processes."""

import os

from ..wire.specs import ClusterSpec, NodeSpec
from . import executor
from .ray import options as ray_options


def node_environment(cluster: ClusterSpec, node: NodeSpec) -> dict[str, str]:
    """The setting `env` overrides the Spark task's variables, and those override our defaults for Ray."""
    env = {**ray_options.node_environment(cluster), **os.environ, **cluster.env}
    if "PYTHONPATH" in cluster.env:
        paths = [cluster.env["PYTHONPATH"], os.environ.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    env.setdefault("RAY_NODE_TYPE_NAME", "driver" if node.on_driver else node.group)  # `ray status` counts by it
    if not node.on_driver:
        env |= ray_options.group_environment(node, env)
    if node.gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = executor.visible_devices(node.gpus)
    env |= ray_options.NO_USAGE_REPORT  # an image or a shell may have turned it on for some other Ray
    return ray_options.with_worker_preload(env) | ray_options.auth_environment(cluster.token)

"""What is wrong with a node, if anything."""

from typing import NamedTuple

from ..model.fleet import Fleet, Node
from ..model.settings import Settings
from ..model.states import NodeState, Word

SILENCE = 4.0  # agents report every second or two
RECONNECT = 1.0  # a living agent calls back at once when its link is closed
FROZEN = 5.0
LAUNCH, CALL = 60.0, 10.0  # for Python to start from a slow disk, and then for the agent to call


class Kind(Word):
    SILENT = "silent"  # the link may come back
    LOST = "lost"  # the agent will not
    RAY = "ray"  # the agent lives, but Ray is broken
    BOOTSTRAP = "bootstrap"  # Ray never came up


class Fault(NamedTuple):
    kind: Kind
    reason: str


def diagnose(node: Node, fleet: Fleet, settings: Settings, now: float) -> Fault | None:
    if node.gone:
        return Fault(Kind.LOST, node.gone)
    state = node.state
    if node.failure:
        return Fault(Kind.RAY if node.ray_id else Kind.BOOTSTRAP, node.failure)
    if state is NodeState.LAUNCHING:
        late = now - node.since > min(LAUNCH, settings.start_timeout)
        late |= node.spawned is not None and now - node.spawned > CALL
        return Fault(Kind.LOST, "its agent never called the driver") if late else None
    if node.link_closed is not None and now - node.link_closed > RECONNECT:
        return Fault(Kind.LOST, "its agent ended")
    silence = now - node.heard
    if silence > settings.lease_ttl:
        return Fault(Kind.LOST, f"its agent was silent for the whole lease of {settings.lease_ttl:g} s")
    dead_to_ray = fleet.ray is not None and fleet.ray.nodes.get(node.ray_id or "", {}).get("dead", False)
    if silence > SILENCE:
        if dead_to_ray:
            return Fault(Kind.LOST, "its agent is silent, and Ray calls it dead")
        return Fault(Kind.SILENT, "its agent is silent")
    if state is NodeState.STARTING and now - node.since > settings.start_timeout:
        return Fault(Kind.BOOTSTRAP, f"Ray did not start within start_timeout ({settings.start_timeout:g} s)")
    if state is not NodeState.RUNNING or not settings.health_checks:
        return None
    report = node.report
    if dead_to_ray:
        return Fault(Kind.RAY, "Ray calls it dead")
    if report.get("frozen", 0) > FROZEN:
        return Fault(Kind.RAY, f"its {report['frozen_daemon']} hangs")
    if report.get("failed_checks", 0) >= settings.health_failures and now - node.up_since >= settings.health_grace:
        return Fault(Kind.RAY, f"health_check keeps failing: {report['check_error']}")
    return None

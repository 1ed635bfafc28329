"""A driver whose parent is pid 1, as in a container or under systemd."""

import sys

import pytest
import ray
from support.drivers import Program, environment, script

from zoo_cluster.node import versions

LOSE_THE_RAYLET = """
while os.getppid() != 1:
    time.sleep(0.01)
import contextlib, ray
from support import lab
ctx = RayContext(sc, num_ray_nodes=1)
ctx.init()
say("started")
if os.environ["LOSES_ITS_RAYLET"] == "True":
    node = ctx.status().nodes[-1]
    raylet = lab.daemon(node, "raylet")
    agent = lab.process(node.host, node.agent_pid)
    agent.suspend()  # so that the next call reaches Ray before the loss is known
    raylet.kill()
    raylet.wait(30)
    with contextlib.suppress(Exception):  # Ray makes this call to the raylet when a task fails
        ray._private.utils.push_error_to_driver(ray._private.worker.global_worker, "task", "failed")
    say("survived")
    agent.resume()
ctx.stop()
say("stopped")
"""


@pytest.mark.slow
@pytest.mark.corner
@pytest.mark.parametrize("remedy", [{}, {"RAY_RAYLET_PID": "1"}], ids=["as it is", "with the remedy"])
def test_it_outlives_its_raylet_or_is_warned(sc, baseline, remedy):
    is_safe = bool(remedy) or versions.minor(ray.__version__) >= (2, 61)
    env = environment(sc) | remedy | {"LOSES_ITS_RAYLET": str(is_safe)}
    with Program(["setsid", "--fork", sys.executable, "-c", script(sc, LOSE_THE_RAYLET)], env) as program:
        program.expect("SAY stopped")
        baseline.await_nothing_left(60)  # the driver has yet to exit, and is no child to wait for
    assert ("set RAY_RAYLET_PID=1" in program.output) == (not is_safe)
    assert ("SAY survived" in program.output) == is_safe

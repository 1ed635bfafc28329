"""What people do with any Ray: run it under uv, and change the runtime_env as they go."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from support import drivers, need, wait_for, work

from zoo_cluster import ClusterError, ConfigError, RayContext
from zoo_cluster.driver.ray import driver

UV_JOB = """
import ray  # before init(), so Ray has read its switch already
from support import work
import shutil, subprocess
with RayContext(sc, start_timeout=40, env={"PATH": os.environ["PATH_WITHOUT_UV"]}) as ctx:
    say("uv on the nodes", work.on_every_node(ctx, lambda: shutil.which("uv")))
    child = "import ray, zoo_cluster; zoo_cluster.attach(); print(ray.get(ray.remote(lambda: 7).remote(), timeout=30))"
    as_if_unrelated = ["env", "-u", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", sys.executable]
    say("child", subprocess.check_output([*as_if_unrelated, "-c", child], text=True).split()[-1])
say("switch", os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV"))
"""


@pytest.mark.slow
def test_a_job_under_uv_run_needs_no_uv_on_the_executors(sc, tmp_path):
    uv = shutil.which("uv")
    need(uv, "needs uv: run scripts/test")
    (tmp_path / "job.py").write_text(drivers.script(sc, UV_JOB))
    folders = [folder for folder in os.get_exec_path() if not shutil.which("uv", path=folder)]
    env = drivers.environment(sc) | {"PATH_WITHOUT_UV": os.pathsep.join(folders), "VIRTUAL_ENV": sys.prefix}
    command = ["uv", "run", "--offline", "--no-cache", "--no-project", "job.py"]
    with drivers.Program(command, env, cwd=tmp_path) as program:
        assert program.expect("SAY uv on the nodes") == "[None, None]"
        assert program.expect("SAY child") == "7"
        assert program.expect("SAY switch") == "None"
        assert program.wait() == 0


@pytest.mark.slow
@pytest.mark.corner
def test_new_arguments_and_an_edited_working_dir_reach_nodes_that_stay_up(sc, start, tmp_path):
    def look():
        with open("note.txt") as note:
            return os.environ["A"], note.read()

    def ray_nodes():
        return {node.ray_node_id for node in ctx.status().nodes}

    (tmp_path / "note.txt").write_text("first")
    runtime_env = {"working_dir": str(tmp_path), "env_vars": {"A": "1"}}
    ctx = start({"runtime_env": runtime_env})
    nodes = ray_nodes()
    detached = work.actor_on(work.members(ctx)[1], name="kept", lifetime="detached")
    owned = work.actor_on(work.members(ctx)[0])

    # Neither the same arguments nor wrong ones cost the session.
    ctx.init(runtime_env=runtime_env)
    ctx.init()
    with pytest.raises(ConfigError, match="runtime_env: /no/such does not exist"):
        ctx.init(runtime_env={"working_dir": "/no/such"})
    with pytest.raises(ConfigError, match="no keyword 'runtime_evn'"):
        ctx.init(runtime_evn={})
    with pytest.raises(ConfigError, match="differ from it: driver_cores"):
        ctx.init(driver_cores=1, runtime_env=runtime_env)
    assert work.count(owned) == 2

    # As when the cell runs again, while another thread waits for a task.
    runtime_env["env_vars"]["A"] = "2"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ray.get, owned.call.remote(lambda: os.system("sleep 600")), timeout=60)
        wait_for(driver.threads_in_ray)
        RayContext(sc, start_timeout=90).init(runtime_env=runtime_env)
        with pytest.raises(ClusterError, match="to connect with other arguments"):
            waiting.result()
    for use in (work.count, ray.cloudpickle.dumps):
        with pytest.raises(ClusterError, match="session"):
            use(detached)
    assert work.on_every_node(ctx, look) == [("2", "first")] * 2
    assert work.count(ray.get_actor("kept")) == 2
    assert any("another runtime_env" in message for message in work.messages(ctx, "driver"))

    with pytest.raises(ClusterError, match="The new runtime_env does not work, so the earlier arguments stay"):
        ctx.init(runtime_env={"working_dir": "file:///no/such.zip"})
    assert work.on_every_node(ctx, look) == [("2", "first")] * 2

    (tmp_path / "note.txt").write_text("edited")
    ray.shutdown()
    ctx.init()
    assert work.on_every_node(ctx, look) == [("2", "edited")] * 2
    assert ray_nodes() == nodes

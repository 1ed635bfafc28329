"""From an error or a name to the worker's last output: while the cluster runs, after it, and on the command line."""

import ctypes
import os
import subprocess
import sys
import time
import urllib.request

import pytest
import ray
from support import lab, wait_for, work

from zoo_cluster import ClusterError, ConfigError

pytestmark = [pytest.mark.slow, pytest.mark.corner, pytest.mark.spark(python="full")]


def cli(*words):
    return subprocess.run(["zoo-cluster", "logs", *words], capture_output=True, text=True, check=True).stdout


def error_of(ref):
    with pytest.raises(ray.exceptions.RayError) as caught:
        ray.get(ref)
    return caught.value


def test_a_workers_last_output_is_found_by_error_name_or_id_also_after_the_stop(start, tmp_path):
    @ray.remote(max_retries=0)
    def crash(text):
        print(text, flush=True)
        ctypes.string_at(0)

    @ray.remote
    def complain():
        print("about to raise", file=sys.stderr, flush=True)
        raise ValueError("no")

    @ray.remote(num_cpus=0)
    def relay():
        return ray.get(complain.remote())

    @ray.remote(num_cpus=0)
    class Model:
        async def say(self, text):
            print(text, flush=True)
            return work_place()

        def leave(self):
            print("<b>last words</b>", file=sys.stderr, flush=True)
            os._exit(1)  # as `ray.kill` does

    def work_place():
        return os.uname().nodename, os.getpid()

    ctx = start(status_port=0, log_dir=tmp_path)
    refs = [crash.remote("first crash"), crash.remote("second crash")]
    first, second = map(error_of, refs)
    assert "ctx.logs(error)" in str(first)
    assert "was killed by SIGSEGV" in ctx.logs(second)
    raised = error_of(relay.remote())

    leaver, killed, survivor = (Model.options(name=name).remote() for name in ("leaver", "killed", "survivor"))
    host, pid = ray.get(leaver.say.remote("hello"))
    ray.get([killed.say.remote("doomed"), survivor.say.remote(f"my token is {ctx.token}")])
    actor_died = error_of(leaver.leave.remote())
    ray.kill(killed)
    wait_for(lambda: "was ended by Ray" in ctx.logs(actor="killed"))
    assert "is running" in ctx.logs(actor=survivor)

    wait_for(lambda: len(ctx.status().dead_workers) == 3)
    assert not any("killed (" in worker.message for worker in ctx.status().dead_workers)
    for html in (ctx._repr_html_(), urllib.request.urlopen(ctx.status_url, timeout=30).read().decode()):
        assert "&lt;b&gt;last words" in html
        assert " in crash" in html
        assert f"actor leaver (pid {pid} on {host}" in html
    assert "last words" in cli("--actor", "leaver")

    for _ in ("while it runs", "after the stop"):
        assert "first crash" in ctx.logs(first)
        assert "second crash" in ctx.logs(second)
        assert "first crash" in ctx.logs(task=refs[0])
        assert "first crash" in ctx.logs(task=refs[0].task_id().hex())
        assert ctx.logs(task=crash).worker.ending == "was killed by SIGSEGV"
        assert "about to raise" in ctx.logs(raised)
        assert ctx.logs(actor_died) == ctx.logs(actor=Model) == ctx.logs(task="Model.leave")
        found = ctx.logs(actor_died).worker
        assert (found.host, found.pid, found.ending) == (host, pid, "exited with status 1")
        assert (found.stdout, found.stderr) == ("hello\n", "<b>last words</b>\n")
        assert ctx.logs(actor="survivor").worker.stdout == "my token is [secret]\n"
        with pytest.raises(ClusterError, match=r"No worker of an actor 'nobody' is known. The latest are: .*leaver"):
            ctx.logs(actor="nobody")
        with pytest.raises(ConfigError, match="This ValueError names no worker"):
            ctx.logs(ValueError("mine"))
        ctx.stop()
    assert len(ctx.status().dead_workers) == 3
    assert "SIGSEGV" in cli("--task", "crash", "--log-dir", tmp_path)
    assert "[secret]" in cli("--actor", "survivor", "--log-dir", tmp_path)


def test_the_cause_is_told_for_a_constructor_an_exit_rays_libraries_and_a_vanished_node(start, tmp_path):
    from ray import data, train, tune
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    @ray.remote
    class Broken:
        def __init__(self):
            raise FileNotFoundError("model.bin")

    def loop():
        rank = train.get_context().get_world_rank()
        print(f"I am {rank}", flush=True)
        assert rank == 0

    def refuse(words):
        print(*words.values(), flush=True)
        raise ValueError("no")

    ctx = start()
    found = ctx.logs(error_of(Broken.remote().__ray_ready__.remote())).worker
    assert found.ending == "died: its constructor raised FileNotFoundError: model.bin"
    assert "exit code 3" in ctx.logs(error_of(ray.remote(max_retries=0)(lambda: sys.exit(3)).remote())).worker.ending
    with pytest.raises(train.TrainingFailedError) as caught:
        run = train.RunConfig(storage_path=str(tmp_path))
        DataParallelTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=run).fit()
    assert "I am 1" in ctx.logs(caught.value)
    with pytest.raises(ray.exceptions.RayError) as caught:
        data.from_items(["a bad row"]).map(refuse).take_all()
    assert "a bad row" in ctx.logs(caught.value)
    run = tune.RunConfig(storage_path=str(tmp_path))
    (error,) = tune.Tuner(refuse, param_space={"text": "a bad trial"}, run_config=run).fit().errors
    assert "a bad trial" in ctx.logs(error)

    node = work.members(ctx)[1]
    stderr = ray.get(work.on(node, lambda: os.readlink("/proc/self/fd/2")))
    assert stderr.endswith(".err")  # a pipe would lose the last lines
    actor = work.actor_on(node, name="far")
    ray.get(actor.__ray_call__.remote(lambda _: print("still here", flush=True)))
    assert "still here" in ctx.logs(actor="far")
    lab.executor(node).kill()
    error = error_of(actor.__ray_call__.remote(lambda _: time.sleep(600)))
    wait_for(lambda: "with its node" in ctx.logs(error))
    assert "still here" in ctx.logs(error)
    work.await_successor(ctx, node)

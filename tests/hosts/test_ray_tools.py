"""Ray's tools start when they are first called, across hosts."""

import json
import os
import re
import signal
import socket
import sys
import urllib.error
from contextlib import ExitStack, contextmanager

import pytest
import ray
import requests
from ray.job_submission import JobSubmissionClient
from ray.util import state
from ray.util.state.exception import RayStateApiException
from support import lab, printed, tools, wait_for, work

pytestmark = [pytest.mark.slow, pytest.mark.corner]
EVERY_HOST = ["driver", *lab.HOSTS]


@contextmanager
def nothing_sent_outside():
    with ExitStack() as stack:
        for host in EVERY_HOST:
            lab.run_on(host, "ip", "route", "add", "default", "dev", "lo")  # so that a packet gets to the counter
            stack.callback(lab.run_on, host, "ip", "route", "del", "default")
            stack.enter_context(lab.firewall(host, "ip daddr != { 10.77.0.0/24, 127.0.0.0/8 } counter drop", "output"))
        yield
        for host in EVERY_HOST:
            assert "counter packets 0 " in lab.run_on(host, "nft", "list", "ruleset")


def check_what_needs_no_process(ctx, actor):
    """Returns the actor's state, as the GCS gave it."""
    host, _, port = ctx.address_info["webui_url"].rpartition(":")
    socket.create_connection((host, int(port))).close()  # as a port scanner does
    pending = ray.remote(num_cpus=2)(lambda: None).options(resources={"unicorn": 1}).remote()
    status = wait_for(lambda: "unicorn" in (text := tools.ray_command("status")) and text)
    assert "1.0/4.0 CPU" in status
    assert " 1 driver" in status
    ray.cancel(pending)
    described = state.get_actor(actor._actor_id.hex())
    assert described.state == "ALIVE"
    assert state.get_actor("0" * 32) is None
    assert (tools.tool_events(ctx), tools.api_server_modules()) == ([], [])
    return described


def check_state_api(ctx):
    def count_nodes():
        from ray.util.state import list_nodes

        return len(list_nodes())

    assert work.on_every_node(ctx, count_nodes) == [3, 3]  # the two first calls meet
    wait_for(lambda: any(task.name.endswith("count_nodes") for task in state.list_tasks()))
    assert len(wait_for(lambda: tools.tool_events(ctx))) == 1


def check_logs(ctx, actor):
    ray.get(actor.call.remote(lambda: print("words of the actor", flush=True)))
    assert "words of the actor" in "".join(state.get_log(actor_id=actor._actor_id.hex()))
    assert wait_for(lambda: tools.ranks_with_agent(ctx)) == {1}


def check_dashboard(ctx):
    url = ctx.status().dashboard_url
    assert 'src="./static/' in tools.fetch(url)
    if ctx.token:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            tools.fetch(f"{url}nodes?view=summary")

    def measured_hosts():
        nodes = json.loads(tools.fetch(f"{url}nodes?view=summary", ctx.token))["data"]["summary"]
        return sorted(node["hostname"] for node in nodes if "mem" in node)

    wait_for(lambda: measured_hosts() == EVERY_HOST)


@pytest.mark.spark(python="full")
def test_each_tool_starts_at_its_first_call_and_sends_nothing_outside(start, baseline):
    with nothing_sent_outside():
        ctx = start(port_range="21000:21199")
        head, worker = work.members(ctx)
        actor = work.actor_on(worker, num_cpus=1)
        from_gcs = check_what_needs_no_process(ctx, actor)
        check_state_api(ctx)
        assert state.get_actor(actor._actor_id.hex()) == from_gcs
        check_logs(ctx, actor)
        output = tools.ray_command("job", "submit", "--", sys.executable, "-c", tools.JOB)
        assert f"JOB SEES {ctx.redis_address}" in output
        check_dashboard(ctx)

        lab.process(head.host, head.agent_pid).kill()
        work.await_successor(ctx, head)
        ctx.wait_for_nodes()
        assert tools.api_server_modules() == []
        assert len(state.list_nodes(filters=[("state", "=", "ALIVE")])) == 3
        assert ray.__version__ in tools.fetch(f"{ctx.status().dashboard_url}api/version", ctx.token)
        ctx.stop()
    assert baseline.left() == []
    assert not [folder for host in lab.HOSTS for folder in lab.path_on(host, "/tmp").glob("pymp-*")]


def test_without_ray_default_a_call_names_the_remedy_and_tasks_go_on(start):
    ctx = start(environment="executor")
    remedy = rf"has only plain Ray. Run `pip install 'ray\[default\]=={ray.__version__}'`"
    with pytest.raises(RayStateApiException, match=remedy):
        state.list_tasks()
    with pytest.raises(requests.HTTPError, match=remedy):
        JobSubmissionClient()
    with pytest.raises(urllib.error.HTTPError, match=remedy):
        tools.fetch(ctx.status().dashboard_url)
    assert state.get_actor(work.actor_on(work.members(ctx)[1])._actor_id.hex()).pid  # all that Ray Train asks
    assert sum("API server cannot start" in text for text in work.messages(ctx, "warning")) == 1
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS


def test_a_head_on_the_driver_serves_plain_executors_and_its_api_server_comes_back(start, capfd):
    ctx = start(head="driver", environment="executor")
    assert len(state.list_nodes()) == 3
    with pytest.raises(RayStateApiException):
        list(state.get_log(node_id=work.members(ctx)[0].ray_node_id, filename="raylet.out"))
    wait_for(lambda: re.search(r"dashboard agent cannot start.*pip install", printed()))

    modules = tools.api_server_modules()
    os.kill(os.getpgid(modules[0].pid), signal.SIGKILL)
    wait_for(lambda: "has ended" in tools.tool_events(ctx)[-1][1])
    wait_for(lambda: not any(map(lab.is_alive, modules)))
    assert len(state.list_nodes()) == 3

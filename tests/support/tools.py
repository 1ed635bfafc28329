"""Ray's tools, as their users call them."""

import subprocess
import urllib.request

from . import lab

JOB = "import ray; ray.init(); print('JOB SEES', ray.get_runtime_context().gcs_address)"


def ray_command(*words):
    ended = subprocess.run(["ray", *words], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def fetch(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return response.read().decode()


def api_server_modules():
    """The API server's own process has the fork server's command line, but it has one of these for each module."""
    return [each for each, line in lab.processes().items() if line.startswith("ray-dashboard-")]


def tool_events(ctx):
    """As (rank, text)."""
    return [(event.rank, event.message) for event in ctx.events() if event.kind == "tool"]


def ranks_with_agent(ctx):
    return {rank for rank, text in tool_events(ctx) if "dashboard agent has started" in text}

"""No process of the cluster calls out. Every proxy variable points at a mock, which notes who does."""

import socketserver
import threading

import pytest
from support.drivers import driver

pytestmark = [pytest.mark.slow, pytest.mark.corner, pytest.mark.spark(python="full")]
PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "grpc_proxy")
DRIVER_IP = "10.77.0.1"
CONTROL = "http://control.test/"
# In a process of its own, so that the driver's imports are watched too.
USE_EVERY_TOOL = """
import subprocess, ray
from ray.job_submission import JobSubmissionClient
from ray.util import state
from support import tools, wait_for, work
from zoo_cluster.spark import setup_ray_cluster

_, client_address = setup_ray_cluster(max_worker_nodes=1, num_cpus_worker_node=1, **{settings})
ray.init()
ctx = RayContext.get()
assert state.list_nodes(timeout=120)  # it waits for the API server to start
logs = "/api/v0/logs?node_id=" + work.members(ctx)[0].ray_node_id
for page in ("/", "/nodes?view=summary", logs):
    tools.fetch(ctx.status().dashboard_url.rstrip("/") + page, ctx.token)
jobs = JobSubmissionClient()
job = jobs.submit_job(entrypoint=f'{{sys.executable}} -c "{{tools.JOB}}"', entrypoint_num_cpus=0.5)  # not on the head
client = "import ray; ray.init(%r, runtime_env=dict(env_vars=dict(A='b'))); ray.get(ray.put(1))" % client_address
subprocess.run([sys.executable, "-c", client], check=True, timeout=120)
wait_for(lambda: jobs.get_job_status(job).is_terminal())
assert "JOB SEES" in jobs.get_job_logs(job)

def call_out():
    import urllib.request
    return urllib.request.urlopen({control!r}).status

say("control", *work.on_every_node(ctx, call_out, runtime_env=dict(env_vars=dict(B="c"))))
ctx.stop()
"""


@pytest.fixture
def proxy():
    """Gives the variables that lead to it, and the first line of each request."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode(errors="replace").strip())
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.0 204 No Content\r\n\r\n")

    with socketserver.ThreadingTCPServer((DRIVER_IP, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield dict.fromkeys(PROXY_VARIABLES, f"http://{DRIVER_IP}:{server.server_address[1]}"), requests
        server.shutdown()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="on demand"),
        pytest.param({"fast_start": False}, id="ray start"),
        pytest.param({"include_webui": True}, id="dashboard"),
        pytest.param({"fast_start": False, "include_webui": True}, id="ray start, dashboard"),
    ],
)
def test_only_the_users_own_call_reaches_a_proxy(sc, proxy, settings):
    variables, requests = proxy
    variables |= {"no_proxy": "", "NO_PROXY": "", "RAY_USAGE_STATS_ENABLED": "1"}
    body = USE_EVERY_TOOL.format(settings=settings | {"env": variables}, control=CONTROL)
    with driver(sc, body, **variables) as program:
        assert program.expect("SAY control", 180) == "204"
        assert program.wait() == 0
    assert requests == [f"GET {CONTROL} HTTP/1.1"]

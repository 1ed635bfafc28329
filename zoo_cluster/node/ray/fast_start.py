"""The fast start: the Ray runner builds the node without `ray start`, and without the helpers that nobody asked for.

`ray start` imports Ray's whole command line, sleeps between its steps, and starts helpers that each import Ray again.
Here Ray's own `Node` still makes the command lines, and patches change what becomes of them: workers come from the fork
server, a thread streams the logs, and the runtime-env agent and the dashboard start at their first call. With
`dashboard` the raylet keeps its dashboard agent, and waits for it, or the first tasks' metrics would be lost.

The patches are `patches.FAST_START`, which the caller checks first. They stay for good, because the runner serves one
start. Names that exist do not prove that they work as before, so on a newer Ray the node must also pass a trial.
`public_start.py` is the way without all this.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...wire import network
from .. import fork_request
from . import log_stream, patches, public_start, runtime_env
from .options import TRIAL_NAMESPACE, Options, arguments, dashboard_agent_command, flags_of, split_command

OnStep = Callable[[str], None]
OnLaunch = Callable[[int, str], None]  # a pid, and Ray's name for that kind of process

FIRST_POLL_INTERVAL_S = 0.005
MAX_POLL_INTERVAL_S = 0.25
POLL_BACKOFF = 1.2
SHORTENED_SLEEP_S = 0.02
GCS_TIMEOUT_S = 30

# Options of `ray start` that have another name in RayParams.
_PARAM_NAMES = {
    "address": "gcs_address",
    "port": "gcs_server_port",
    "dashboard-agent-grpc-port": "metrics_agent_port",
    "system-config": "_system_config",
}
# Options that go to RayParams as they are. Any other needs the code of `ray start`.
_DIRECT_OPTIONS = {
    *_PARAM_NAMES,
    *("head", "node-ip-address", "num-cpus", "num-gpus", "memory", "object-store-memory", "resources", "temp-dir"),
    *("object-spilling-directory", "min-worker-port", "max-worker-port", "worker-port-list", "node-manager-port"),
    *("object-manager-port", "runtime-env-agent-port", "dashboard-agent-listen-port", "metrics-export-port"),
    *("no-monitor", "include-dashboard", "dashboard-host", "dashboard-port", "ray-client-server-port"),
    "plasma-directory",
}
_NO_AGENT = " "  # the raylet refuses an empty command, and starts nothing for one without words
_METRICS_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME")
_PORT_NOT_IN_USE = -1

TRIAL_TASKS_TIMEOUT_S = 25  # for connecting too: a raylet keeps a driver waiting until its first workers are up
_RUN_TRIAL = f"import sys;del sys.path[0];from {__name__} import trial_main;trial_main(*sys.argv[1:])"


def start(options: Options, node_dir: str, dashboard: bool, on_step: OnStep, on_launch: OnLaunch) -> list[str]:
    """Returns when the raylet has registered, with the command that Ray had meant for it.

    Threads of this process then stand in for Ray's helpers.
    """
    raylet_command = _patch_process_launch(node_dir, dashboard, on_step, on_launch)
    _patch_waits(on_step)
    nodes_to_monitor = _patch_log_monitor()
    _patch_out_dashboard(keeps_agent=dashboard)
    if not dashboard and _has_port_files():  # with a port, the daemons would call the absent agent and complain
        options = options | {"dashboard-agent-grpc-port": 0, "metrics-export-port": 0}
    public_start.adjust_daemon_environments(node_dir)
    if options.keys() <= _DIRECT_OPTIONS:
        _construct_node(options, dashboard)
    else:
        _run_ray_start_in_process(options)
    for node in nodes_to_monitor:
        log_stream.start(node)
    return raylet_command


def _construct_node(options: Options, dashboard: bool) -> None:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    params = {_PARAM_NAMES.get(name, name.replace("-", "_")): value for name, value in options.items()}
    is_head = params.pop("head", False)
    params["include_dashboard"] = dashboard
    params["node_name"] = options["node-ip-address"]
    Node(RayParams(**params), head=is_head, shutdown_at_exit=False, spawn_reaper=False)


def _run_ray_start_in_process(options: Options) -> None:
    from ray.scripts.scripts import start as ray_start

    os.environ.update(public_start.hook_environment(options))
    ray_start.main([*arguments(options), "--disable-usage-stats"], standalone_mode=False)


def _patch_process_launch(node_dir: str, dashboard: bool, on_step: OnStep, on_launch: OnLaunch) -> list[str]:
    """Makes every daemon die with this process, and gives the raylet our workers and agents.

    Returns a list that receives the raylet's unchanged command.
    """
    from ray._private import services

    start_ray_process = services.start_ray_process
    raylet_command: list[str] = []

    def start_process(command: list[str], process_type: str, **keywords: Any) -> Any:
        if process_type == "raylet":
            raylet_command.extend(command)
            command = _slim_raylet_command(command, node_dir, dashboard)
            on_step("raylet launched")
        keywords["fate_share"] = True
        started = start_ray_process(command, process_type, **keywords)
        on_launch(started.process.pid, process_type)
        return started

    services.start_ray_process = start_process
    return raylet_command


def _patch_waits(on_step: OnStep) -> None:
    """Replaces Ray's sleeps between the steps of a start with quick polls."""
    import ray._private.node as node_module
    from ray._private import services

    start_gcs_server = node_module.Node.start_gcs_server
    get_node = services.get_node

    def start_gcs_and_wait(node: Any) -> None:
        start_gcs_server(node)
        _wait_for_gcs(node.gcs_address, node.all_processes["gcs_server"][0].process)
        on_step("GCS up")

    def get_node_when_registered(address: str, node_id: str) -> Any:
        _wait_for_raylet(address, node_id)
        on_step("raylet registered")
        return get_node(address, node_id)

    def sleep(seconds: float) -> None:
        time.sleep(SHORTENED_SLEEP_S if seconds < 1 else seconds)

    node_module.Node.start_gcs_server = start_gcs_and_wait
    services.get_node = get_node_when_registered
    node_module.time = types.SimpleNamespace(**{**vars(time), "sleep": sleep})


def _patch_log_monitor() -> list[Any]:
    """Keeps Ray from starting a log monitor process. Returns a list that gathers the nodes that wanted one."""
    from ray._private.node import Node

    nodes: list[Any] = []
    Node.start_log_monitor = lambda node: nodes.append(node)
    return nodes


def _patch_out_dashboard(keeps_agent: bool) -> None:
    from ray._private import utils
    from ray._private.node import Node

    def start_no_api_server(node: Any, **_: object) -> None:
        node._webui_url = ""

    Node.start_api_server = start_no_api_server
    # The real one imports them all. With an error the agent would be a minimal one.
    utils.get_dashboard_dependency_error = lambda: None if keeps_agent else ImportError("not needed")


def _has_port_files() -> bool:
    """Returns whether the raylet waits for its agents to write their ports into files."""
    import ray

    return hasattr(ray._raylet, "persist_port")


def _slim_raylet_command(command: list[str], node_dir: str, dashboard: bool) -> list[str]:
    """Returns a command for a raylet that gets its workers from the fork server, and starts no needless agent."""
    flags = flags_of(command)
    fork_server = os.path.join(node_dir, fork_request.SOCKET_NAME)
    client_script = os.path.join(node_dir, fork_request.CLIENT_SCRIPT_NAME)
    python = subprocess.list2cmdline([sys.executable])
    fork_client = subprocess.list2cmdline([sys.executable, "-IS", client_script, fork_server])
    changes = {
        "--python_worker_command": fork_client + flags["--python_worker_command"][len(python) :],
        "--runtime_env_agent_command": _NO_AGENT,
        "--num_prestart_python_workers": "0",  # a later fork is quick, and has more preloaded
    }
    if not dashboard:
        changes["--dashboard_agent_command"] = _NO_AGENT
    if _has_port_files():
        _write_port_files(flags, dashboard)
    _hold_runtime_env_port(flags, fork_server)
    slim_command = []
    for word in command:
        name = word.partition("=")[0]
        slim_command.append(f"{name}={changes[name]}" if name in changes else word)
    return slim_command


def _write_port_files(flags: dict[str, str], dashboard: bool) -> None:
    """Writes the files of the agents that the raylet does not start."""
    import ray

    ports = {"RUNTIME_ENV_AGENT_PORT_NAME": int(flags["--runtime_env_agent_port"])}
    if not dashboard:
        ports |= dict.fromkeys(_METRICS_PORTS, _PORT_NOT_IN_USE)
        # A submitted job records this port as the place to ask for its output.
        ports["DASHBOARD_AGENT_LISTEN_PORT_NAME"] = int(flags_of(dashboard_agent_command(flags))["--listen-port"])
    for name, port in ports.items():
        ray._raylet.persist_port(flags["--session_dir"], flags["--node_id"], getattr(ray._raylet, name), port)


def _hold_runtime_env_port(flags: dict[str, str], fork_server: str) -> None:
    ip = flags["--node_ip_address"]
    port = int(flags["--runtime_env_agent_port"])
    listener = socket.create_server((ip, port), family=network.family(ip))
    command = split_command(flags["--runtime_env_agent_command"])
    threading.Thread(
        target=runtime_env.start_agent_on_demand, args=[listener, fork_server, command], daemon=True
    ).start()


def _wait_for_gcs(address: str, process: "subprocess.Popen[bytes]") -> None:
    """Waits for the GCS's port. Ray's client would back off for a second after its first refused connection."""
    while process.poll() is None:
        if network.is_listening(*network.split(address)):
            return
        time.sleep(FIRST_POLL_INTERVAL_S)
    raise RuntimeError(f"the GCS exited with status {process.returncode}")


def _wait_for_raylet(address: str, node_id: str) -> None:
    """Waits until the GCS knows the raylet. Ray would ask once, and then sleep for a second."""
    import ray
    from ray.core.generated import gcs_service_pb2

    with suppress(AttributeError, TypeError):  # older releases have waited by now
        selector = gcs_service_pb2.GetAllNodeInfoRequest.NodeSelector(node_id=bytes.fromhex(node_id))
        client = ray._raylet.GcsClient(address=address)
        interval_s = FIRST_POLL_INTERVAL_S
        while not client.get_all_node_info(timeout=GCS_TIMEOUT_S, node_selectors=[selector]):
            interval_s = min(MAX_POLL_INTERVAL_S, interval_s * POLL_BACKOFF)
            time.sleep(interval_s)


# The trial.


def run_trial(options: Options, gcs_address: str, ray_node_id: str) -> None:
    """Raises unless this node runs tasks: a raylet may come up although its forked workers or its agent cannot.

    The tasks come from a driver of its own, which leaves with them.
    """
    arguments = [gcs_address, options["node-ip-address"], options["temp-dir"], ray_node_id]
    try:
        command = [sys.executable, "-c", _RUN_TRIAL, *arguments]
        finished = subprocess.run(command, stderr=subprocess.PIPE, timeout=TRIAL_TASKS_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"a trial task did not run within {TRIAL_TASKS_TIMEOUT_S} s") from None
    if finished.returncode:
        output = finished.stderr.decode(errors="replace").strip()
        print(output, file=sys.stderr, flush=True)
        last_line = output.rpartition("\n")[2]
        raise RuntimeError(f"a trial task did not run ({last_line})")


def trial_main(gcs_address: str, ip: str, temp_dir: str, ray_node_id: str) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    own_node = {"_node_ip_address": ip, "_temp_dir": temp_dir} if patches.NODE_KEYWORDS.available() else {}
    ray.init(gcs_address, namespace=TRIAL_NAMESPACE, log_to_driver=False, **own_node)
    here = NodeAffinitySchedulingStrategy(ray_node_id, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=here)(lambda: None)
    with_runtime_env = task.options(runtime_env={"env_vars": {"ZOO_CLUSTER_TRIAL": "1"}})
    ray.get([task.remote(), with_runtime_env.remote()])
    os._exit(0)  # Ray's own exit sleeps

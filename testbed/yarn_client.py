"""What tests ask of the YARN that `testbed/yarn` starts. Works only inside that lab."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

_APPS = "http://driver:8088/ws/v1/cluster/apps"
_NODES = ("http://driver:8042/ws/v1/node", "http://driver:8043/ws/v1/node")
_USAGE = re.compile(r"for container-id (container_\w+): ([\d.]+) ([KMGT]?)B of [\d.]+ \w+ physical memory used")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

# A proxy named in the environment cannot be reached from the lab.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def application_state(app_id: str) -> str:
    """YARN's word for it, such as ACCEPTED, RUNNING, FINISHED, FAILED or KILLED."""
    return _call(f"{_APPS}/{app_id}/state")["state"]


def kill_application(app_id: str) -> None:
    """Runs `yarn application -kill`, whose script PySpark lacks. The containers may outlive this call by a moment."""
    class_path = f"{os.environ['SPARK_HOME']}/jars/*:{os.environ['HADOOP_CONF_DIR']}"
    java = ["java", *os.environ.get("SPARK_SUBMIT_OPTS", "").split(), "-cp", class_path]
    command = [*java, "org.apache.hadoop.yarn.client.cli.ApplicationCLI", "application", "-kill", app_id]
    subprocess.run(command, check=True, timeout=120)


def running_containers(app_id: str) -> list[str]:
    """The ids of its containers that the NodeManagers are running, oldest first: the first is the master's."""
    prefix = app_id.replace("application_", "container_") + "_"
    found = []
    for node in _NODES:
        containers = (_call(f"{node}/containers")["containers"] or {}).get("container", [])
        # A list of one comes as its only item.
        found += [containers] if isinstance(containers, dict) else containers
    return sorted(each["id"] for each in found if each["id"].startswith(prefix) and each["state"] == "RUNNING")


def counted_memory(app_id: str) -> dict[str, int]:
    """The bytes that YARN counts against each running container's limit.

    A figure is about a second old, and a container has none until it is first measured. YARN rounds to
    0.1 MiB below 1 GiB, and to 0.1 GiB above.
    """
    running = running_containers(app_id)
    counted = {}
    for log in _yarn_dir().glob("nm*.log"):
        for container, number, unit in _USAGE.findall(log.read_text(errors="replace")):
            if container in running:
                counted[container] = round(float(number) * _UNITS[unit])
    return counted


def container_logs(app_id: str) -> str:
    """The stdout and stderr of all its containers, running or not, each under a heading."""
    files = sorted(_yarn_dir().glob(f"nm*/logs/{app_id}/container_*/std*"), key=lambda path: path.parts[-2:])
    return "".join(f"==> {path.parent.name}/{path.name} <==\n{path.read_text(errors='replace')}\n" for path in files)


def newest_application() -> str:
    return max(path.name for path in _yarn_dir().glob("nm*/logs/application_*"))


def newest_logs() -> str:
    return container_logs(newest_application())


def _yarn_dir() -> Path:
    return Path(os.environ["LAB_YARN_DIR"])


def _call(url: str) -> dict:
    request = urllib.request.Request(url, headers={"Accept": "application/json"})
    with _opener.open(request, timeout=30) as response:
        return json.load(response)

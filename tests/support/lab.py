"""The lab's hosts and processes, as the driver's host sees them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from . import ROOT

INSIDE = "LAB_HOSTS" in os.environ
HOSTS = [f"host{n}" for n in range(1, int(os.environ.get("LAB_HOSTS", 0)) + 1)]
disturbed = set()  # Spark takes a while to use these hosts again
_SCENERY = (
    "org.apache.spark.",
    "org.apache.hadoop.",
    "pyspark.daemon",
    "sleep infinity",
    "run_host",
    "resource_tracker",
    "containerd-shim",
    "/pause -P",
)


def init_of(host):
    return os.getpid() if host == "driver" else int(Path(os.environ["LAB_LOGS"], f"{host}.pid").read_text())


def path_on(host, path):
    return Path(f"/proc/{init_of(host)}/root{path}")


def run_on(host, *command, **keywords):
    enter = ["nsenter", "-t", str(init_of(host)), "-m", "-u", "-n", "-p"]
    return subprocess.run([*enter, *command], check=True, capture_output=True, text=True, **keywords).stdout


def processes(host=None):
    """The living ones, with their command lines."""
    found, space = {}, host and os.readlink(f"/proc/{init_of(host)}/ns/pid")
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != "zombie" and (not host or os.readlink(f"/proc/{process.pid}/ns/pid") == space):
                found[psutil.Process(process.pid)] = " ".join(process.cmdline())
    return found


def pid_on_its_host(each):
    status = Path(f"/proc/{each.pid}/status").read_text()
    return int(status.split("NSpid:")[1].split("\n")[0].split()[-1])


def process(host, pid):
    """By the pid that it has on its own host."""
    for each in processes(host):
        with suppress(OSError):
            if pid_on_its_host(each) == int(pid):
                return each
    raise LookupError(f"no process {pid} on {host}")


def is_alive(each):
    with suppress(psutil.Error):
        return each.is_running() and each.status() != "zombie"
    return False


def tree(node):
    guard = process(node.host, node.guard_pid)
    return [guard, *guard.children(recursive=True)]


def daemon(node, name):
    return next(each for each in tree(node) if name_of(each) == name)


def controller_of(owner_pid):
    children = psutil.Process(owner_pid).children()
    return next(each for each in children if is_alive(each) and "zoo_cluster-controller" in " ".join(each.cmdline()))


def name_of(each):
    with suppress(psutil.Error):
        return each.name()


def executor(node):
    return next(each for each, line in processes(node.host).items() if f"--executor-id {node.executor} " in line)


def kill_spark_workers():
    """Spark's Python workers, but not the daemons that fork them."""
    for worker, line in processes().items():
        with suppress(psutil.NoSuchProcess):  # one that Spark does not use again may be ending
            if "pyspark.daemon" in line and name_of(worker.parent()) != "java":
                worker.kill()


def folders(hosts=None):
    found = []
    for host in hosts or ["driver", *HOSTS]:
        with suppress(OSError):
            found += path_on(host, "/tmp").glob("zoo-??????????")
            found += path_on(host, "/tmp").glob("spark-*/*/*/zoo-*")
    return set(found)


def stored_blocks(hosts=None):
    """The files in the nodes' block stores."""
    found = []
    for host in hosts or ["driver", *HOSTS]:
        with suppress(OSError):
            for node_dir in path_on(host, "/tmp").glob("zoo-??????????"):
                link = node_dir / "spill"
                folder = path_on(host, os.readlink(link)) if link.is_symlink() else link
                found += folder.glob("blocks/*")
    return found


def shm_used():
    used = 0
    for host in ["driver", *HOSTS]:
        with suppress(OSError):
            disk = os.statvfs(path_on(host, "/dev/shm"))
            used += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return used


class Baseline:
    """What was there before. All that comes later, and is not Spark's or the lab's own, counts as left behind."""

    def __init__(self):
        self.known = set(processes()) if INSIDE else set(psutil.Process().children(recursive=True))
        self.folders, self.shm = folders(), shm_used()

    def processes(self, host=None):
        ours = None if INSIDE else psutil.Process().children(recursive=True)
        return {
            each: line
            for each, line in processes(host).items()
            if each not in self.known and (INSIDE or each in ours) and not any(word in line for word in _SCENERY)
        }

    def left(self, host=None, but=()):
        found = [f"{each.pid}: {line[:200]}" for each, line in self.processes(host).items() if each not in but]
        if INSIDE:
            found += map(str, folders(host and [host]) - self.folders)
            found += ["shared memory"] * (not host and shm_used() > self.shm + 2**16)
        return found

    def await_nothing_left(self, timeout=15, **keywords):
        deadline = time.monotonic() + timeout
        while (left := self.left(**keywords)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, left


@contextmanager
def cut(host):
    disturbed.add(host)
    subprocess.run(["ip", "link", "set", f"veth{host[4:]}", "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"veth{host[4:]}", "up"], check=True)
        subprocess.run(["ip", "neigh", "flush", "all"], check=True)


@contextmanager
def powered_off(host):
    os.kill(init_of(host), signal.SIGKILL)
    try:
        yield
    finally:
        subprocess.run([ROOT / "testbed/lab", "--revive", host[4:]], check=True, stdout=subprocess.DEVNULL)


@contextmanager
def unplugged(host):
    """A power cut as peers behind a router see it: no FIN from the dying processes, and no "host unreachable"."""
    number = 10 + int(host[4:])
    entry = [f"10.77.0.{number}", "lladdr", f"02:00:00:77:00:{number:02x}", "nud", "permanent", "dev"]
    devices = {"driver": "br0"} | {other: "eth0" for other in HOSTS if other != host}
    for peer, device in devices.items():
        run_on(peer, "ip", "neigh", "replace", *entry, device)
    try:
        with cut(host), powered_off(host):
            yield
    finally:
        for peer, device in devices.items():
            run_on(peer, "ip", "neigh", "delete", entry[0], "dev", device)


@contextmanager
def firewall(host, rules, hook="input"):
    table = f"table inet test {{\n chain one {{\n type filter hook {hook} priority 0;\n {rules}\n }}\n}}\n"
    run_on(host, "nft", "-f", "-", input=table)
    try:
        yield
    finally:
        run_on(host, "nft", "delete", "table", "inet", "test")

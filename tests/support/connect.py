"""A real Spark Connect server on one of the lab's hosts, and clients that have no Java."""

import os
import shutil
import socket
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from . import ROOT, apps, lab, wait_for
from .drivers import Program

HOST = "host1"
PORT = 15002
_CLIENT = f"""
import os, shutil, time, warnings
warnings.simplefilter("ignore", FutureWarning)
from pyspark.sql import SparkSession
from support import lab, wait_for, work
from zoo_cluster import RayContext
def say(*words): print("SAY", *words, flush=True)
assert shutil.which("java") is None
spark = SparkSession.builder.remote("sc://{HOST}:{PORT}").getOrCreate()
"""


def _listens():
    with socket.socket() as probe:
        return probe.connect_ex((HOST, PORT)) == 0


def server_process():
    servers = [each for each, line in lab.processes(HOST).items() if "SparkConnectServer" in line]
    return next((each for each in servers if lab.name_of(each) == "java"), None)


@contextmanager
def server(python=sys.executable, **conf):
    """Dots in the names of properties are double underscores."""
    apps.stop()
    conf = {**apps.COMMON, **{name.replace("__", "."): value for name, value in conf.items()}}
    command = ["nsenter", "-t", str(lab.init_of(HOST)), "-m", "-u", "-n", "-p", "spark-submit"]
    command += ["--master", os.environ["LAB_MASTER"], "--class"]
    command += ["org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [word for name, value in conf.items() for word in ("--conf", f"{name}={value}")]
    with Program([*command, "spark-internal"], os.environ | {"PYSPARK_PYTHON": python}) as program:
        try:
            wait_for(_listens, 120)
            yield program
        finally:
            if process := server_process():
                process.kill()
            wait_for(lambda: not any("ExecutorBackend" in line for line in lab.processes().values()))


def _path_without_java():
    shells = Path(os.environ["LAB_LOGS"], "shells")
    if not shells.exists():
        shells.mkdir()
        for name in ("sh", "bash"):
            (shells / name).symlink_to(shutil.which(name))
    return f"{os.path.dirname(sys.executable)}:{shells}"


def client(body):
    env = {name: value for name, value in os.environ.items() if name not in ("JAVA_HOME", "SPARK_HOME")}
    env |= {"PATH": _path_without_java(), "PYTHONPATH": str(ROOT / "tests")}
    return Program([sys.executable, "-c", _CLIENT + textwrap.dedent(body)], env)

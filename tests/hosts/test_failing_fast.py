"""Each start fails with its cause long before start_timeout, which is 90 s here, and leaves nothing."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import BARE_PYTHON, apps, lab, work

from zoo_cluster import ConfigError, StartupError

slow = pytest.mark.slow


@pytest.fixture
def refused(start, baseline):
    def refused(said, error=StartupError, **settings):
        with pytest.raises(error, match=said) as raised:
            start(**settings)
        assert "start_timeout" not in str(raised.value)
        baseline.await_nothing_left()  # a slower host's node may only be starting

    return refused


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"num_ray_nodes": 5}, "can hold at most 4.*Lower num_ray_nodes"),
        ({"ray_node_cpu_cores": 3}, "an executor has 2 cores.*spark.executor.cores"),
        ({"ray_node_gpus": 1}, "an executor has 0 GPUs"),
        ({"object_store_memory": "900g"}, r"on host\d.*/dev/shm has \d+ MiB free. Lower object_store_memory"),
        ({"temp_dir": "/proc/nowhere"}, "/proc/nowhere is not writable.*Set temp_dir"),
        ({"pre_hook": "echo no licence; exit 3"}, r"(?s)on host\d.*pre_hook failed.*status 3.*no licence"),
        pytest.param({"pre_hook": ["sleep", "600"], "hook_timeout": 1}, "longer than hook_timeout", marks=slow),
        pytest.param({"extra_params": {"plasma-directory": "/nowhere"}}, r"(?s)cannot start.*/nowhere", marks=slow),
    ],
)
def test_settings_that_cannot_work(refused, settings, said):
    refused(said, **settings)


def test_an_unknown_option_of_ray_start(refused):
    refused("no option 'num-cpu'. Did you mean num-cpus", ConfigError, extra_params={"num-cpu": 1})


def test_a_taken_redis_port_and_then_a_free_one(refused, start):
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        refused(f"on driver.*redis_port {port} is taken", head="driver", redis_port=port)
    assert start(redis_port=port).redis_address.endswith(f":{port}")


def test_a_full_temp_folder(refused):
    lab.run_on("host2", "sh", "-c", "mkdir -p /tmp/small && mount -t tmpfs -o size=1m none /tmp/small")
    try:
        refused("on host2.*/tmp/small is full", temp_dir="/tmp/small")
    finally:
        lab.run_on("host2", "umount", "/tmp/small")
        shutil.rmtree("/tmp/small", ignore_errors=True)


@slow
@pytest.mark.parametrize(
    ("hook", "rule", "said"),
    [
        ("output", "ip daddr 10.77.0.1 tcp dport 21000-21999 drop", "on host2 cannot reach the driver.*port_range"),
        ("input", "tcp dport 21000-21999 drop", "on host2.*the driver cannot reach it.*port_range"),
    ],
)
def test_a_firewall_in_either_direction(refused, hook, rule, said):
    with lab.firewall("host2", rule, hook):
        refused(said, port_range="21000:21999")


@pytest.fixture
def executors_python(request):
    """A folder that all hosts see, for a wrapper that stands in for their Python."""
    folder = Path(os.environ["LAB_LOGS"], request.node.name.partition("[")[0] + os.urandom(3).hex())
    folder.mkdir()

    def use(script):
        (folder / "python").write_text(f'#!/bin/bash\n{script} "$@"\n')
        (folder / "python").chmod(0o755)
        return str(folder / "python")

    use.folder = folder
    return use


@slow
@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("-v 3000000", "address-space limit is 2.9 GiB.*spark.executor.pyspark.memory"),
        ("-n 200", "open-file limit is 200.*ulimit -n"),
        ("-u 100", "thread limit.*ulimit -u"),
    ],
)
def test_a_limit_that_is_too_low(sc, refused, executors_python, monkeypatch, limit, said):
    monkeypatch.setattr(sc, "pythonExec", executors_python(f"ulimit {limit}; exec {BARE_PYTHON}"))
    refused(rf"on host\d.*{said}")


@slow
@pytest.mark.parametrize("version", [None, "2.50.0"])
def test_no_ray_or_another_ray_with_environment_executor(sc, refused, executors_python, monkeypatch, version):
    venv = executors_python.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    if version:
        (package := next(venv.glob("lib/*/site-packages")) / "ray").mkdir()
        (package / "__init__.py").touch()
        (package / "_version.py").write_text(f'version = "{version}"\n')
    monkeypatch.setattr(sc, "pythonExec", str(venv / "bin/python"))
    refused(
        rf"on host\d.*({'its Ray is 2.50.0' if version else 'Ray is not installed'}).*Install ray==",
        environment="executor",
    )


@slow
def test_another_minor_version_of_python(sc, refused, monkeypatch):
    monkeypatch.setattr(sc, "pythonVer", "3.9")  # the driver claims it, so that no second Python is needed
    refused(r"failed on 10.77.0.1\d.*3.9.*Set PYSPARK_PYTHON")


@slow
def test_doctor_finds_the_host_with_a_problem_without_starting_ray():
    apps.stop()
    command = ["zoo-cluster", "doctor", "--master", os.environ["LAB_MASTER"], "--port-range", "21000:21999"]
    with lab.firewall("host2", "tcp dport 21000-21999 reject"):
        ended = subprocess.run(command, capture_output=True, text=True)
    lines = sorted(line for line in ended.stdout.splitlines() if "executor" in line)
    assert ended.returncode == 1
    assert [line.split()[0] for line in lines] == ["PROBLEM", "ok"]
    assert "on host2: the driver cannot reach it" in lines[0]
    assert "on host1: a node gets 2 CPUs" in lines[1]
    assert lines[1].endswith("It runs the executor's libraries")


@slow
@pytest.mark.parametrize("kind", ["pex", "packed venv"])
def test_other_kinds_of_environment_work(sc, start, executors_python, monkeypatch, kind):
    folder, bare = executors_python.folder, str(Path(BARE_PYTHON).parents[1])
    if kind == "pex":
        command = [
            sys.executable,
            "-m",
            "pex",
            "--venv-repository",
            bare,
            "ray",
            "--no-compress",
            "-o",
            folder / "env.pex",
        ]
        subprocess.run(command, check=True, env={**os.environ, "PEX_ROOT": str(folder / "build")})
        python = executors_python(
            f"PEX_ROOT={folder}/root PEX_EXTRA_SYS_PATH=$PYTHONPATH "
            f"exec {os.path.realpath(sys.executable)} {folder}/env.pex"
        )
    else:
        subprocess.run(["venv-pack", "-q", "-p", bare, "-o", folder / "env.tar"], check=True)
        shutil.unpack_archive(
            folder / "env.tar",
            folder / "with space",
            **({"filter": "fully_trusted"} if sys.version_info >= (3, 12) else {}),
        )
        python = str(folder / "with space/bin/python")
    monkeypatch.setattr(sc, "pythonExec", python)
    ctx = start()
    for options in ({}, {"runtime_env": {"env_vars": {"A": "b"}}}):
        places = work.on_every_node(ctx, lambda: sys.modules["ray"].__file__, **options)
        assert [place.startswith(str(folder)) for place in places] == [True, True]
    ctx.stop()

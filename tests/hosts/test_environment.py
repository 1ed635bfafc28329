"""Libraries follow the driver, to executors that have only Python and see none of its files, and to others."""

import importlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from pyspark.sql import SparkSession
from support import lab, printed, wait_for, work
from support.drivers import driver
from support.libraries import install, wheel

from zoo_cluster import ClusterError, StartupError

pytestmark = pytest.mark.slow
on_empty = pytest.mark.spark(python="empty")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of the driver's libraries, on a disk that only the driver has."""
    monkeypatch.syspath_prepend(install(tmp_path / "site", "unused"))
    return tmp_path / "site"


@pytest.fixture
def shared():
    """A folder that every host sees."""
    with tempfile.TemporaryDirectory(dir=os.environ["LAB_LOGS"]) as folder:
        yield Path(folder)


@pytest.fixture
def executors_site(sc, shared, monkeypatch):
    monkeypatch.setitem(sc.environment, "PYTHONPATH", str(shared))
    return shared


def version_in_a_task(name, **options):
    return ray.get(ray.remote(lambda: __import__(name).VERSION).options(**options).remote(), timeout=120)


def depots(hosts=lab.HOSTS):
    return [folder / "depot" for folder in lab.folders(hosts) if folder.name.endswith("-depot")]


@on_empty
@pytest.mark.spark35
@pytest.mark.corner
def test_empty_executors_get_what_tasks_import_and_nothing_else(sc, start, site, shared, baseline):
    install(site, "model", requires=["needed>=1"])
    install(site, "needed")
    ctx = start()

    def look():
        import importlib.metadata
        import importlib.util

        import model

        child = subprocess.check_output([sys.executable, "-c", "import needed; print(needed.VERSION, end='')"])
        is_offered = bool(importlib.util.find_spec("unused")), importlib.metadata.version("unused")
        return os.path.exists(f"{drivers_prefix}/pyvenv.cfg"), model.VERSION, child, is_offered

    drivers_prefix = sys.prefix
    assert work.on_every_node(ctx, look) == [(False, "1.0", b"1.0", (True, "1.0"))] * 2
    wait_for(lambda: all({"ray", "model", "needed"} <= node.libraries.copied.keys() for node in work.members(ctx)))
    for node in work.members(ctx):
        assert node.libraries.environment == "driver"
        assert not {"unused", "numpy", "pyarrow", "pandas", "pyspark"} & node.libraries.copied.keys()
    assert "Every node runs the driver's libraries; copied so far: ray " in str(ctx.status())
    folders = depots()
    assert [stat.S_IMODE(folder.parent.stat().st_mode) for folder in folders] == [0o700] * 2

    # An install, and an upgrade, reach the very function that has failed, while an actor lives on.
    actor = work.actor_on(work.members(ctx)[1])
    later = ray.remote(lambda: (__import__("later").VERSION, __import__("model").VERSION))
    with pytest.raises(ModuleNotFoundError, match="later"):
        ray.get(later.remote())
    shutil.rmtree(site / "model-1.0.dist-info")
    pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-index", "--disable-pip-version-check", "--target", site]
    subprocess.run([*pip, wheel(shared, "later"), wheel(shared, "model", "2.0")], check=True)
    assert ray.get(later.remote()) == ("1.0", "2.0")
    assert work.count(actor) == 2

    # pip finds the driver's libraries installed, and what it installs comes first.
    extra = wheel(shared, "extra", files={"extra.py": "from unused import VERSION"}, requires=["unused"])
    pip_env = {"pip": [str(extra), str(wheel(shared, "needed", "3.0"))], "env_vars": {"PIP_NO_INDEX": "1"}}
    assert [version_in_a_task(name, runtime_env=pip_env) for name in ("extra", "needed")] == ["1.0", "3.0"]
    child = ray.remote(lambda: subprocess.getoutput(f"{sys.executable} -c 'import needed; print(needed.VERSION)'"))
    assert ray.get(child.options(runtime_env=pip_env).remote()) == "3.0"
    ctx.stop()
    assert not [folder for folder in folders if folder.exists()]
    assert baseline.left() == []


@on_empty
def test_dataframes_move_on_empty_executors_also_without_a_node_and_in_a_second_cluster(sc, start, baseline):
    spark = SparkSession(sc)
    for nodes in (1, 2):
        ctx = start(num_ray_nodes=nodes)
        frame = spark.range(0, 40, numPartitions=4)
        if nodes == 1:
            doubled = ctx.map_batches(frame, lambda batch: {"id": batch["id"] * 2}, schema="id long")
            assert sorted(row.id for row in doubled.collect()) == list(range(0, 80, 2))
        else:
            frame = ctx.to_spark(ctx.from_spark(frame))
            copies = [file for depot in depots() for file in depot.glob("site-*/lib/*/*/pyarrow/__init__.py")]
            assert (len(copies), len({file.stat().st_ino for file in copies})) == (4, 2)
        ctx.stop()
        assert baseline.left() == []
    assert sorted(row.id for row in frame.collect()) == list(range(40))
    assert not any(sc.parallelize(range(4), 4).map(lambda _: bool(importlib.util.find_spec("pyarrow"))).collect())


@on_empty
def test_a_gpu_build_stays_and_a_library_that_needs_the_drivers_version_is_refused(start, site, executors_site):
    install(executors_site, "tensors", "2.4+cu121")
    install(site, "tensors", "2.5+cpu")
    install(executors_site, "plain", "1.0")
    install(site, "plain", "2.0")
    install(site, "vision", "0.20", requires=["tensors==2.5"])
    with pytest.warns(UserWarning, match=r"own versions of tensors 2.4\+cu121 \(the driver has 2.5\+cpu\)"):
        start(num_ray_nodes=1)
    assert (version_in_a_task("tensors"), version_in_a_task("plain")) == ("2.4+cu121", "2.0")
    with pytest.raises(ImportError, match=r"vision 0.20 requires tensors==2.5, and the executor's tensors is 2.4\+cu"):
        version_in_a_task("vision")


@pytest.mark.parametrize(("environment", "versions"), [("auto", "1 2"), ("driver", "2 2"), ("executor", "1 none")])
@pytest.mark.filterwarnings("ignore:Some executors keep their own versions")
def test_the_setting_decides_for_an_executor_that_has_ray(start, site, executors_site, environment, versions):
    install(executors_site, "both", "1")
    install(site, "both", "2")
    install(site, "lacking", "2")
    ctx = start(num_ray_nodes=1, environment=environment)
    read = ray.remote(lambda name: __import__(name).VERSION if importlib.util.find_spec(name) else "none")
    assert " ".join(ray.get([read.remote("both"), read.remote("lacking")])) == versions
    (libraries,) = (node.libraries for node in work.members(ctx))
    assert libraries.environment == ("driver" if environment == "driver" else "executor")
    assert ("ray" in libraries.copied) == (environment == "driver")
    assert libraries.differing.get("both") == ("1" if environment == "auto" else None)


def test_an_upgrade_also_replaces_a_library_that_was_preloaded(start, site, capfd):
    install(site, "model", "1.0")
    start(num_ray_nodes=1, preload=["model"])
    wait_for(lambda: ray.get(ray.remote(max_calls=1)(lambda: "model" in sys.modules).remote()))
    shutil.rmtree(site / "model-1.0.dist-info")
    install(site, "model", "2.00")
    assert version_in_a_task("model") == "2.00"
    wait_for(lambda: "because the driver has upgraded model" in printed())


@on_empty
def test_another_cpu_type_is_named_at_the_start(sc, start, executors_site):
    """The executors' Python is told another type, so that no second machine is needed."""
    fake = "import os; real = os.uname(); os.uname = lambda: type(real)((*real[:4], 'riscv64'))"
    (executors_site / "sitecustomize.py").write_text(fake)
    with pytest.raises(StartupError, match="ray cannot be imported on host.*this CPU is riscv64. Install ray on the"):
        start()


def test_a_full_disk_fails_the_import_with_its_name_and_a_later_node_gets_a_copy_too(start, site):
    install(site, "large", files={"large.py": "VERSION = 'whole'", "weights.bin": bytes(30 * 2**20)})
    ctx = start(num_ray_nodes=1)
    (node,) = work.members(ctx)
    (depot,) = (f"/tmp/{folder.parent.name.removesuffix('-depot')}/depot" for folder in depots([node.host]))
    # The same files, on a disk with room for 20 MB more.
    small = f"mkdir /tmp/small; mount -t tmpfs -o size=20m tmpfs /tmp/small; cd /tmp/small; mkdir up work; cd {depot}"
    overlay = "mount -t overlay overlay -o lowerdir=$(pwd -P),upperdir=/tmp/small/up,workdir=/tmp/small/work $(pwd -P)"
    lab.run_on(node.host, "sh", "-ec", f"{small}; {overlay}")
    try:
        with pytest.raises(
            ClusterError, match=f"large cannot be copied to {node.host}, because the disk of .* is full"
        ):
            version_in_a_task("large")
    finally:
        lab.run_on(node.host, "sh", "-ec", f"umount -l {depot}/; umount -l /tmp/small; rmdir /tmp/small")
    assert version_in_a_task("large") == "whole"
    ctx.scale(2)
    ctx.wait_for_nodes(2)
    assert work.on_every_node(ctx, lambda: __import__("large").VERSION) == ["whole"] * 2


@on_empty
def test_a_killed_driver_leaves_no_copy_and_no_keeper(sc, baseline):
    body = """
    from pyspark.sql import SparkSession
    ctx = RayContext(sc, num_ray_nodes=1); ctx.init()
    say("rows", ctx.from_spark(SparkSession(sc).range(0, 8, numPartitions=4)).count()); time.sleep(600)
    """
    with driver(sc, body) as program:
        assert program.expect("SAY rows") == "8"
        wait_for(lambda: len(depots()) == 3)
    baseline.await_nothing_left(60)

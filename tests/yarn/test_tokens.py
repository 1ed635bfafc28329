"""Jobs that outlive Hadoop's tokens. The test bed gives those a life of 200 s."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yarn_client
from support import need

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]
LIFE_S = 200
TRAINING = f"""
import os, pathlib, tempfile, threading, time, ray
from pyspark import SparkContext
from ray import train
from support import lab, storage, work
from zoo_cluster import RayContext
sc = SparkContext()
sc.setLogLevel("ERROR")
began = time.time()

def loop():
    checkpoint, step = train.get_checkpoint(), 0
    if checkpoint:
        with checkpoint.as_directory() as folder:
            step = int(pathlib.Path(folder, "step").read_text())
    resumed_at = step
    while time.time() < began + {3 * LIFE_S} or step < resumed_at + 2:
        time.sleep(15)  # a connection to the NameNode outlives its token, unless it is idle for 10 s
        step += 1
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            train.report({{"resumed_at": resumed_at}}, checkpoint=train.Checkpoint.from_directory(folder))

def list_as_another_library():
    \"\"\"A new JVM with nothing but HADOOP_TOKEN_FILE_LOCATION.\"\"\"
    import subprocess
    java = ["java", "-Djava.security.krb5.conf={os.environ.get("KRB5_CONFIG")}", "org.apache.hadoop.fs.FsShell"]
    return subprocess.run([*java, "-ls", "/user"], capture_output=True).returncode

with RayContext(sc, storage="hdfs:///user/analyst/long") as ctx:
    victim = work.members(ctx)[1]
    kill = lambda: os.killpg(os.getpgid(lab.executor(victim).pid), 9)
    threading.Timer({2.3 * LIFE_S} - (time.time() - began), kill).start()
    config = train.RunConfig(**ctx.storage, failure_config=train.FailureConfig(max_failures=1))
    spread = train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    result = storage.data_parallel_trainer()(loop, scaling_config=spread, run_config=config).fit()
    replaced = victim.executor not in [node.executor for node in work.members(ctx)]
    statuses = work.on_every_node(ctx, list_as_another_library)
    print("SAY", replaced, result.metrics["resumed_at"] > 20, statuses, flush=True)
"""


@pytest.fixture(autouse=True)
def needs_short_tokens():
    need(os.environ.get("LAB_TOKEN_LIFE_S") == str(LIFE_S), "needs short-lived tokens: run scripts/test secure")


@pytest.mark.parametrize(("mode", "has_keytab"), [("client", True), ("cluster", True), ("client", False)])
def test_training_runs_for_three_lifetimes_and_loses_an_executor_in_the_last(submit, mode, has_keytab):
    keytab = Path(os.environ["LAB_HDFS_DIR"], "analyst.keytab")
    options = ("--principal", "analyst@LAB", "--keytab", str(keytab)) if has_keytab else ()
    roomy = {"spark__driver__memoryOverhead": "4g", "spark__executor__memoryOverhead": "3g"}
    with submit(TRAINING, *options, mode=mode, spark__pyspark__python=sys.executable, **roomy) as program:
        status = program.wait(1200)
        output = program.output + yarn_client.newest_logs()
    assert "SAY True True [0, 0]" in output, output[-8000:]
    assert status == 0


def test_an_expired_ticket_is_named_and_a_new_one_mends_it(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("KRB5CCNAME", f"FILE:{tmp_path}/ticket")
    kinit = ["kinit", "-kt", f"{os.environ['LAB_HDFS_DIR']}/analyst.keytab", "analyst"]
    subprocess.run([*kinit, "-l", "90s"], check=True)
    job = """
import os, time, ray
from pyspark import SparkContext
from support import wait_for
from zoo_cluster import RayContext
with RayContext(SparkContext()) as ctx:
    filesystem, path = ctx.filesystem("hdfs:///user")
    look = lambda: ray.get(ray.remote(lambda: filesystem.get_file_info(path).type.name).remote())
    try:
        while True:
            print("SAY seen", look(), flush=True)
            time.sleep(15)
    except PermissionError as error:
        print("SAY error", error.cause, flush=True)
    wait_for(lambda: os.path.exists("renewed"))
    print("SAY again", look(), flush=True)
"""
    with submit(job, spark__pyspark__python=sys.executable, spark__executor__instances=1) as program:
        assert program.expect("SAY seen", 200) == "Directory"
        assert "Kerberos ticket has expired" in program.expect("SAY error", 400)
        subprocess.run(kinit, check=True)
        (tmp_path / "renewed").touch()  # spark-submit passes no input on
        assert program.expect("SAY again") == "Directory"
        assert program.wait() == 0

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import ROOT, apps, pods, wait_for


@pytest.fixture
def sc(request):
    """An application in client mode, with the template. In the `spark` marker, None takes a property out."""
    marker = request.node.get_closest_marker("spark")
    changes = {name.replace("__", "."): value for name, value in (marker.kwargs if marker else {}).items()}
    conf = pods.template() | {"spark.driver.host": "10.77.0.1"} | changes
    conf = {name: value for name, value in conf.items() if value is not None}
    sc = apps.get(pods.master(), **conf)
    wait_for(lambda: len(apps.hosts_of(sc)) >= int(conf.get("spark.executor.instances", 0)))
    return sc


@pytest.fixture
def submit(baseline):
    """Submits a script's text in cluster mode, with the template. Yields a Program that follows the driver's log."""
    from support.drivers import Program

    apps.stop()
    wait_for(lambda: not pods.with_role("executor"))
    app = Path(os.environ["LAB_KUBERNETES_DIR"], "app")
    shutil.copytree(ROOT / "tests/support", app / "support", dirs_exist_ok=True)

    @contextmanager
    def submit(script, **changes):
        (app / "job.py").write_text(script)
        conf = pods.template() | {name.replace("__", "."): value for name, value in changes.items()}
        conf["spark.pyspark.python"] = f"{sys.base_prefix}/bin/python3"  # without Ray, as in Spark's own image
        conf["spark.pyspark.driver.python"] = sys.executable
        conf["spark.kubernetes.submission.waitAppCompletion"] = "false"
        command = ["spark-submit", "--master", pods.master(), "--deploy-mode", "cluster"]
        command += ["--properties-file", ROOT / "conf/kubernetes.conf"]
        command += [f"--conf={name}={value}" for name, value in conf.items()]
        try:
            with Program([*command, "local:///app/job.py"]) as submission:
                assert submission.wait() == 0
            wait_for(lambda: pods.with_role("driver")[0]["status"]["phase"] != "Pending")
            with Program(["kubectl", "logs", "--follow", pods.name_of(pods.with_role("driver")[0])]) as log:
                yield log
        finally:
            pods.kubectl("delete", "statefulsets,deployments,pods", "--all", "--grace-period=1")

    return submit

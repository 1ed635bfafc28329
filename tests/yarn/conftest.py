import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BARE_PYTHON, ROOT


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """A packed venv with plain Ray, and for the driver in cluster mode zoo_cluster."""
    folder = tmp_path_factory.mktemp("environment")
    shutil.copytree(Path(BARE_PYTHON).parents[1], folder / "env", symlinks=True, copy_function=shutil.copy2)
    packages = next(folder.glob("env/lib/*/site-packages"))
    shutil.copytree(ROOT / "zoo_cluster", packages / "zoo_cluster")
    subprocess.run(
        ["venv-pack", "-q", "-p", folder / "env", "-o", folder / "env.tar.gz", "--compress-level", "1"], check=True
    )
    shutil.rmtree(folder / "env")
    return folder / "env.tar.gz"


@pytest.fixture
def submit(request, tmp_path):
    """Starts spark-submit with the YARN template. `job` is a script, or the text of one."""
    from support.drivers import Program

    def submit(job, *options, mode="client", **conf):
        if isinstance(job, str):
            (tmp_path / "job.py").write_text(job)
        defaults = Path(os.environ["SPARK_CONF_DIR"], "spark-defaults.conf").read_text()
        (tmp_path / "spark.conf").write_text(defaults + (ROOT / "conf/yarn.conf").read_text())
        if "spark__pyspark__python" not in conf:
            conf["spark__pyspark__python"] = "./env/bin/python"
            options += ("--archives", f"{request.getfixturevalue('environment')}#env")
        if mode == "cluster" and conf["spark__pyspark__python"] == sys.executable:
            conf["spark__yarn__appMasterEnv__PYTHONPATH"] = ROOT / "tests"
        conf |= {"spark__pyspark__driver__python": sys.executable} if mode == "client" else {}
        options += tuple(
            word for name, value in conf.items() for word in ("--conf", f"{name.replace('__', '.')}={value}")
        )
        command = ["spark-submit", "--properties-file", "spark.conf", "--deploy-mode", mode]
        env = {**os.environ, "PYTHONPATH": str(ROOT / "tests") + os.pathsep + str(ROOT / "testbed")}
        return Program([*command, *options, "job.py" if isinstance(job, str) else job], env, cwd=tmp_path)

    return submit

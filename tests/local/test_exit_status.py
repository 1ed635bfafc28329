"""A command whose Spark ends under it fails, so that a service manager starts it again."""

import re
import signal
import sys

import psutil
import pytest
from support import apps, lab, wait_for
from support.drivers import Program

SAVES_AND_SUCCEEDS = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
print("the script runs", flush=True)
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subcommand", "number"),
    [
        ("start", signal.SIGKILL),
        ("start", signal.SIGTERM),
        ("run", signal.SIGKILL),
    ],
)
def test_a_killed_jvm_makes_the_command_exit_with_1(tmp_path, subcommand, number):
    (script := tmp_path / "script.py").write_text(SAVES_AND_SUCCEEDS)
    words, ready = {"start": (["--foreground"], "Stop it:"), "run": ([script], "the script runs")}[subcommand]
    flags = ["--master", "local[1]", *(f"--conf={key}={value}" for key, value in apps.COMMON.items())]
    with Program([sys.executable, "-m", "zoo_cluster", subcommand, *flags, *words], cwd=tmp_path) as program:
        program.expect(ready)
        jvm = next(each for each in psutil.Process(program.pid).children() if lab.name_of(each) == "java")
        jvm.send_signal(number)
        assert program.wait(60) == 1
        wait_for(lambda: re.search("zoo-cluster: .*(Spark|executor)", program.output), 10)  # PySpark may print after it

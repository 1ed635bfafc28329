"""The time that the script of `zoo-cluster run` has after SIGTERM, with real signals and without Ray."""

import signal
import sys

import pytest
from support.drivers import Program

from zoo_cluster import cli

SUPERVISED_SCRIPT = """
import os, signal, sys, time
from zoo_cluster.cli import script

def save(*_):
    print("SAY saving", flush=True)
    sys.stdin.readline()
    print("SAY saved", flush=True)
    os._exit(7)

ready, tell_ready = os.pipe()
if script_pid := os.fork():
    os.read(ready, 1)
    forward = script._forward_stop_signals
    script._forward_stop_signals = lambda *given: (forward(*given), print("SAY up", flush=True))
    script._supervise(script_pid, os.getppid(), float(sys.argv[1]))
signal.signal(signal.SIGTERM, save)
os.write(tell_ready, b"x")
time.sleep(600)
"""


@pytest.mark.parametrize("timeout", ["0", "0.3"])
def test_a_script_that_overstays_is_killed(timeout):
    with Program([sys.executable, "-c", SUPERVISED_SCRIPT, timeout]) as program:
        program.expect("SAY up")
        program.process.terminate()
        assert program.wait(30) == 128 + signal.SIGKILL


@pytest.mark.parametrize("timeout", ["60", "1e30"])
def test_a_script_that_saves_in_time_keeps_its_status(timeout):
    with Program([sys.executable, "-c", SUPERVISED_SCRIPT, timeout]) as program:
        program.expect("SAY up")
        program.process.terminate()
        program.expect("SAY saving")
        program.process.terminate()
        program.go_on()
        assert program.wait(30) == 7


def test_a_wrong_time_is_refused_before_spark_starts(capsys):
    assert cli.main(["run", "--stop-timeout", "soon", __file__]) == 2
    assert "'soon' is not a time" in capsys.readouterr().err

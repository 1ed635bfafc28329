"""`zoo-cluster run` gives its script time to save."""

import signal

import pytest
from support.drivers import Program

SCRIPT = """
import os, signal, sys, time
import ray

def save(*_):
    time.sleep(5.5)  # longer than the default
    print("SAY saved", ray.get(ray.remote(lambda: 42).remote()), flush=True)
    sys.exit(0)

ray.init()
signal.signal(signal.SIGTERM, save)
os.write(1, b"SAY up\\n")  # a handler cannot print if it interrupts a print
time.sleep(600)
"""


@pytest.mark.slow
def test_the_script_can_still_use_ray_after_the_command_got_sigterm(tmp_path, baseline):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    with Program(["zoo-cluster", "run", "--master", "local[1]", "--stop-timeout", "1m", script]) as program:
        program.expect("SAY up")
        program.process.terminate()
        assert program.expect("SAY saved") == "42"
        assert program.wait() == -signal.SIGTERM
        baseline.await_nothing_left()

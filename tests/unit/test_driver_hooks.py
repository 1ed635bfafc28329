"""How the driver times a hook."""

import os
import signal
import subprocess
import sys
import time

PRINT_REQUESTS_OF_A_SAVE = """
import os, queue, signal, sys, time, types
from zoo_cluster.driver.hooks import DriverHooks
from zoo_cluster.wire.settings import Settings
from zoo_cluster.wire.messages.client import SaveRequested

def on_save(status):
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.05)

requests = queue.SimpleQueue()
settings = Settings(on_save=on_save, hook_timeout=float(sys.argv[1]))
DriverHooks(settings, types.SimpleNamespace(request=requests.put), str, None).save(SaveRequested(7, None))
print(requests.get(timeout=10))
"""


def first_request_of_a_save(hook_timeout_s, pause_s):
    command = [sys.executable, "-c", PRINT_REQUESTS_OF_A_SAVE, str(hook_timeout_s)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        os.waitpid(driver.pid, os.WUNTRACED)
        time.sleep(pause_s)
        driver.send_signal(signal.SIGCONT)
        return driver.stdout.read().strip()


def test_a_pause_of_the_driver_does_not_count_against_a_hook():
    assert first_request_of_a_save(hook_timeout_s=1, pause_s=1.2) == "FinishSave(save_id=7)"


def test_a_hook_timeout_that_means_never_lets_the_save_finish():
    assert first_request_of_a_save(hook_timeout_s=1e12, pause_s=0) == "FinishSave(save_id=7)"

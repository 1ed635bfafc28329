"""A driver in a process of its own, so that a test can signal it."""

import os
import queue
import subprocess
import sys
import textwrap
import threading

from . import BARE_PYTHON, ROOT, apps

_IMPORTS = """
import os, signal, sys, threading, time
from pyspark import SparkConf, SparkContext
from zoo_cluster import RayContext
signal.signal(signal.SIGINT, signal.default_int_handler)
def say(*words): print("SAY", *words, flush=True)
"""
# Python discards a KeyboardInterrupt that lands in a finalizer, and Py4J has one for each Java object.
# A user then presses Ctrl-C again, and so does a driver.
_REPEAT_LOST_CTRL_C = """
def _on_unraisable(lost):
    sys.__unraisablehook__(lost)
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
sys.unraisablehook = _on_unraisable
"""
# As under Livy or Zeppelin. The executors then outlive this driver, so the agents must notice its end themselves.
BORROW = """
SparkContext._ensure_initialized()
_jsc = SparkContext._jvm.JavaSparkContext(SparkContext._jvm.org.apache.spark.SparkContext.getOrCreate())
sc = SparkContext(conf=SparkConf(_jconf=_jsc.getConf()), jsc=_jsc)
"""
_OWN = f"sc = SparkContext(os.environ['LAB_MASTER'], 'own', conf=SparkConf().setAll({list(apps.COMMON.items())}))\n"


def environment(sc):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "PYSPARK_PYTHON": sc.pythonExec if sc else BARE_PYTHON}
    if sc:
        gateway = sc._gateway.gateway_parameters
        env |= {"PYSPARK_GATEWAY_PORT": str(gateway.port), "PYSPARK_GATEWAY_SECRET": gateway.auth_token}
    return env


class Program:
    def __init__(self, command, env=None, **keywords):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(
            command, env=env, text=True, errors="replace", start_new_session=True, **pipes, **keywords
        )
        self.pid, self.lines, self._unread = self.process.pid, [], queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.append(line)
                self._unread.put(line)
        self._unread.put(None)

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, text, timeout=120):
        """The rest of the next line that holds `text`."""
        try:
            while (line := self._unread.get(timeout=timeout)) is not None:
                if text in line:
                    return line.partition(text)[2].strip()
        except queue.Empty:
            pass
        raise AssertionError(f"no {text!r} in:\n{self.output[-6000:]}")

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def wait(self, timeout=240):
        return self.process.wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        print(self.output[-6000:], end="")


def script(sc, body):
    return _IMPORTS + _REPEAT_LOST_CTRL_C + (BORROW if sc else _OWN) + textwrap.dedent(body)


def driver(sc, body, before="", **env):
    """With `sc` None it starts a Spark application of its own."""
    if sc is None:
        apps.stop()
    text = before + script(sc, body)
    return Program([sys.executable, "-c", text], environment(sc) | env)

"""One Spark application at a time. It is kept for as long as tests want the same one, and it is whole."""

import os
import sys

from . import BARE_PYTHON, EMPTY_PYTHON, lab, wait_for

QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
COMMON = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.extraJavaOptions": QUICK_JVM,
}
_current = {}


def hosts_of(sc):
    """Of the executors."""
    return sorted(info.host() for info in sc._jsc.sc().statusTracker().getExecutorInfos() if info.host() != "driver")


def _is_whole(sc):
    fixed = sc.master.startswith("spark:") and sc._conf.get("spark.dynamicAllocation.enabled") != "true"
    return not fixed or len(set(hosts_of(sc))) == len(hosts_of(sc)) == len(lab.HOSTS)


def get(master, python=None, **conf):
    from pyspark import SparkConf, SparkContext

    conf = {name.replace("__", "."): str(value) for name, value in conf.items()}
    usual = sys.executable if master.startswith("local") else BARE_PYTHON
    python = {None: usual, "full": sys.executable, "empty": EMPTY_PYTHON}.get(python, python)
    sc = _current.get("sc")
    if sc and sc._jsc and _current["key"] == (master, python, conf) and not lab.disturbed and _is_whole(sc):
        return sc
    lab.disturbed.clear()
    stop()
    os.environ["PYSPARK_PYTHON"] = python
    try:
        sc = SparkContext(master, "tests", conf=SparkConf().setAll([*COMMON.items(), *conf.items()]))
    finally:
        del os.environ["PYSPARK_PYTHON"]
    sc.setLogLevel("ERROR")
    _current.update(sc=sc, key=(master, python, conf))
    wait_for(lambda: _is_whole(sc), 120)
    return sc


def stop():
    from pyspark import SparkContext

    _current.clear()
    if sc := SparkContext._active_spark_context:
        # The first application's conf went to the JVM's command line, and later ones would inherit it.
        for name, _ in sc._conf.getAll():
            sc._jvm.System.clearProperty(name)
        sc.stop()

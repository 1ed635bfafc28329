"""Creates a SparkContext in one call, as in Analytics Zoo."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .driver.spark import app as spark_app
from .driver.spark import packing
from .node import memory
from .wire import parsers
from .wire.errors import ConfigError, StartupError
from .wire.units import MIB, parse_spark_size

ENVIRONMENT = "python_env"  # the folder in each YARN container that holds the unpacked Python environment


def create_context(master: str | None, conf: Mapping[str, object], python: str, log_level: str) -> Any:
    """Starts a SparkContext whose executors run `python`. Without a master, Spark's own defaults choose it."""
    from pyspark import SparkConf, SparkContext

    _require_java()
    spark_conf = SparkConf()
    if master:
        spark_conf.setMaster(master).setAppName("zoo_cluster")
    spark_conf.setAll([(key, _property_text(value)) for key, value in conf.items()])
    with _executor_python(python):
        sc = SparkContext(conf=spark_conf)
    sc.setLogLevel(log_level)
    return sc


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    java = os.path.join(java_home, "bin/java") if java_home else "java"
    if not spark_app.has_jvm() and not shutil.which(java):
        raise StartupError(
            f"Spark needs Java 17, and there is no {java}. Install openjdk-17-jre-headless, or set JAVA_HOME."
        )


def _property_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


@contextmanager
def _executor_python(python: str) -> Iterator[None]:
    """Sets PYSPARK_PYTHON for a while. PySpark reads it when a context is created."""
    earlier = os.environ.get("PYSPARK_PYTHON")
    os.environ["PYSPARK_PYTHON"] = python
    try:
        yield
    finally:
        if earlier:
            os.environ["PYSPARK_PYTHON"] = earlier
        else:
            del os.environ["PYSPARK_PYTHON"]


def _running_context() -> Any:
    """Returns the active SparkContext, or None if there is none or it has stopped."""
    active = spark_app.active_context()
    if active and not spark_app.is_stopped(active):
        return active
    return None


def init_spark_on_local(
    cores: int | str = 2,
    conf: Mapping[str, object] | None = None,
    python_location: str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> Any:
    """Returns a local SparkContext with `cores` task slots, or "*" for all. A matching active one is reused."""
    slots = "*" if cores == "*" else parsers.integer(1)(cores)
    master = f"local[{slots}]"
    given_conf = dict(conf or {})
    active = _running_context()
    if active is not None:
        if active.master != master or not _has_properties(active, given_conf):
            raise ConfigError(f"Another SparkContext is active, on {active.master}. Use it, or stop it first.")
        return active
    python = python_location or os.environ.get("PYSPARK_PYTHON") or sys.executable
    return create_context(master, {"spark.ui.showConsoleProgress": False, **given_conf}, python, spark_log_level)


def _has_properties(sc: Any, conf: Mapping[str, object]) -> bool:
    return all(sc._conf.get(key, "").lower() == str(value).lower() for key, value in conf.items())


def init_spark_on_yarn(
    hadoop_conf: str,
    conda_name: str | None,
    num_executors: int,
    executor_cores: int,
    executor_memory: str = "2g",
    driver_cores: int = 4,
    driver_memory: str = "2g",
    extra_executor_memory_for_ray: str | None = None,
    extra_python_lib: str | None = None,
    penv_archive: str | None = None,
    additional_archive: str | None = None,
    hadoop_user_name: str | None = None,
    spark_yarn_archive: str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
    jars: str | None = None,
    conf: Mapping[str, object] | None = None,
) -> Any:
    """Returns a SparkContext on YARN in client mode, whose executors run a packed copy of a Python environment.

    That is `penv_archive`, else the conda environment `conda_name`, else the current one. Sizes here are Spark's.
    `extra_executor_memory_for_ray` is added to each container: by default 1 GiB, and 1 GiB more for each core.
    The packed archive is kept in `~/.cache` until the environment changes.
    """
    hadoop_conf_dir = _find_hadoop_conf(hadoop_conf)
    executors = parsers.integer(1)(num_executors)
    cores = parsers.integer(1)(executor_cores)
    heap = parse_spark_size(executor_memory)
    memory_for_ray = parse_spark_size(extra_executor_memory_for_ray or f"{1 + cores}g")
    jvm_overhead = max(memory.JVM_NATIVE, heap // 10)
    active = _running_context()
    if active is not None:
        raise ConfigError(f"A SparkContext is active, on {active.master}. Use it, or stop it first.")
    hadoop_variables = {"HADOOP_CONF_DIR": hadoop_conf_dir}
    if hadoop_user_name:
        hadoop_variables["HADOOP_USER_NAME"] = hadoop_user_name
    _check_jvm_has(hadoop_variables)

    given_conf = dict(conf or {})
    archives = [
        f"{_environment_uri(penv_archive, conda_name)}#{ENVIRONMENT}",
        additional_archive,
        given_conf.pop("spark.yarn.dist.archives", None),
    ]
    derived_conf = {
        "spark.submit.deployMode": "client",
        "spark.executor.instances": executors,
        "spark.executor.cores": cores,
        "spark.executor.memory": _spark_size(heap),
        "spark.executor.memoryOverhead": _spark_size(jvm_overhead + memory_for_ray),
        "spark.driver.cores": driver_cores,
        "spark.driver.memory": _spark_size(parse_spark_size(driver_memory)),
        "spark.yarn.dist.archives": ",".join(str(archive) for archive in archives if archive),
        "spark.yarn.isPython": True,
        "spark.yarn.archive": spark_yarn_archive,
        "spark.submit.pyFiles": extra_python_lib,
        "spark.jars": jars,
    }
    spark_conf = {key: value for key, value in derived_conf.items() if value is not None}
    spark_conf.update(given_conf)
    os.environ.update(hadoop_variables)
    return create_context("yarn", spark_conf, f"./{ENVIRONMENT}/bin/python", spark_log_level)


def _find_hadoop_conf(hadoop_conf: str) -> str:
    folder = os.path.abspath(os.path.expanduser(hadoop_conf))
    if not os.path.isfile(os.path.join(folder, "yarn-site.xml")):
        raise ConfigError(f"hadoop_conf must be the folder that holds yarn-site.xml, and {folder} does not.")
    return folder


def _check_jvm_has(variables: Mapping[str, str]) -> None:
    """Raises if this process already has a JVM, and that was started with other values."""
    if not spark_app.has_jvm():
        return
    for name, value in variables.items():
        if spark_app.variable_of_jvm(name) != value:
            raise ConfigError(f"This process's JVM was started with another {name}, and keeps it. Restart Python.")


def _environment_uri(penv_archive: str | None, conda_name: str | None) -> str:
    """Finds or packs the Python environment. A `#name` after the archive's path is dropped."""
    archive = penv_archive or packing.packed_environment(conda_name)
    path, _, _ = archive.partition("#")
    is_local_file = "://" not in archive
    if penv_archive and is_local_file and not os.path.isfile(path):
        raise ConfigError(f"penv_archive: there is no file {penv_archive}.")
    return packing.as_uri(path)


def _spark_size(size_bytes: int) -> str:
    return f"{size_bytes // MIB}m"

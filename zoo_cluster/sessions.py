"""A SparkContext in one call, as in Analytics Zoo."""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from .adapters import packing, spark_app
from .model import parsers
from .model.errors import ConfigError, StartupError
from .model.units import MIB, parse_spark_size
from .policy import memory

ENVIRONMENT = "python_env"


def create_context(master: str | None, conf: Mapping[str, object], python: str, log_level: str) -> Any:
    """Without a master, Spark's own defaults choose it."""
    from pyspark import SparkConf, SparkContext

    java = os.path.join(os.environ["JAVA_HOME"], "bin/java") if os.environ.get("JAVA_HOME") else "java"
    if not spark_app.has_jvm() and not shutil.which(java):
        raise StartupError(
            f"Spark needs Java 17, and there is no {java}. Install openjdk-17-jre-headless, or set JAVA_HOME."
        )
    spark_conf = SparkConf()
    if master:
        spark_conf.setMaster(master).setAppName("zoo_cluster")
    spark_conf.setAll(
        [(key, str(value).lower() if isinstance(value, bool) else str(value)) for key, value in conf.items()]
    )
    earlier, os.environ["PYSPARK_PYTHON"] = os.environ.get("PYSPARK_PYTHON"), python
    try:
        context = SparkContext(conf=spark_conf)
    finally:
        os.environ.pop("PYSPARK_PYTHON")
        os.environ.update({"PYSPARK_PYTHON": earlier} if earlier else {})
    context.setLogLevel(log_level)
    return context


def init_spark_on_local(
    cores: int | str = 2,
    conf: Mapping[str, object] | None = None,
    python_location: str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> Any:
    """A local SparkContext with `cores` task slots, or "*" for all. One like it that is already active is returned."""
    master = f"local[{cores if cores == '*' else parsers.integer(1)(cores)}]"
    if (active := spark_app.active_context()) and not spark_app.is_stopped(active):
        same = active.master == master and all(
            active._conf.get(k, "").lower() == str(v).lower() for k, v in (conf or {}).items()
        )
        if not same:
            raise ConfigError(f"Another SparkContext is active, on {active.master}. Use it, or stop it first.")
        return active
    python = python_location or os.environ.get("PYSPARK_PYTHON") or sys.executable
    return create_context(master, {"spark.ui.showConsoleProgress": False, **(conf or {})}, python, spark_log_level)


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
    """A SparkContext on YARN in client mode, whose executors run a packed copy of a Python environment.

    That is `penv_archive`, else the conda environment `conda_name`, else the current one. Sizes here are Spark's.
    `extra_executor_memory_for_ray` is added to each container: by default 1 GiB, and 1 GiB more for each core.
    """
    folder = os.path.abspath(os.path.expanduser(hadoop_conf))
    if not os.path.isfile(os.path.join(folder, "yarn-site.xml")):
        raise ConfigError(f"hadoop_conf must be the folder that holds yarn-site.xml, and {folder} does not.")
    executors, cores = parsers.integer(1)(num_executors), parsers.integer(1)(executor_cores)
    heap = parse_spark_size(executor_memory)
    for_ray = parse_spark_size(extra_executor_memory_for_ray or f"{1 + cores}g")
    if (active := spark_app.active_context()) and not spark_app.is_stopped(active):
        raise ConfigError(f"A SparkContext is active, on {active.master}. Use it, or stop it first.")
    for name, wanted in (("HADOOP_CONF_DIR", folder), ("HADOOP_USER_NAME", hadoop_user_name)):
        if wanted and spark_app.has_jvm() and spark_app.variable_of_jvm(name) != wanted:
            raise ConfigError(f"This process's JVM was started with another {name}, and keeps it. Restart Python.")
    if penv_archive and "://" not in penv_archive and not os.path.isfile(penv_archive.partition("#")[0]):
        raise ConfigError(f"penv_archive: there is no file {penv_archive}.")
    archive = (penv_archive or packing.packed_environment(conda_name)).partition("#")[0]
    given = dict(conf or {})
    archives = [
        f"{packing.as_uri(archive)}#{ENVIRONMENT}",
        additional_archive,
        given.pop("spark.yarn.dist.archives", None),
    ]
    ours = {
        "spark.submit.deployMode": "client",
        "spark.executor.instances": executors,
        "spark.executor.cores": cores,
        "spark.executor.memory": f"{heap // MIB}m",
        "spark.executor.memoryOverhead": f"{(max(memory.JVM_NATIVE, heap // 10) + for_ray) // MIB}m",
        "spark.driver.cores": driver_cores,
        "spark.driver.memory": f"{parse_spark_size(driver_memory) // MIB}m",
        "spark.yarn.dist.archives": ",".join(map(str, filter(None, archives))),
        "spark.yarn.isPython": True,
        "spark.yarn.archive": spark_yarn_archive,
        "spark.submit.pyFiles": extra_python_lib,
        "spark.jars": jars,
    }
    os.environ["HADOOP_CONF_DIR"] = folder
    if hadoop_user_name:
        os.environ["HADOOP_USER_NAME"] = hadoop_user_name
    settings = {key: value for key, value in ours.items() if value is not None} | given
    return create_context("yarn", settings, f"./{ENVIRONMENT}/bin/python", spark_log_level)

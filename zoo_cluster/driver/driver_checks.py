"""What can be checked on the driver, before anything starts."""

import warnings

from ..controller.core import sizing
from ..node import memory, versions
from ..wire.errors import ConfigError
from ..wire.settings import Settings
from ..wire.specs import DriverShare
from .spark import conf as spark_conf
from .spark.application import Application


def check_driver(app: Application, settings: Settings) -> str:
    """Returns Ray's version."""
    ray_version = versions.check_driver(app.version)
    if settings.include_webui:
        versions.check_dashboard()
    for advice in container_advice(app, settings):
        warnings.warn(advice, stacklevel=6)
    return ray_version


def container_advice(app: Application, settings: Settings) -> list[str]:
    """Says which of Spark's containers may be killed once Ray runs in it."""
    executor_cores = spark_conf.number(app.conf, "spark.executor.cores") or 1
    ratio = app.virtual_memory_ratio()
    found = [
        memory.driver_shortfall(app.container("driver"), settings.fast_start),
        sizing.virtual_memory_shortfall(app.container("driver"), ratio, cores=1),
        sizing.virtual_memory_shortfall(app.container("executor"), ratio, executor_cores),
    ]
    return [advice for advice in found if advice]


def driver_share(app: Application, cores: int, gpus: int) -> DriverShare:
    """Takes the GPUs that Spark has given to the driver. Where it manages none, they are the first that are visible."""
    if not gpus:
        return DriverShare(cores)
    from_spark = app.driver_gpus()
    if from_spark and gpus > len(from_spark):
        raise ConfigError(
            f"driver_gpus is {gpus}, but Spark gave the driver {len(from_spark)}. "
            "Lower it, or raise spark.driver.resource.gpu.amount."
        )
    return DriverShare(cores, from_spark[:gpus] or tuple(map(str, range(gpus))))

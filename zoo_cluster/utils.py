"""Small helpers, as in Analytics Zoo."""

from typing import Any

from .driver.spark import app as spark_app
from .driver.spark.conf import is_local_master
from .wire.units import parse_size

__all__ = ["is_local", "resource_to_bytes"]


def resource_to_bytes(resource_str: str | int | None) -> int | None:
    """Returns bytes for "50b", "100k", "250m" or "30g", in powers of 1000, or for "512MiB". None stays None."""
    if resource_str is None:
        return None
    return parse_size(resource_str)


def is_local(sc: Any) -> bool:
    """Tells whether a SparkContext or SparkSession runs in local mode."""
    context = spark_app.context_of(sc)
    master = context.conf.get("spark.master") if spark_app.is_connect(context) else context.master
    return is_local_master(master)

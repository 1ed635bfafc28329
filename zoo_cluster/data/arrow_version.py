"""Refuses a PyArrow that is too old to move rows. The driver checks its own, and so does each task of Spark and Ray."""

from ..wire import network
from ..wire.errors import ConfigError

OLDEST_PYARROW = 16  # the first that can rename a batch's columns, and that knows the view types


def require_arrow() -> None:
    import pyarrow

    if int(pyarrow.__version__.partition(".")[0]) < OLDEST_PYARROW:
        raise ConfigError(
            f"Moving DataFrames needs PyArrow {OLDEST_PYARROW} or later, and {network.host_name()} has "
            f"{pyarrow.__version__}. Run `pip install 'pyarrow>={OLDEST_PYARROW}'` for the Python there."
        )

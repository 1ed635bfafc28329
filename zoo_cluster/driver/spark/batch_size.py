"""Bounds the size of Spark's Arrow batches by a count of rows.

Spark 4 measures every column of a batch after every row, which takes as long as filling it. Spark 3.5 has no limit on
bytes at all. A limit on rows costs nothing, and bounds the bytes as well if a long row counts as several. So a row is
followed by a blank one for each ROW_BYTES of its texts, and the Python task drops the blanks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

BATCH_ROWS = 4096  # as many as Spark reads from Parquet at a time
ROW_BYTES = 4096  # so a batch has at most 16 MiB of texts (39 MiB on Spark 3.5), and one more row
MAX_COLUMNS = 90  # Spark generates code for up to 100. Without that code it would copy a long row for each blank
IS_REAL = "is_real"
_MAX_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_MAX_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_UNMEASURED = {_MAX_BYTES: str(2**31 - 1), _MAX_ROWS: str(BATCH_ROWS)}
_CODEGEN = ("spark.sql.codegen.wholeStage", "spark.sql.codegen.maxFields")
_PYTHON_STEPS = ("Arrow", "Pandas", "Python")


def _is_text(spark_type: Any) -> bool:
    from pyspark.sql import types

    return isinstance(spark_type, (types.StringType, types.BinaryType))


def _has_fixed_width(spark_type: Any) -> bool:
    from pyspark.sql import types

    times = (types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType)
    return isinstance(spark_type, (types.NumericType, types.BooleanType, *times))


def can_count_rows(df: Any) -> bool:
    """Tells whether a count of rows can bound the bytes in this DataFrame's batches."""
    session = df.sparkSession
    if any(session.conf.get(name, None) for name in (*_UNMEASURED, *_CODEGEN)):  # the user's choice stands
        return False
    if type(session.sparkContext._gateway).__name__ != "ClientServer":  # or all threads share their local properties
        return False
    column_types = [field.dataType for field in df.schema]
    if len(column_types) > MAX_COLUMNS or not all(_is_text(each) or _has_fixed_width(each) for each in column_types):
        return False
    # The limits also apply to the batches of the user's own functions, which have no blanks.
    plan = df._jdf.queryExecution().optimizedPlan().toString()
    return not any(step in plan for step in _PYTHON_STEPS)


def with_blanks(df: Any) -> Any:
    """Adds the blank rows, and a last column IS_REAL, if there are texts. Columns must have plain names."""
    texts = [field.name for field in df.schema if _is_text(field.dataType)]
    if not texts:
        return df
    size = " + ".join(f"bigint(coalesce(octet_length({name}), 0))" for name in texts)
    blanks = f"int(least(({size}) div {ROW_BYTES}, {BATCH_ROWS}))"
    places = f"if({size} < {ROW_BYTES}, array(0), sequence(0, {blanks}))"
    columns = [f"if(place = 0, {name}, null) as {name}" if name in texts else name for name in df.columns]
    return df.selectExpr("*", f"explode({places}) as place").selectExpr(*columns, f"place = 0 as {IS_REAL}")


@contextmanager
def counting_rows(context: Any) -> Iterator[None]:
    """Sets the limits for the jobs of this thread alone. A task reads SQL settings from its local properties.

    Spark 3.5 reads the limit on the driver instead, and so keeps its 10,000 rows.
    """
    earlier = {name: context.getLocalProperty(name) for name in _UNMEASURED}
    try:
        for name, value in _UNMEASURED.items():
            context.setLocalProperty(name, value)
        yield
    finally:
        for name, value in earlier.items():
            context.setLocalProperty(name, value)

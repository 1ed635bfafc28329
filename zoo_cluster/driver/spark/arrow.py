"""Arrow batches out of a DataFrame and into one, by the quickest way that this Spark has, from the user's process.

Out: Spark 4 measures every column of a batch after every row, which takes as long as filling it, and Spark 3.5 has no
limit on bytes at all. A limit on rows costs nothing, and bounds the bytes as well if a long row counts as several. So
a row is followed by a blank one for each ROW_BYTES of its texts, and the Python task drops the blanks.

In: the executors keep the batches as they are, and the JVM decodes them on each read, with the decoder that Spark ships
for SparkR. Without that one, each read goes through `mapInArrow`, which is slower.

Spark pickles the nested functions here by value, annotations included, for executors that lack this package.
So they have no annotations, and use no name of this module.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from . import connect, copies, jobs
from .app import is_connect
from .application import Application
from .classic import SparkApp

BatchReader = Callable[[Iterable[str]], Iterable[Any]]
BATCH_ROWS = 4096  # as many as Spark reads from Parquet at a time
ROW_BYTES = 4096  # so a batch has at most 16 MiB of texts (39 MiB on Spark 3.5), and one more row
MAX_COLUMNS = 90  # Spark generates code for up to 100. Without that code it would copy a long row for each blank
IS_REAL = "is_real"
_MAX_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_MAX_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_UNMEASURED = {_MAX_BYTES: str(2**31 - 1), _MAX_ROWS: str(BATCH_ROWS)}
_CODEGEN = ("spark.sql.codegen.wholeStage", "spark.sql.codegen.maxFields")
_PYTHON_STEPS = ("Arrow", "Pandas", "Python")


def collect_mapped(
    app: Application, df: Any, function: Callable[[Iterable[Any]], Iterable[Any]], schema: str
) -> list[Any]:
    """Runs `mapInArrow` and `collect`, also for columns with a dot in their name, which Spark 3 reads as a path."""
    names = df.columns

    def map_real_rows(batches):  # type: ignore[no-untyped-def]
        def real_rows(batch):  # type: ignore[no-untyped-def]
            has_marks = batch.num_columns > len(names)
            if has_marks and batch.columns[-1].false_count:
                batch = batch.filter(batch.columns[-1])
            return batch.select(range(len(names))).rename_columns(names)

        return function(map(real_rows, batches))

    numbered = df.toDF(*(f"c{index}" for index in range(len(names))))
    counts_rows = not is_connect(df) and can_count_rows(numbered)
    with app.with_arrow(map_real_rows) as supplied:
        mapped = (with_blanks(numbered) if counts_rows else numbered).mapInArrow(supplied, schema)
    with counting_rows(df.sparkSession.sparkContext) if counts_rows else nullcontext():
        return list(mapped.collect())


def held_frame(
    app: Application,
    session: Any,
    items: list[jobs.PlacedText],
    read: BatchReader,
    schema: Any,
    arrow_schema: Any,
    executors_have_arrow: bool = False,
) -> tuple[Any, bool]:
    """Returns a DataFrame that the executors hold, and False if a second copy is known to have failed.

    Each text is a partition, which `read` turns into batches of `arrow_schema`.
    """
    if not isinstance(app, SparkApp):
        return _held_through_connect(app, session, [text for text, _ in items], read, schema), True

    def read_serialized(partition):  # type: ignore[no-untyped-def]
        return (batch.serialize() for batch in read(partition))

    def batches_of(texts: Any) -> Any:
        with app.with_arrow(read_serialized, executors_have_arrow) as supplied:
            batches = texts.mapPartitions(supplied)
            batches._bypass_serializer = True
            batches.id()  # only now does Spark take the function
        return batches

    # The batches are kept as they are: as rows they would be millions of objects.
    held, is_safe = copies.hold(app, items, batches_of)
    return _decoded(app, session, held, schema, arrow_schema), is_safe


def _decoded(app: SparkApp, session: Any, batches: Any, schema: Any, arrow_schema: Any) -> Any:
    """Returns a DataFrame that decodes a JavaRDD of batches each time that it is read."""
    from pyspark.sql import DataFrame

    java_session = session._jsparkSession
    if to_data_frame := _batch_decoder(app):
        return DataFrame(to_data_frame(batches, java_session.parseDataType(schema.json()), java_session), session)

    def decode(columns):  # type: ignore[no-untyped-def]
        import pyarrow as pa

        for column in columns:
            for batch in column[0]:
                yield pa.ipc.read_record_batch(pa.py_buffer(batch.as_py()), arrow_schema)

    encoder = app.jvm.org.apache.spark.sql.Encoders.BINARY()
    return DataFrame(java_session.createDataset(batches.rdd(), encoder).toDF(), session).mapInArrow(decode, schema)


def _held_through_connect(app: Application, session: Any, texts: list[str], read: BatchReader, schema: Any) -> Any:
    def read_indexes(index_batches):  # type: ignore[no-untyped-def]
        return read(texts[index] for batch in index_batches for index in batch[0].to_pylist())

    indexes = session.range(0, len(texts), numPartitions=len(texts))
    with app.with_arrow(read_indexes) as supplied:
        frame = indexes.mapInArrow(supplied, schema)
    try:
        return connect.local_checkpoint(frame, copies.storage_level())
    except Exception as error:
        if full := copies.full_executor(error):
            raise copies.no_room(app, full) from error
        raise


def _batch_decoder(app: SparkApp) -> Any:
    """Returns the JVM's way from an RDD of batches to a DataFrame. It is SparkR's, which a later Spark may drop."""
    sql_utils = app.jvm.org.apache.spark.sql.api.r.SQLUtils
    class_exists = type(sql_utils).__name__ == "JavaClass"  # Py4J takes an unknown name for a package
    if class_exists and "toDataFrame" in dir(sql_utils):
        return sql_utils.toDataFrame
    return None


# Bounding a batch by a count of rows.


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

"""Arrow batches out of a DataFrame and into one, by the quickest way that this Spark has.

Spark pickles the nested functions here by value, annotations included, for executors that lack this package.
So they have no annotations, and use no name of this module.
"""

from collections.abc import Callable, Iterable
from typing import Any

from . import batch_size, connect_jobs, copies, jobs
from .app import is_connect
from .application import Application
from .classic import SparkApp

BatchReader = Callable[[Iterable[str]], Iterable[Any]]


def collect_mapped(df: Any, function: Callable[[Iterable[Any]], Iterable[Any]], schema: str) -> list[Any]:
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
    if is_connect(df) or not batch_size.can_count_rows(numbered):
        return list(numbered.mapInArrow(map_real_rows, schema).collect())
    with batch_size.counting_rows(df.sparkSession.sparkContext):
        return list(batch_size.with_blanks(numbered).mapInArrow(map_real_rows, schema).collect())


def held_frame(
    app: Application, session: Any, items: list[jobs.PlacedText], read: BatchReader, schema: Any, arrow_schema: Any
) -> tuple[Any, bool]:
    """Returns a DataFrame that the executors hold, and False if a second copy is known to have failed.

    Each text is a partition, which `read` turns into batches of `arrow_schema`.
    """
    if not isinstance(app, SparkApp):
        return _held_through_connect(app, session, [text for text, _ in items], read, schema), True

    def read_serialized(partition):  # type: ignore[no-untyped-def]
        return (batch.serialize() for batch in read(partition))

    def batches_of(texts: Any) -> Any:
        batches = texts.mapPartitions(read_serialized)
        batches._bypass_serializer = True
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
    try:
        return connect_jobs.local_checkpoint(indexes.mapInArrow(read_indexes, schema), copies.storage_level())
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

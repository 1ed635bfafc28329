"""The driver is a conda environment, and the executors have another Python, with the system's shared libraries."""

import os
import sys

import pytest
import ray
from pyspark.sql import SparkSession
from support import work


def compute():
    import sqlite3
    import ssl

    import numpy
    import pyarrow.dataset
    import scipy.linalg
    from pyarrow.fs import S3FileSystem

    with open("/proc/self/maps") as maps:
        blas = {line.split()[-1] for line in maps if "libopenblas" in line}
    table = pyarrow.dataset.dataset(pyarrow.table({"x": [1, 2]})).to_table()
    is_loaded = bool(sqlite3 and ssl and S3FileSystem)
    return round(scipy.linalg.det(numpy.eye(3) * 2)), len(table), [path.count("-depot/") for path in blas], is_loaded


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore:Some executors keep their own versions")
@pytest.mark.parametrize("has_ray", [False, True], ids=["empty", "with Ray"])
def test_condas_libraries_bring_their_shared_libraries(has_ray, sc, start, monkeypatch):
    assert os.path.isdir(f"{sys.prefix}/conda-meta")
    monkeypatch.setattr(sc, "pythonExec", os.environ["TEST_PYTHON_WITH_RAY" if has_ray else "TEST_PYTHON_WITHOUT_RAY"])
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ctx = start(num_ray_nodes=1)
    assert work.on_every_node(ctx, compute) == [(8, 2, [1], True)]
    assert ctx.to_spark(ctx.from_spark(SparkSession(sc).range(0, 9, numPartitions=1))).count() == 9

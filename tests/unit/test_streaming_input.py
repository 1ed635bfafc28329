"""A task's input is read ahead while its output is blocked, which ends a deadlock of Spark's connection."""

import random
import threading
import time
from contextlib import closing

import pyarrow as pa
import pytest
from support import wait_for

from zoo_cluster.data.streaming.task import TaskInput

ROWS_PER_MIB = 2**20 // 8


def batch(number, rows=1):
    return pa.record_batch({"number": pa.repeat(number, rows)})


def numbers(batches):
    return [each["number"][0].as_py() for each in batches]


def test_a_blocked_write_has_input_read_up_to_the_limit_and_none_is_lost():
    read = []

    def source():
        for number in range(100):
            read.append(number)
            yield batch(number, ROWS_PER_MIB)

    limit = 96
    with closing(TaskInput(source(), blocked_after_s=0.003)) as task_input:
        with task_input.writing():
            wait_for(lambda: len(read) >= limit)
            time.sleep(0.05)  # many more checks, which must read nothing
            assert len(read) == limit
        assert numbers(task_input) == list(range(100))
    wait_for(lambda: "zoo_cluster-input" not in [thread.name for thread in threading.enumerate()])


def test_nothing_is_read_ahead_while_the_task_waits_for_anything_else():
    source = iter([batch(0), batch(1)])
    with closing(TaskInput(source, blocked_after_s=0.003)):
        time.sleep(0.05)
    assert numbers(source) == [0, 1]


def test_an_error_that_is_read_ahead_is_raised_after_the_batches_before_it():
    failed = threading.Event()

    def source():
        yield batch(0)
        failed.set()
        raise EOFError("the JVM has gone")

    with closing(TaskInput(source(), blocked_after_s=0.003)) as task_input:
        with task_input.writing():
            wait_for(failed.is_set)
        batches = iter(task_input)
        assert numbers([next(batches)]) == [0]
        with pytest.raises(EOFError, match="the JVM has gone"):
            next(batches)


@pytest.mark.parametrize("seed", range(5))
def test_batches_keep_their_order_whichever_thread_reads_them(seed):
    chance = random.Random(seed)
    read_delays_s = [chance.random() * 0.001 for _ in range(100)]

    def source():
        for number, delay_s in enumerate(read_delays_s):
            time.sleep(delay_s)
            yield batch(number)

    received = []
    with closing(TaskInput(source(), blocked_after_s=0.0005)) as task_input:
        for each in task_input:
            received.append(each)
            with task_input.writing():
                time.sleep(chance.random() * 0.002)
    assert numbers(received) == list(range(100))

"""A moment after Ctrl-C, Py4J closes all of its connections. Only a fake can choose which call that hits."""

from unittest.mock import Mock

import pytest
from py4j.protocol import Py4JNetworkError

from zoo_cluster.driver.spark import jobs


def test_an_interrupt_stays_one_and_cancels_the_job_though_the_next_calls_fail():
    app = Mock()
    app.context.cancelJobsWithTag.side_effect = [Py4JNetworkError("closed"), None]
    with pytest.raises(KeyboardInterrupt), jobs.watched(app, "wait"):
        try:
            raise KeyboardInterrupt
        finally:
            raise Py4JNetworkError("closed")
    assert app.context.cancelJobsWithTag.call_args_list == [app.context.addJobTag.call_args] * 2


def test_an_error_in_the_users_own_handler_of_an_interrupt_stays_that_error():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(ValueError, match="bad query"), jobs.watched(Mock(), "wait"):
            raise ValueError("bad query") from None

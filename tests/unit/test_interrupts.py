"""Ctrl-C at moments that only a fake can choose. A moment after one, Py4J closes all of its connections."""

import threading
from unittest.mock import Mock

import pytest
from py4j.protocol import Py4JNetworkError

from zoo_cluster.driver.spark import connect, jobs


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


def test_a_connect_query_runs_off_the_interrupted_thread_and_is_cancelled_until_it_ends(monkeypatch):
    app, cancels, threads = Mock(), threading.Semaphore(0), []
    app.context.getTags.return_value = set()
    app.context.interruptTag.side_effect = lambda tag: cancels.release()

    def query():
        cancels.acquire(timeout=30)  # this one came too early
        if cancels.acquire(timeout=30):
            threads.append(threading.current_thread())

    monkeypatch.setattr(connect, "_activate", lambda session: None)
    monkeypatch.setattr(connect.BackgroundCall, "wait", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        connect.ConnectApp.run_watched(app, "wait", query)
    (thread,) = threads
    assert thread is not threading.current_thread()

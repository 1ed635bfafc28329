"""The gate in front of Ray's native clients, with plain functions as the calls."""

import threading

import pytest
from support import wait_for
from support.every_call import in_background

from zoo_cluster import ClusterError, HeadLostError
from zoo_cluster.driver.ray.call_gate import Gate


def test_a_helper_gives_the_calls_result_or_error():
    gate = Gate()
    assert gate.call_on_helper(int, "11", base=2) == 3
    with pytest.raises(ValueError, match="invalid literal"):
        gate.call_on_helper(int, "x")


def test_it_is_not_empty_while_a_counted_call_runs():
    gate, entered, release = Gate(), threading.Event(), threading.Event()
    methods = {"call": gate.counted(lambda: entered.set() or release.wait())}
    call = in_background(lambda: methods["call"]())
    assert entered.wait(30)
    gate.close(HeadLostError("lost"))
    methods.clear()
    assert not gate.is_empty()
    release.set()
    assert call.result(30)
    wait_for(gate.is_empty)


def test_a_call_that_was_given_up_counts_while_it_runs_python_but_not_while_it_waits_in_native_code():
    gate, entered, release, native_wait = Gate(), threading.Event(), threading.Event(), threading.Lock()
    native_wait.acquire()
    calls = [
        in_background(lambda: gate.call_on_helper(native_wait.acquire)),
        in_background(lambda: gate.call_on_helper(lambda: entered.set() or release.wait())),
    ]
    assert entered.wait(30)
    gate.close(HeadLostError("lost"))
    assert [type(call.exception(30)) for call in calls] == [HeadLostError] * 2
    assert not gate.is_empty()
    release.set()
    wait_for(gate.is_empty)
    native_wait.release()


def test_only_the_closing_thread_passes_until_the_gate_is_sealed_and_the_first_reason_counts():
    gate = Gate()
    gate.close(HeadLostError("lost"))
    gate.close(ClusterError("stopped"))
    gate.check()
    assert str(in_background(gate.check).exception(30)) == "lost"
    gate.seal()
    with pytest.raises(HeadLostError, match="lost"):
        gate.check()


def test_a_callback_is_aborted_once_unless_it_was_withdrawn_and_cannot_hold_up_the_close():
    gate, errors, release = Gate(), [], threading.Event()
    withdraw_late = gate.expect(lambda error: errors.append(error) or release.wait())
    assert gate.expect(errors.append)()
    gate.close(HeadLostError("lost"))
    wait_for(lambda: errors)
    release.set()
    assert not withdraw_late()
    assert [str(error) for error in errors] == ["lost"]

"""Runs clean-up when this process ends, without changing how it ends.

Only a signal that would end the process outright needs a hook. A handler of the user's, like a KeyboardInterrupt, may
still use the cluster and may let the process live on. If it exits instead, that reaches atexit.
"""

import atexit
import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

Hook = Callable[[], object]
HOOKED_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_SIGACTION_BYTES = 256  # more than any libc's struct sigaction

_hooks: list[Hook] = []
_this_thread = threading.local()
os.register_at_fork(after_in_child=_hooks.clear)  # a child's end is not the cluster's


def _run_and_end(number: int, frame: FrameType | None) -> None:
    """Runs the hooks, and then does what the signal would have done without them."""
    _this_thread.in_signal_handler = True
    try:
        run()
    finally:
        _this_thread.in_signal_handler = False
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def in_signal_handler() -> bool:
    """Returns whether the caller is a hook that a signal has started."""
    return bool(getattr(_this_thread, "in_signal_handler", False))


def add(hook: Hook) -> None:
    """Runs `hook` at exit. Only a call on the main thread can also catch the signals."""
    _hooks.append(hook)
    run_first_at_exit()
    if not _on_main_thread():
        return
    for number in HOOKED_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _run_and_end)


def remove(hook: Hook) -> None:
    """Forgets `hook`. With the last one, the signals get their default action back."""
    if hook in _hooks:
        _hooks.remove(hook)
    if _hooks or not _on_main_thread():
        return
    for number in HOOKED_SIGNALS:
        if signal.getsignal(number) is _run_and_end:
            signal.signal(number, signal.SIG_DFL)


def run() -> None:
    """Runs each hook once, the latest first."""
    while _hooks:
        try:
            hook = _hooks.pop()
            hook()
        except Exception:
            logging.getLogger("zoo_cluster").exception("a shutdown hook failed")


def run_first_at_exit() -> None:
    """Puts the hooks ahead of all that has been registered with atexit so far."""
    atexit.unregister(_run_at_exit)
    atexit.register(_run_at_exit)


def _run_at_exit() -> None:
    run()
    was_interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
    is_interactive = hasattr(sys, "ps1")
    if was_interrupted and not is_interactive:
        # CPython ends by SIGINT only if the last string that it executed was interrupted, and imports execute some.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def keeping_handler(number: int) -> Iterator[None]:
    """Undoes what native code does to a signal's handler. Unlike `signal.signal`, this works on any thread."""
    libc = ctypes.CDLL(None)
    python_handler = signal.getsignal(number)
    native_action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(number, None, native_action)
    try:
        yield
    finally:
        if signal.getsignal(number) is python_handler:
            libc.sigaction(number, native_action, None)

"""Run clean-up when this process ends, without changing how it ends.

SIGINT needs no hook: a KeyboardInterrupt that is caught must keep the cluster, and one that is not reaches atexit.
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
from typing import Any

_hooks: list[Callable[[], object]] = []
_handling = threading.local()
os.register_at_fork(after_in_child=_hooks.clear)  # a child's end is not the cluster's


class _Handler:
    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _handling.signal = True
        try:
            run()
        finally:
            _handling.signal = False
        if callable(self.earlier):
            self.earlier(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def in_signal_handler() -> bool:
    return bool(getattr(_handling, "signal", False))


def add(hook: Callable[[], object]) -> None:
    _hooks.append(hook)
    run_first_at_exit()
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            earlier = signal.getsignal(number)
            if earlier is not signal.SIG_IGN and not isinstance(earlier, _Handler):
                signal.signal(number, _Handler(earlier))


def run_first_at_exit() -> None:
    atexit.unregister(_run_at_exit)
    atexit.register(_run_at_exit)


def _run_at_exit() -> None:
    run()
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        # CPython ends by SIGINT only if the last string that it executed was interrupted, and imports execute some.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def remove(hook: Callable[[], object]) -> None:
    if hook in _hooks:
        _hooks.remove(hook)
    if not _hooks and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if isinstance(handler := signal.getsignal(number), _Handler):
                signal.signal(number, handler.earlier or signal.SIG_DFL)


def run() -> None:
    while _hooks:
        try:
            _hooks.pop()()
        except Exception:
            logging.getLogger("zoo_cluster").exception("a shutdown hook failed")


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Undo what native code does to SIGTERM. Unlike `signal.signal`, this works on any thread."""
    libc, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    before = signal.getsignal(signal.SIGTERM)
    libc.sigaction(signal.SIGTERM, None, saved)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is before:
            libc.sigaction(signal.SIGTERM, saved, None)

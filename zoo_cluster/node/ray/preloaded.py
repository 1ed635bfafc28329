"""Imports the modules of `preload` so that a fork of this process behaves as if it had imported them itself."""

import ctypes
import gc
import os
import re
import sys
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from . import fork_safety, patches
from .preload_leftovers import Leftovers
from .preload_seeds import Seeds

THREADS_VARIABLE = "OMP_NUM_THREADS"
_BLAS_SETTERS = {  # by the variable that overrides OMP_NUM_THREADS for that library
    "OPENBLAS_NUM_THREADS": (
        "openblas_set_num_threads",
        "openblas_set_num_threads64_",
        "scipy_openblas_set_num_threads",
        "scipy_openblas_set_num_threads64_",
    ),
    "MKL_NUM_THREADS": ("MKL_Set_Num_Threads",),
}
_LIBRARY = re.compile(r" (/.*\.so[.\w]*)$", re.MULTILINE)
_THREADED_LIBRARY = re.compile(r"lib.*(openblas|mkl_rt|omp)")

_after_fork: list[Callable[[], None]] = []


def import_for_forking(modules: list[str]) -> str | None:
    """Returns why this process must not be forked afterwards, if so."""
    if not patches.PRELOAD_THREADS.available():
        return "this Ray sets its workers' thread counts in an unknown way"
    os.environ[THREADS_VARIABLE] = "1"  # so that no library starts threads. Each worker gets the raylet's variables
    leftovers = Leftovers()
    seeds = Seeds()
    earlier_libraries = _native_libraries()
    for name in modules:
        try:
            with fork_safety.recording(), seeds.watching():
                import_module(name)
        except BaseException as error:
            return f"importing {name} failed with {type(error).__name__}: {error}"
        gc.collect()  # closes the files that only garbage holds
        if obstacle := leftovers.obstacle():
            return f"importing {name} {obstacle}"
        if seeds.has_drawn():
            return f"importing {name} draws a random value, which would be the same in all forked workers"
    libraries = _native_libraries()
    fork_safety.note_native_libraries(libraries - earlier_libraries)
    _after_fork.extend([leftovers.reopen_files, seeds.renew, _ThreadPools(libraries).follow_first_task])
    return None


def after_fork() -> None:
    """Gives a worker open files and random seeds of its own, and has its first task size the thread pools."""
    for step in _after_fork:
        step()


def _native_libraries() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return set(_LIBRARY.findall(maps.read()))


class _ThreadPools:
    """A new worker imports a library in its first task, when Ray has set OMP_NUM_THREADS to that task's CPUs."""

    def __init__(self, paths: set[str]) -> None:
        libraries = [ctypes.CDLL(path) for path in paths if _THREADED_LIBRARY.match(os.path.basename(path))]
        blas_names = [name for variable, names in _BLAS_SETTERS.items() if variable not in os.environ for name in names]
        self._blas = [getattr(each, name) for each in libraries for name in blas_names if hasattr(each, name)]
        self._openmp = [each.omp_set_num_threads for each in libraries if hasattr(each, "omp_set_num_threads")]
        self._count: int | None = None
        self._sized = threading.local()

    def follow_first_task(self) -> None:
        from ray._private import utils

        for name in ("set_num_threads_env_vars_if_unset", "set_omp_num_threads_if_unset"):
            if hasattr(utils, name):
                setattr(utils, name, self._then_size_pools(getattr(utils, name)))
        if self._openmp:  # its count belongs to a thread
            thread_class: Any = threading.Thread
            bootstrap = thread_class._bootstrap

            def size_and_bootstrap(thread: threading.Thread) -> None:
                self._size_for_this_thread()
                bootstrap(thread)

            thread_class._bootstrap = size_and_bootstrap

    def _then_size_pools(self, set_variables: Callable[[], Any]) -> Callable[[], Any]:
        @wraps(set_variables)
        def set_and_size() -> Any:
            result = set_variables()
            if self._count is None:
                self._size_for_process()
            self._size_for_this_thread()
            return result

        return set_and_size

    def _size_for_process(self) -> None:
        cores = len(os.sched_getaffinity(0))
        asked = os.environ.get(THREADS_VARIABLE, "").partition(",")[0].strip()
        self._count = max(1, int(asked)) if asked.isdecimal() else cores
        for set_threads in self._blas:
            set_threads(min(self._count, cores))
        if pyarrow := sys.modules.get("pyarrow"):
            pyarrow.set_cpu_count(self._count)

    def _size_for_this_thread(self) -> None:
        if self._count is None or getattr(self._sized, "is_done", False):
            return
        self._sized.is_done = True
        for set_threads in self._openmp:
            set_threads(self._count)

"""Imports in the server of `preload`, made so that a forked worker behaves as if it had made them itself.

Three things would differ: what the imports left open, their random seeds, and the sizes of their thread pools. Each has
a class here that repairs it after the fork, or else rules forking out.
"""

import ctypes
import fcntl
import gc
import os
import random
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any

from . import patches, runtime_env
from .worker import THREADS_VARIABLE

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

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_ALLOCATOR_THREAD = "jemalloc_bg_thd"  # PyArrow and Polars start it, and jemalloc does without it after a fork

# What these draw at import names nothing that workers share.
_HARMLESS_DRAWERS = frozenset({*sys.stdlib_module_names, "fastapi", "opentelemetry", "ray", "sympy", "torch"})
_NUMPY_SEED_BYTES = 16
_SMALLEST_RANDOM_TORCH_SEED = 2**32  # PyTorch picks a seed of 53 bits, and people pick small ones


class ForkableImports:
    """Make it after the process has opened all that it needs for itself."""

    def __init__(self) -> None:
        self._leftovers = _Leftovers()
        self._seeds = _Seeds()
        self._pools: _ThreadPools | None = None

    def add(self, modules: list[str]) -> str | None:
        """Imports them. Returns why this process must not be forked afterwards, if so."""
        if not modules:
            return None
        if not patches.PRELOAD_THREADS.available():
            return "this Ray sets its workers' thread counts in an unknown way"
        os.environ[THREADS_VARIABLE] = "1"  # so that no library starts threads. Each worker gets the raylet's variables
        earlier_libraries = _native_libraries()
        for name in modules:
            if obstacle := self._import(name):
                return f"importing {name} {obstacle}"
        libraries = _native_libraries()
        runtime_env.note_native_libraries(libraries - earlier_libraries)
        self._pools = _ThreadPools(libraries)
        return None

    def repair_child(self) -> None:
        if self._pools:
            self._leftovers.reopen_files()
            self._seeds.renew()
            self._pools.follow_first_task()

    def _import(self, name: str) -> str | None:
        try:
            with runtime_env.recording(), self._seeds.watching():
                import_module(name)
        except BaseException as error:
            return f"failed with {type(error).__name__}: {error}"
        gc.collect()  # closes the files that only garbage holds
        gc.freeze()  # the children's collections would copy every page, and the next one here would take longer
        if obstacle := self._leftovers.obstacle():
            return obstacle
        if self._seeds.has_drawn() or _ray_id_in_a_child() == _ray_id_in_a_child():
            return "draws a random value, which would be the same in all forked workers"
        return None


def _native_libraries() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return set(_LIBRARY.findall(maps.read()))


class _Leftovers:
    """What imports have left that a fork would lose, or share with all other workers. Make it before the imports.

    It reads /proc, so it covers native code too. A file that is open for reading is opened again in each worker.
    Anything else rules out forking: only another import could make a worker its own thread, socket or shared memory.
    """

    def __init__(self) -> None:
        self._earlier_descriptors = set(_open_files().items())
        self._earlier_memory = _shared_memory()
        self._offsets: dict[int, int] = {}  # by descriptor

    def obstacle(self) -> str | None:
        """Returns what the imports so far did that a forked worker cannot inherit."""
        opened = dict(_open_files().items() - self._earlier_descriptors)
        if any(path.startswith("/dev/nvidia") for path in opened.values()):
            return "initializes CUDA, which a forked worker could not use"
        if _has_other_threads():
            return "starts a thread, which a forked worker would lack"
        self._offsets = {}
        for descriptor, path in opened.items():
            if _is_file_for_reading(descriptor):
                self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
            elif path not in _STATELESS_DEVICES:
                return f"keeps {path} open, which forked workers would share"
        if _shared_memory() - self._earlier_memory:
            return "maps shared memory, which forked workers would all write to"
        return None

    def reopen_files(self) -> None:
        """Gives a forked child offsets of its own."""
        for descriptor, offset in self._offsets.items():
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def _open_files() -> dict[int, str]:
    paths = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            paths[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return paths


def _is_file_for_reading(descriptor: int) -> bool:
    is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY
    return is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _shared_memory() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        return {line for line in maps if line.split()[1] == b"rw-s"}


def _has_other_threads() -> bool:
    if _count_threads() == 1:
        return False
    # A library that knows of forks, such as OpenBLAS, ends its threads at one, and starts them again when it needs to.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return _count_threads() > 1


def _count_threads() -> int:
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            count += name.read().strip() != _ALLOCATOR_THREAD
    return count


class _Seeds:
    """Watches the imports in the server, and then renews the random generators in each of its children.

    A generator that an import seeded from the system's entropy gets a new seed in each worker. One that it gave a fixed
    seed keeps it, as in a new interpreter. A random value that an import has already drawn cannot be drawn again, so
    that module cannot be preloaded.
    """

    def __init__(self) -> None:
        self._global: Any = random.random.__self__  # type: ignore[attr-defined]
        self._fresh_states: dict[int, tuple[random.Random, object]] = {}  # of those with a random seed, by id
        self._harmless_ids: set[int] = set()  # of generators that may be drawn from
        self._fixed_global_state: Any = None
        self._numpy_entropy: set[int] = set()
        self._numpy_generators: list[Any] = []
        self._has_drawn = False
        self._note_seed(self._global, None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A module that keeps one of the wrappers still works afterwards: each only passes the call on."""
        seed = random.Random.seed

        def seed_and_note(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            self._note_seed(generator, a)
            caller = sys._getframe(1)
            if _is_called_by_tempfile(caller) or _package_being_imported(caller) in _HARMLESS_DRAWERS:
                self._harmless_ids.add(id(generator))

        wrappers = [
            (random.Random, "seed", seed_and_note),
            (random, "seed", seed_and_note.__get__(self._global)),
            (os, "urandom", self._noting(os.urandom)),
            (random, "_urandom", self._noting(os.urandom)),  # behind `secrets`, and so behind NumPy's seeds
            (tempfile, "mkdtemp", self._noting(tempfile.mkdtemp)),
            (tempfile, "mkstemp", self._noting(tempfile.mkstemp)),
            (sys.modules["ray.actor"], "ActorClassID", _UnseedingClassId),
        ]
        with ExitStack() as undo:
            for owner, name, wrapper in wrappers:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, wrapper)
            yield
        # Those of earlier imports may be frozen by now, which hides them from the search.
        self._numpy_generators += [each for each in self._find_numpy_generators() if each not in self._numpy_generators]
        is_global_fixed = id(self._global) not in self._fresh_states
        self._fixed_global_state = random.getstate() if is_global_fixed else None

    def has_drawn(self) -> bool:
        """Returns whether the imports so far hold a random value, which would be the same in all workers."""
        watched = [pair for key, pair in self._fresh_states.items() if key not in self._harmless_ids]
        from_python = any(random.Random.getstate(each) != state for each, state in watched)
        from_numpy = any(_has_advanced(each) for each in self._numpy_generators)
        return self._has_drawn or from_python or from_numpy

    def renew(self) -> None:
        for generator, _ in list(self._fresh_states.values()):
            random.Random.seed(generator)
        if self._fixed_global_state:
            random.setstate(self._fixed_global_state)  # Python has seeded it at the fork
        for generator in self._numpy_generators:
            generator.__init__()  # in place, and with a new seed sequence for `spawn`
        torch = sys.modules.get("torch")
        if torch and torch.default_generator.initial_seed() >= _SMALLEST_RANDOM_TORCH_SEED:
            torch.default_generator.seed()  # not torch.seed(), which also asks CUDA

    def _note_seed(self, generator: random.Random, seed: object) -> None:
        self._fresh_states.pop(id(generator), None)
        self._harmless_ids.discard(id(generator))
        if seed is None:
            self._fresh_states[id(generator)] = generator, random.Random.getstate(generator)

    def _noting(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        def draw_and_note(*arguments: Any, **keywords: Any) -> Any:
            drawn = draw(*arguments, **keywords)
            caller = sys._getframe(1)
            if arguments == (_NUMPY_SEED_BYTES,) and caller.f_code.co_name == "getrandbits":
                self._numpy_entropy.add(int.from_bytes(drawn, "big"))
            elif not _is_ours(caller) and _package_being_imported(caller) not in _HARMLESS_DRAWERS:
                self._has_drawn = True
            return drawn

        return draw_and_note

    def _find_numpy_generators(self) -> list[Any]:
        """Returns the bit generators, NumPy's global one too, whose seed is entropy that the imports drew."""
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is None:
            return []
        generators = [each for each in gc.get_objects() if issubclass(type(each), numpy_random.BitGenerator)]
        return [each for each in generators if self._is_drawn(getattr(each._seed_seq, "entropy", None))]

    def _is_drawn(self, entropy: object) -> bool:
        return isinstance(entropy, int) and entropy in self._numpy_entropy


class _UnseedingClassId:
    """`@ray.remote` on a class would seed Ray's native generator of ids, which nothing can seed again after a fork."""

    @staticmethod
    def from_random() -> Any:
        kind = sys.modules["ray"].ActorClassID
        return kind(os.urandom(kind.size()))


def _ray_id_in_a_child() -> bytes:
    """Two children draw the same one if that generator was seeded before they were forked."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, sys.modules["ray"].UniqueID.from_random().binary())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as pipe:
        return pipe.read()


def _has_advanced(generator: Any) -> bool:
    return repr(generator.state) != repr(type(generator)(generator._seed_seq).state)


def _is_called_by_tempfile(constructor: FrameType) -> bool:
    """Its generator serves even `gettempdir()`. What matters is whether a name is kept, as from `mkdtemp()`."""
    return constructor.f_back is not None and constructor.f_back.f_globals is vars(tempfile)


def _is_ours(caller: FrameType) -> bool:
    """An import may have to fetch its library, and the stream for that needs a nonce."""
    return str(caller.f_globals.get("__name__")).startswith("zoo_cluster.")


def _package_being_imported(frame: FrameType | None) -> str | None:
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else None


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

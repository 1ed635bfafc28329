"""Gives each worker random generators of its own, although the server of `preload` made them once for all.

A generator that an import seeded from the system's entropy gets a new seed in each worker. One that it gave a fixed
seed keeps it, as in a new interpreter. A random value that an import has already drawn cannot be drawn again, so that
module cannot be preloaded.
"""

import gc
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# What these draw at import names nothing that workers share.
_HARMLESS_DRAWERS = frozenset({*sys.stdlib_module_names, "fastapi", "opentelemetry", "ray", "sympy", "torch"})
_NUMPY_SEED_BYTES = 16
_SMALLEST_RANDOM_TORCH_SEED = 2**32  # PyTorch picks a seed of 53 bits, and people pick small ones


class Seeds:
    """Watches the imports in the server, and then renews the generators in each of its children."""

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
        ]
        with ExitStack() as undo:
            for owner, name, wrapper in wrappers:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, wrapper)
            yield
        self._numpy_generators = self._find_numpy_generators()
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
            elif _package_being_imported(caller) not in _HARMLESS_DRAWERS:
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


def _has_advanced(generator: Any) -> bool:
    return repr(generator.state) != repr(type(generator)(generator._seed_seq).state)


def _is_called_by_tempfile(constructor: FrameType) -> bool:
    """Its generator serves even `gettempdir()`. What matters is whether a name is kept, as from `mkdtemp()`."""
    return constructor.f_back is not None and constructor.f_back.f_globals is vars(tempfile)


def _package_being_imported(frame: FrameType | None) -> str | None:
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else None

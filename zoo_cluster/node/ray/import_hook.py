"""Acts when the user imports a module, in a driver or a worker. Importing it here would add a second to every start."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]
Wrapper = Callable[[ModuleType], AbstractContextManager[None]]


def after_import(name: str, action: Action, undo: ExitStack) -> None:
    """Calls `action` with the module now if it is loaded, and otherwise when it is, unless `undo` is closed first."""
    if name in sys.modules:
        action(sys.modules[name])
        return

    @contextmanager
    def then_act(module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    around_import(name, then_act, undo)


def around_import(name: str, wrapper: Wrapper, undo: ExitStack) -> None:
    """Has a later import of the module run inside `wrapper`, unless `undo` is closed first."""
    finder: Any = _Finder(name, wrapper)
    sys.meta_path.insert(0, finder)
    undo.callback(sys.meta_path.remove, finder)


class _Finder:
    def __init__(self, name: str, wrapper: Wrapper) -> None:
        self._name = name
        self._wrapper = wrapper
        self._searching = threading.local()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Not every search leads to an import: libraries also ask whether a module is installed."""
        if name != self._name or name in sys.modules or getattr(self._searching, "is_on", False):
            return None
        self._searching.is_on = True  # the search below comes here again
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.is_on = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_wrapped(module: ModuleType) -> None:
            if module.__name__ != self._name:  # a loader may serve several modules
                execute(module)
                return
            with self._wrapper(module):
                execute(module)

        spec.loader.exec_module = execute_wrapped
        return spec

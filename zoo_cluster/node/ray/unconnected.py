"""Runs in a Spark task whose function mentions Ray: see `driver/spark/udfs.py`.

Its text travels with that function, so it may import only the standard library.
"""

import importlib.machinery
import importlib.util
import pickle
import sys
from contextlib import suppress
from typing import Any

MESSAGE = (
    "Spark tasks are not connected to Ray, so a UDF cannot call it. "
    "Call Ray from the driver, or pass the DataFrame through ctx.map_batches()."
)


def load(pickled: bytes) -> Any:
    if "zoo_cluster.driver.spark.udfs" in sys.modules:  # the driver reads it back
        pass
    elif "ray._private.auto_init_hook" in sys.modules:
        _refuse_without_session()
    elif not any(type(finder).__name__ == _Finder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    return pickle.loads(pickled)


def _refuse_without_session() -> None:
    ray: Any = sys.modules["ray"]

    def require_session(*_: object) -> None:
        if not ray._private.worker.global_worker.connected:
            raise RuntimeError(MESSAGE)

    with suppress(AttributeError):  # the driver has warned of that
        ray._private.auto_init_hook.auto_init_ray = require_session
        ray._private.worker.Worker.check_connected = require_session


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "ray":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":  # and not a search for it
                raise ModuleNotFoundError(f"No module named 'ray'. {MESSAGE}", name=name)
            return None
        execute = spec.loader.exec_module

        def execute_and_guard(module: Any) -> None:
            execute(module)
            _refuse_without_session()

        spec.loader.exec_module = execute_and_guard
        return spec

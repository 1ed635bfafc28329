"""Whether a worker with a runtime_env can be forked: nothing that it changes may have been read already."""

import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# Native code reads these as it loads, where no hook sees it.
_READ_BY_INTERPRETER = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "HOME", "MALLOC_", "GLIBC_", "GRPC_", "OPENSSL_", "SSL_")
_READ_BY_NUMERIC_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_", "ARROW_", "MIMALLOC_", "JE_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "TF_", "XLA_", "JAX_"),
)
# Their variables have those prefixes. Any other library is searched for a variable's name.
_NUMERIC_LIBRARY = re.compile(r"/(numpy|scipy|pandas|pyarrow|sklearn|scikit_learn|torch|nvidia|lib-dynload)(\.libs)?/")
# A forked worker applies the first two itself, and Ray makes every worker's output unbuffered.
_HANDLED = ("PYTHONPATH", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")
_READ_AT_START = ("sitecustomize", "usercustomize")

_read_variables: set[str] = set()
_read_prefixes = list(_READ_BY_INTERPRETER)
_other_libraries: list[str] = []
_sought_modules: set[str] = set()  # also those that were not found


class _ImportSpy:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        _sought_modules.add(name)


@contextmanager
def recording() -> Iterator[None]:
    """Notes the variables that Python code reads meanwhile, and the modules that it looks for."""
    environ_class: Any = type(os.environ)
    read = environ_class.__getitem__
    spy: Any = _ImportSpy()

    def read_and_note(environ: Any, name: Any) -> Any:
        _read_variables.add(os.fsdecode(name))
        return read(environ, name)

    environ_class.__getitem__ = read_and_note
    sys.meta_path.insert(0, spy)
    try:
        yield
    finally:
        sys.meta_path.remove(spy)
        environ_class.__getitem__ = read


def note_native_libraries(paths: Iterable[str]) -> None:
    """Notes those that `preload` has loaded."""
    _read_prefixes.extend(_READ_BY_NUMERIC_LIBRARIES)
    _other_libraries.extend(path for path in paths if not _NUMERIC_LIBRARY.search(path))


def obstacle_in_variables(changed: Iterable[str]) -> str | None:
    for name in sorted(changed):
        if name in _HANDLED:
            continue
        if name in _read_variables or name.startswith(tuple(_read_prefixes)):
            return f"sets {name}, which is read as Python starts or as a module is imported"
        if library := next((path for path in _other_libraries if _mentions(path, name)), None):
            return f"sets {name}, which {os.path.basename(library)} may have read as it was preloaded"
    return None


def _mentions(library: str, name: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(os.fsencode(name)) >= 0
    except OSError:
        return True


def obstacle_in_module_path(old: list[str], new: list[str]) -> str | None:
    """Both are the absolute entries of a PYTHONPATH."""
    if [entry for entry in new if entry in old] != old:
        return "takes folders off PYTHONPATH, or changes their order"
    settled = {*sys.modules, *_sought_modules, *_READ_AT_START} - {"__main__"}
    for entry in new:
        if entry in old or not os.path.exists(entry):
            continue
        try:
            names = {name.partition(".")[0] for name in os.listdir(entry) if _is_importable(entry, name)}
        except OSError:
            return "puts something on PYTHONPATH that is no readable folder"
        if shadowing := names & settled:
            return f"brings a module {min(shadowing)}, which was imported from elsewhere"
    return None


def _is_importable(folder: str, name: str) -> bool:
    is_package = os.path.exists(os.path.join(folder, name, "__init__.py"))
    return is_package or name.endswith((".py", ".pyc", ".so"))

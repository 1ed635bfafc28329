"""Makes what works in a Spark task work in a Ray task: `SparkFiles`, a shipped file by its name, and a broadcast."""

import os
import pickle
import re
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, wraps
from types import ModuleType
from typing import Any

from ..node.executor import SPARK_FILES
from ..node.linux.node_dir import MARKER
from ..node.ray.import_hook import after_import
from ..wire.messages.environment import FindSparkFile, Found
from ..wire.stream import Done
from . import added_files, installed, own_code
from .added_files import AddedFile

KEPT_BROADCASTS = 4  # by one worker, for later tasks
# What Spark and YARN keep for themselves in the folder that has the shipped files.
_NOT_SHIPPED = re.compile(r"(\.|__).*|std(out|err).*|tmp|container_tokens|(launch|default)_container.*\.sh")


def install() -> None:
    """Runs in each worker, which is in its working_dir by now."""
    after_import("pyspark", _set_up_spark_files, ExitStack())
    if SPARK_FILES not in os.environ:
        return
    change_folder = os.chdir

    @wraps(change_folder)
    def change_folder_and_link(path: Any) -> None:
        change_folder(path)
        _link_shipped_files()

    os.chdir = change_folder_and_link  # Tune and Train move each trial into a folder of its own
    _link_shipped_files()


def _link_shipped_files() -> None:
    """Gives a working folder that Ray has made the files that Spark has put into its own."""
    with suppress(OSError):
        if not os.getcwd().startswith(os.path.realpath(os.path.join(os.environ[MARKER], "ray")) + "/"):
            return
        for entry in installed.listing(os.environ[SPARK_FILES]):
            if not _NOT_SHIPPED.fullmatch(entry.name):
                with suppress(FileExistsError):
                    os.symlink(entry.path, entry.name)


def _set_up_spark_files(pyspark: ModuleType) -> None:
    spark_files = getattr(pyspark, "SparkFiles", None)  # pyspark-client has none
    if spark_files is None:
        return
    spark_files._is_running_on_worker = True
    spark_files._root_directory = os.environ.get(SPARK_FILES, os.curdir)
    on_executor = spark_files.get

    def get(filename: str) -> str:
        path = str(on_executor(filename))
        return path if os.path.exists(path) else _from_the_driver(filename) or path

    spark_files.get = staticmethod(get)


def _from_the_driver(filename: str) -> str | None:
    """Spark gives an executor a new file only with its next Spark task."""
    depot = added_files.node_depot()
    program = own_code.program_in(os.environ)
    if depot is None or program is None:
        return None
    name, _, within = filename.partition("/")
    found = depot.ask(FindSparkFile(program.id, name), Found | Done, program.address)
    return os.fspath(AddedFile(found, program.address, within)) if isinstance(found, Found) else None


class SharedValue:
    """What a task gets for a broadcast. Spark keeps the pickled value in a file, which is fetched at first use."""

    def __init__(self, file: AddedFile | None, pickled: bytes = b"") -> None:
        self._file = file
        self._pickled = pickled

    @cached_property
    def value(self) -> Any:
        return _load(self._file or self._pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedValue, (self._file, self._pickled)


@lru_cache(KEPT_BROADCASTS)
def _load(stored: AddedFile | bytes) -> Any:
    if isinstance(stored, bytes):
        return pickle.loads(stored)
    with open(stored, "rb") as file:
        return pickle.load(file)

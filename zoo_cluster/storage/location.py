"""Turns the setting `storage` into a path and a PyArrow file system."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..wire.errors import ConfigError

DEFAULT_FOLDER = "~/ray_results"


class Storage(Mapping[str, Any]):
    """The keywords for `RunConfig(**storage)`, in Train and in Tune. Ray Data takes `path` and `filesystem`."""

    def __init__(self, path: str, filesystem: Any) -> None:
        self.path = path
        self.filesystem = filesystem

    def _keywords(self) -> dict[str, Any]:
        return {"storage_path": self.path, "storage_filesystem": self.filesystem}

    def __getitem__(self, keyword: str) -> Any:
        return self._keywords()[keyword]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keywords())

    def __len__(self) -> int:
        return len(self._keywords())

    def __repr__(self) -> str:
        return f"<Storage: {self.path} on {self.filesystem.type_name}>"


def is_uri(location: str) -> bool:
    return not os.path.isabs(location)


def resolve(setting: str | None) -> str:
    """Returns a location: a URI, or the absolute path of a folder on the driver."""
    if setting is not None and "://" in setting:
        return setting
    return os.path.abspath(os.path.expanduser(setting or DEFAULT_FOLDER))


def open_storage(location: str) -> Storage:
    try:
        import pyarrow.fs
    except ImportError:
        raise ConfigError("storage needs pyarrow. Install ray[train] on the driver and on the executors.") from None
    if not is_uri(location):
        from .filesystem import DriverFolderHandler

        return Storage(location, pyarrow.fs.PyFileSystem(DriverFolderHandler(location)))
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(location)
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        reason = str(error).replace(location, without_query(location))
        raise ConfigError(f"storage: PyArrow cannot open {without_query(location)}: {reason}") from None
    return Storage(path, filesystem)


def without_query(uri: str) -> str:
    """For messages, because a query may hold a signature."""
    return uri.partition("?")[0]

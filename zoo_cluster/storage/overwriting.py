"""Refuses to overwrite a folder that the same Dataset has yet to read, as Spark does. It runs where the write starts.

Ray empties the folder first, then reads no rows from it, and reports success.
"""

from typing import Any

from . import program
from .handler import FolderHandler


def refuse_own_input(dataset: Any, sink: Any) -> None:
    if program.driver() is None or getattr(sink, "mode", None) != "overwrite" or not hasattr(sink, "unresolved_path"):
        return
    target = _unwrapped(sink.filesystem)
    emptied = _absolute(target, sink.path)
    for source in dataset._logical_plan.sources():
        filesystem, paths = _files_of(source)
        filesystem = _unwrapped(filesystem)
        path = next((path for path in paths if overlaps(_absolute(filesystem, path), emptied)), None)
        if path and _is_one_store(filesystem, target, emptied):
            raise ValueError(
                f"This Dataset reads {path}, which overwriting {sink.path} would delete first. "
                "Write to another folder, or call materialize() before the write."
            )


def overlaps(read: str, emptied: str) -> bool:
    """A subfolder of what is read counts only if it is a partition. Readers skip many others."""
    read = read.rstrip("/") + "/"
    emptied = emptied.rstrip("/") + "/"
    return read.startswith(emptied) or (emptied.startswith(read) and "=" in emptied.removeprefix(read))


def _files_of(source: Any) -> tuple[Any, list[str]]:
    """Ray has three kinds of file reader. A source of another kind, such as materialized blocks, has no paths."""
    if hasattr(source, "file_indexer"):
        return source.filesystem, source.paths
    reader = getattr(source, "datasource", None) or getattr(source, "_datasource", None)
    filesystem = getattr(reader, "_filesystem", None)
    if reader is None or filesystem is None:
        return None, []
    return filesystem, reader._paths() if hasattr(reader, "_paths_ref") else getattr(reader, "_pq_paths", [])


def _unwrapped(filesystem: Any) -> Any:
    """Ray puts its retries around a file system."""
    return filesystem.unwrap() if hasattr(filesystem, "unwrap") else filesystem


def _absolute(filesystem: Any, path: str) -> str:
    """The handler of plain paths leaves relative ones so."""
    handler = getattr(filesystem, "handler", None)
    return FolderHandler.normalize_path(handler, path) if isinstance(handler, FolderHandler) else path


def _is_one_store(first: Any, second: Any, folder: str) -> bool:
    """One store may have two names, as `hdfs:///` has. The folder's time of change then tells."""
    if first.type_name == second.type_name:
        return True
    try:
        changed_at = first.get_file_info(folder).mtime_ns
    except PermissionError:  # a reader may reach only its own paths
        return False
    return bool(changed_at) and changed_at == second.get_file_info(folder).mtime_ns

"""Decides who opens a URI: Spark's connector, through a gateway (`hadoop/`), or PyArrow with its own credentials.

What PyArrow and Ray opened before stays theirs. All else goes through Spark, if that has a connector for the scheme.
"""

import errno
import os
import re
from contextlib import suppress
from typing import Any

import pyarrow.fs

from ..wire.errors import ConfigError
from ..wire.parsers import without_query
from . import program
from .filesystem import HadoopHandler
from .hadoop import driver_jvm
from .hadoop.folder import HadoopFolder

NEVER_THROUGH_SPARK = ("file", "local", "s3", "gcs", "http", "https", "hf", "example", "mock")
MACHINE_NAME_FILE = "/sys/class/dmi/id/product_name"
_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(?://([^/]*)|(?=/))(.*)", re.DOTALL)
_HIDDEN = (".", "_")
_KNOWN_TO_PYARROW = ("gs", "abfs", "abfss")
_GLOB = re.compile(r"[*?\[{]")
_GOOGLE_CREDENTIALS = "~/.config/gcloud/application_default_credentials.json"


def open_uri(uri: str) -> tuple[Any, str]:
    """Returns the file system and the path."""
    if located := _for_spark(uri):
        root, path = located
        return pyarrow.fs.PyFileSystem(HadoopHandler(root)), path
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        reason = str(error).replace(uri, without_query(uri))
        scheme = uri.partition(":")[0].lower()
        advice = "" if scheme in NEVER_THROUGH_SPARK else f" Spark has no connector for {scheme}: add its jars."
        raise ConfigError(f"PyArrow cannot open {without_query(uri)}: {reason}.{advice}") from None
    return filesystem, path


def for_library(named: Any, expands_globs: bool = False, needs_nodes: bool = True) -> tuple[Any, Any]:
    """Returns the path or paths for one of Ray's libraries, with their file system. That is None for Ray's own."""
    uris = named if isinstance(named, list) else [named]
    has_gateway = program.driver() or (not needs_nodes and driver_jvm.own_context())
    if not has_gateway or not uris or not _for_spark(uris[0]):
        return named, None
    roots, paths = zip(*(_split(uri) or ("", uri) for uri in uris), strict=True)
    if len(set(roots)) > 1:
        first, second, *_ = (root or "a plain path" for root in dict.fromkeys(roots))
        raise ValueError(f"One call cannot use both {first} and {second}. Read each, and join them with union().")
    filesystem = pyarrow.fs.PyFileSystem(HadoopHandler(roots[0]))
    if expands_globs and any(map(_GLOB.search, paths)):
        return [match for path in paths for match in _expand(filesystem, roots[0], path)], filesystem
    return list(paths) if isinstance(named, list) else paths[0], filesystem


def _expand(filesystem: Any, root: str, path: str) -> list[str]:
    if not _GLOB.search(path) or filesystem.get_file_info(path).type != pyarrow.fs.FileType.NotFound:
        return [path]
    matches = [match for match in HadoopFolder(root).glob(path) if not _is_hidden(match, pattern=path)]
    if not matches:
        raise FileNotFoundError(errno.ENOENT, "No file matches this pattern", root + path)
    return matches


def _is_hidden(match: str, pattern: str) -> bool:
    """Such names are of unfinished files. Ray skips them only in a folder that it lists itself."""
    pairs = zip(reversed(match.split("/")), reversed(pattern.rstrip("/").split("/")), strict=False)
    return any(
        name.startswith(_HIDDEN) and not wanted.startswith(_HIDDEN) and "=" not in name for name, wanted in pairs
    )


def _split(uri: object) -> tuple[str, str] | None:
    """Returns the root and the path. As in Spark, a `%` or a `?` is a part of the path."""
    match = _URI.fullmatch(uri) if isinstance(uri, str) else None
    if match is None:
        return None
    scheme, authority, path = match.groups()
    return f"{scheme.lower()}://{authority or ''}", path or "/"


def _for_spark(uri: Any) -> tuple[str, str] | None:
    located = _split(uri)
    if located is None:
        return None
    root, _ = located
    scheme = root.partition(":")[0]
    if scheme in NEVER_THROUGH_SPARK or (scheme == "gs" and _pyarrow_has_google_credentials(uri)):
        return None
    try:
        return located if HadoopFolder(root).has_connector() else None
    except OSError as error:
        if error.errno == errno.ENOTCONN and scheme in _KNOWN_TO_PYARROW:
            return None
        raise


def _pyarrow_has_google_credentials(uri: str) -> bool:
    """Looks where Google's library would, but asks no metadata server: a machine's name tells whether it has one."""
    if uri.lower().startswith("gs://anonymous@") or "?" in uri or "GOOGLE_APPLICATION_CREDENTIALS" in os.environ:
        return True
    with suppress(OSError), open(MACHINE_NAME_FILE) as product:
        if product.read().startswith("Google"):
            return True
    return os.path.exists(os.path.expanduser(_GOOGLE_CREDENTIALS))

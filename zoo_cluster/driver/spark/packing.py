"""Packs a Python environment for the executors, in the user's process, before Spark starts.

That takes minutes, so the archive is kept in the user's cache, under a fingerprint of the environment's files.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ...wire.errors import ConfigError

CONDA_TIMEOUT_S = 60
# Spark ships its own jars, and PySpark's copy of them is most of an environment.
_PYSPARK_JARS = "lib/*/site-packages/pyspark/jars/*"


def as_uri(path: str) -> str:
    if "://" in path:
        return path
    return Path(path).absolute().as_uri()


def packed_environment(conda_name: str | None) -> str:
    """Returns the path of an archive of that conda environment, or with None of the environment that runs this."""
    prefix = Path(_conda_prefix(conda_name) if conda_name else sys.prefix)
    is_conda = _is_conda(prefix)
    is_venv = (prefix / "pyvenv.cfg").is_file()
    if not is_conda and not is_venv:
        raise ConfigError(
            f"{prefix} is neither a conda environment nor a venv, so it cannot be packed. Pass penv_archive."
        )
    stem = hashlib.sha256(bytes(prefix)).hexdigest()[:12]
    cache = _cache_folder()
    archive = cache / f"{stem}-{_fingerprint(prefix)}.tar.gz"
    if archive.exists():
        return str(archive)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        partial = os.path.join(scratch, archive.name)
        _pack(prefix, partial, is_conda)
        for outdated in cache.glob(f"{stem}-*.tar.gz"):
            outdated.unlink(missing_ok=True)
        os.replace(partial, archive)
    return str(archive)


def _is_conda(prefix: str | Path) -> bool:
    return os.path.isdir(os.path.join(prefix, "conda-meta"))


def _pack(prefix: Path, output: str, is_conda: bool) -> None:
    options: dict[str, Any] = {"compress_level": 1, "filters": [("exclude", _PYSPARK_JARS)]}
    if is_conda:
        packer = _import_packer("conda_pack")
        options.update(ignore_editable_packages=True, ignore_missing_files=True, n_threads=-1)
    else:
        packer = _import_packer("venv_pack")
    try:
        packer.pack(prefix=str(prefix), output=output, **options)
    except Exception as error:
        raise ConfigError(f"{prefix} cannot be packed: {error}") from error


def _import_packer(name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"Packing an environment needs {error.name}. Run `pip install 'zoo_cluster[yarn]'`."
        ) from None


def _cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for base in (user_cache, tempfile.gettempdir()):
        folder = Path(base) / f"zoo_cluster-{os.getuid()}"
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid == os.getuid() and os.access(folder, os.W_OK):
                return folder
    raise ConfigError("There is no writable folder for the packed environment. Set XDG_CACHE_HOME.")


def _fingerprint(prefix: Path) -> str:
    """Returns a text that changes when any file of the environment does, bytecode aside."""
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(prefix):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(files):
            status = os.lstat(os.path.join(folder, name))
            digest.update(os.fsencode(f"{folder}/{name} {status.st_size} {status.st_mtime_ns}\n"))
    return digest.hexdigest()[:16]


def _conda_prefix(name: str) -> str:
    """Returns the folder of a conda environment, which is given by name or by path."""
    if _is_conda(name):
        return os.path.abspath(name)
    prefixes = {}
    if _is_conda(sys.prefix):
        prefixes[os.path.basename(sys.prefix)] = sys.prefix
    for tool in _conda_tools():
        if name in prefixes:
            break
        prefixes.update(_list_environments(tool))
    if name not in prefixes:
        found = ", ".join(sorted(prefixes)) or "none"
        raise ConfigError(f"There is no conda environment {name!r}. Those found are: {found}.")
    return prefixes[name]


def _conda_tools() -> list[str]:
    tools = [os.environ.get("CONDA_EXE"), os.environ.get("MAMBA_EXE")]
    tools += [shutil.which(name) for name in ("conda", "mamba", "micromamba")]
    return [tool for tool in tools if tool]


def _list_environments(tool: str) -> dict[str, str]:
    """Returns the folders of the environments that this tool knows, by name."""
    try:
        output = subprocess.check_output([tool, "env", "list", "--json"], timeout=CONDA_TIMEOUT_S)
        folders = json.loads(output)["envs"]
    except (OSError, ValueError, KeyError, subprocess.SubprocessError):
        return {}
    prefixes = {os.path.basename(folder): folder for folder in folders}
    if folders:
        prefixes["base"] = folders[0]
    return prefixes

"""The RocksDB store in which a GCS keeps its state, so that a new GCS can go on from there."""

import os

from . import patches
from .options import Options

FOLDER_NAME = "gcs-store"  # in Ray's temp folder
_USERS_VARIABLES = ("RAY_gcs_storage", "RAY_REDIS_ADDRESS")
_SESSION_FILE = "session_name"  # Ray writes it once the GCS has stored its first value


def can_be_used(options: Options) -> bool:
    """Returns whether this Ray has the store, and the user has chosen no other. It imports Ray."""
    chosen_by_variable = any(name in os.environ for name in _USERS_VARIABLES)
    if chosen_by_variable or "gcs_storage" in options.get("system-config", {}):
        return False
    return patches.GCS_STORE.available()


def with_store(options: Options) -> Options:
    """Uses the system config, because tasks would inherit variables and pass them on to any Ray that they start."""
    store = {"gcs_storage": "rocksdb", "gcs_storage_path": _folder(options)}
    return options | {"system-config": options.get("system-config", {}) | store}


def never_worked(options: Options) -> bool:
    """Returns whether a GCS has made the store, but could keep nothing in it."""
    folder = _folder(options)
    return os.path.exists(folder) and not os.path.exists(os.path.join(folder, _SESSION_FILE))


def _folder(options: Options) -> str:
    return os.path.join(options["temp-dir"], FOLDER_NAME)

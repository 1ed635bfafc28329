"""Ray imports this in each worker, forked or not, before its first task. See `options.with_worker_preload`."""

import os
from contextlib import suppress

from ..linux.node_dir import MARKER
from . import lost_connections

if MARKER in os.environ:
    with suppress(RuntimeError):  # no thread can be started, which must not end the worker
        lost_connections.watch(os.environ[MARKER])

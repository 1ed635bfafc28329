"""A program's own `ray.init()`, which was written to start Ray on a laptop, joins the cluster of its process.

It connects through the session. So it gets the driver's raylet, a connect that ends if the head dies meanwhile, and a
new session after that. Any other address than the cluster's is left to Ray, and so is the init of a forked child.
"""

import functools
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..wire.errors import ClusterError
from .ray import driver
from .ray_session import RaySession

# Ray refuses these for a cluster that runs. `resources` stays refused, because tasks would wait for them for good.
LAPTOP_SIZES = ("num_cpus", "num_gpus", "object_store_memory")


def redirect(
    session: RaySession, await_ray: Callable[[], None], defaults: Callable[[], Mapping[str, Any]]
) -> Callable[[], None]:
    """Returns what undoes it. The program's keywords go on top of the `defaults`."""
    import ray

    plain_init = ray.init
    own_pid = os.getpid()

    @functools.wraps(plain_init)
    def init(address: str | None = None, **keywords: Any) -> Any:
        is_for_the_cluster = address in (None, "auto", os.environ.get("RAY_ADDRESS"))
        is_second_init = driver.is_connected() and not session.is_unused  # as on a laptop, any Ray call is a first
        if not is_for_the_cluster or session.is_on_own_thread or is_second_init or os.getpid() != own_pid:
            return plain_init(address, **keywords)
        if sizes := [name for name in LAPTOP_SIZES if keywords.pop(name, None) is not None]:
            warnings.warn(f"ray.init() ignores {', '.join(sizes)}: the cluster has its size already.", stacklevel=2)
        keywords.pop("ignore_reinit_error", None)
        await_ray()
        if keywords or not driver.is_connected():
            try:
                session.renew({**defaults(), **keywords})
            except ClusterError as error:
                raise (error.__cause__ or error) from None  # what Ray raises for a wrong keyword
        session.is_unused = False
        return _context_of_session(plain_init)

    ray.init = init
    return functools.partial(setattr, ray, "init", plain_init)


def _context_of_session(plain_init: Callable[..., Any]) -> Any:
    """Returns what `ray.init` does. Asking a second time is the public way to get it.

    That also makes SIGTERM an orderly exit, as on a laptop. But a handler of the script's own stays.
    """
    own_handler = signal.getsignal(signal.SIGTERM)
    disabled_level = logging.root.manager.disable
    logging.disable(max(disabled_level, logging.INFO))
    try:
        return plain_init(ignore_reinit_error=True, configure_logging=False)
    finally:
        logging.disable(disabled_level)
        if callable(own_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, own_handler)

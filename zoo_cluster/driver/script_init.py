"""Makes a script's own `ray.init()` connect through its Ray session, under `zoo-cluster run`.

So the script gets the driver's raylet, a connect that ends if the head dies meanwhile, and a new session after that.
"""

import functools
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from ..wire.errors import ClusterError
from .ray import driver
from .ray_session import RaySession


def redirect_init(session: RaySession, await_ray: Callable[[], None]) -> None:
    """Any other address than the cluster's is left to Ray, and so is the init of a forked child."""
    import ray

    plain_init = ray.init
    own_pid = os.getpid()

    @functools.wraps(plain_init)
    def init(address: str | None = None, **keywords: Any) -> Any:
        is_for_the_cluster = address in (None, "auto", os.environ.get("RAY_ADDRESS"))
        if not is_for_the_cluster or session.is_on_own_thread or driver.is_connected() or os.getpid() != own_pid:
            return plain_init(address, **keywords)
        await_ray()
        try:
            session.renew({"namespace": None, **keywords})
        except ClusterError as error:
            raise (error.__cause__ or error) from None  # what Ray raises for a wrong keyword
        return _context_of_session(plain_init)

    ray.init = init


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

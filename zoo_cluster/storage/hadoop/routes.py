"""Which gateway a process uses. It is the first of these that there is:

1. the one in its own Spark JVM;
2. its node's, on an executor;
3. the one in the owner's JVM, from the driver's host and account;
4. an executor's, through a tunnel. That is for a client elsewhere, and for the driver under Spark Connect.

A process hands the driver's configuration and tokens to its gateway at its first use of each root. It does so again
after a failure that this may mend: the gateway has died, or a token was refused.
"""

import errno
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from ...node.block_store import BlockStore
from ...wire import network
from ...wire.messages.storage import Endpoint, GatewayAddress, HadoopAccess
from .. import program
from ..remote import RemoteFolder
from . import driver_jvm, node_jvm
from .gateway import NO_CREDENTIALS, Dial, Session, on_loopback
from .service import access_from

_MAY_BE_OUTDATED = (NO_CREDENTIALS, errno.EPROTONOSUPPORT)
Result = TypeVar("Result")
NO_ROUTE = "This URI needs Spark's connector. Use it in a process with a Spark session, or in a running cluster"


@dataclass(frozen=True)
class _Route:
    address: GatewayAddress
    problem: str  # why the driver has no token of its own for the root
    dial: Dial = on_loopback


_routes: dict[tuple[object, str], _Route] = {}
os.register_at_fork(after_in_child=_routes.clear)


def attempt(root: str, work: Callable[[Session], Result]) -> tuple[Session, Result]:
    """Calls `work` with a new session, which the caller closes. After one of those failures it is called again."""
    key = driver_jvm.own_context() or getattr(program.driver(), "port", None), root
    if key in _routes:
        try:
            return _try(_routes[key], work)
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno not in _MAY_BE_OUTDATED:
                raise
    route = _routes[key] = _find(root)
    try:
        return _try(route, work)
    except OSError as error:
        if error.errno == errno.EIO:  # the user may now correct the configuration
            _routes.pop(key, None)
        if error.errno == NO_CREDENTIALS and route.problem:
            raise OSError(NO_CREDENTIALS, f"{error.strerror}. {route.problem}") from None
        raise


def _try(route: _Route, work: Callable[[Session], Result]) -> tuple[Session, Result]:
    session = Session(route.address, route.dial)
    try:
        return session, work(session)
    except BaseException:
        session.close()
        raise


def _find(root: str) -> _Route:
    driver = program.driver()
    if context := driver_jvm.own_context():
        return _in_drivers_jvm(driver_jvm.start(context, driver.port_range if driver else None), root)
    if driver is None:
        raise OSError(errno.ENOTCONN, NO_ROUTE)
    if node_jvm.is_possible():
        return _Route(*on_this_node(root))
    if address := driver_jvm.ask_owner(driver.secret):
        return _in_drivers_jvm(address, root)
    return _through_executor(driver, root)


def _in_drivers_jvm(address: GatewayAddress, root: str) -> _Route:
    access = access_from(address, root)
    _configure(address, access, {})
    return _Route(address, access.problem)


def on_this_node(root: str) -> tuple[GatewayAddress, str]:
    driver = program.driver()
    assert driver is not None
    access = RemoteFolder(driver).hadoop_access(root)
    address = node_jvm.ensure_running(access, driver.port_range)
    _configure(address, access, node_jvm.own_properties())
    return address, access.problem


def _configure(address: GatewayAddress, access: HadoopAccess, own_properties: dict[str, str]) -> None:
    properties = [word for pair in (access.properties | own_properties).items() for word in pair]
    with closing(Session(address)) as session:
        session.call("configure", access.user, access.tokens, *properties)


def _through_executor(driver: Endpoint, root: str) -> _Route:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from ...node.ray import gcs

    published = gcs.read_membership() if ray.is_initialized() else None
    if not published or not published.membership.members:
        raise OSError(errno.ENOTCONN, "This URI needs Spark's connector, and no node on an executor runs now")
    node = published.membership.members[0]
    ip, _ = network.split(node.address)
    there = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
    try:
        address, problem = ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(on_this_node).remote(root))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    store = next(each for each in published.block_stores if network.split(each)[0] == ip)
    return _Route(address, problem, BlockStore(store, driver.secret).open_tunnel)

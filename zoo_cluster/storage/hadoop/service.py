"""The driver's Hadoop configuration and tokens, for the nodes. It runs on threads of the controller's process.

It talks to the gateway in the driver's JVM, and needs the owner's Python only to start that. So tokens go on reaching
the nodes while the user's code holds the GIL.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from ...wire.messages.owner import DriverHadoop
from ...wire.messages.storage import GatewayAddress, HadoopAccess
from . import driver_jvm, gateway

TOKEN_INTERVAL_S = 1.0


def access_from(address: GatewayAddress, root: str) -> HadoopAccess:
    """Asks a gateway in the driver's JVM, which first gets a token for the root if it can."""
    problem, user, tokens, *properties = gateway.call(address, "access", root)
    return HadoopAccess(dict(zip(properties[::2], properties[1::2], strict=True)), user, tokens, problem)


class HadoopService:
    """`on_tokens` gets them in base64 whenever they have changed, on a thread of its own."""

    def __init__(self, hadoop: DriverHadoop, secret: str, on_tokens: Callable[[str], None]) -> None:
        self._hadoop = hadoop
        self._secret = secret
        self._on_tokens = on_tokens
        self._is_closed = threading.Event()

    def start(self) -> None:
        if self._hadoop.secure_root is not None:
            threading.Thread(target=self._follow_tokens, name="zoo_cluster-tokens", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def access(self, root: str) -> HadoopAccess:
        hadoop = self._hadoop
        found = access_from(self._address, root) if hadoop.has_jvm else HadoopAccess(hadoop.properties)
        source = driver_jvm.source_of("Gateway")
        return HadoopAccess(found.properties, found.user, found.tokens, found.problem, source, hadoop.jars)

    @cached_property
    def _address(self) -> GatewayAddress:
        address = driver_jvm.ask_owner(self._secret)
        if address is None:
            raise ConnectionError("The cluster's driver has ended")
        return address

    def _follow_tokens(self) -> None:
        known = None
        while not self._is_closed.is_set():
            with suppress(OSError):  # a call that lacks a token reports the cause
                if known is None:
                    gateway.call(self._address, "access", self._hadoop.secure_root)
                [tokens] = gateway.call(self._address, "tokens", "")
                if tokens != known:
                    known = tokens
                    self._on_tokens(tokens)
            self._is_closed.wait(TOKEN_INTERVAL_S)

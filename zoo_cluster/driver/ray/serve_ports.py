"""Tells the driver where Serve listens, so that `http://localhost:8000` can mean there what it does on a laptop.

Every way to start Serve or to connect to it builds one client, after the proxy on the head has taken its ports.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...node.ray import patches
from ...node.ray.import_hook import after_import
from .driver import replaced


def watch(on_ports: Callable[[list[int]], None], undo: ExitStack) -> None:
    """Calls `on_ports` whenever this process connects to Serve, and with none when it shuts Serve down."""

    def patch(module: ModuleType) -> None:
        if not patches.SERVE_PORTS.available():
            return
        client_class = module.ServeControllerClient
        construct, shut_down = client_class.__init__, client_class.shutdown

        def construct_and_tell(client: Any, controller: Any, *arguments: Any, **keywords: Any) -> None:
            construct(client, controller, *arguments, **keywords)
            http, grpc = module.ray.get([controller.get_http_config.remote(), controller.get_grpc_config.remote()])
            on_ports([http.port, grpc.port] if grpc.grpc_servicer_functions else [http.port])

        def shut_down_and_tell(client: Any, *arguments: Any, **keywords: Any) -> None:
            shut_down(client, *arguments, **keywords)
            on_ports([])

        undo.enter_context(replaced(client_class, "__init__", construct_and_tell))
        undo.enter_context(replaced(client_class, "shutdown", shut_down_and_tell))

    after_import("ray.serve._private.client", patch, undo)

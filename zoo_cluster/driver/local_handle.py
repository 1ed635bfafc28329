"""A handle on a controller in this process."""

from ..controller.service import ControllerService
from ..wire.calls import Call
from .handle import ClusterHandle


class LocalHandle(ClusterHandle):
    """Hands its calls to the service's thread. Queries are still answered after the cluster has ended."""

    def __init__(self, service: ControllerService) -> None:
        super().__init__()
        self._service = service

    def _send(self, call: Call) -> None:
        self._service.submit(self, call)

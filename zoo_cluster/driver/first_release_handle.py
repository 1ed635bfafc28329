"""A handle on a cluster that release 0.1.0 started, and that still runs after the package was upgraded."""

from collections import deque
from functools import partial
from typing import Any

from ..wire.calls import Call, Reply
from ..wire.codec import Plain
from ..wire.errors import ClusterError
from ..wire.events import Event
from ..wire.messages import client as api
from ..wire.snapshot import Snapshot
from ..wire.specs import DEFAULT_GROUP
from ..wire.views import RayletAddress
from .discovery import ClusterRecord
from .remote_handle import RemoteHandle


class FirstReleaseHandle(RemoteHandle):
    """Translates the requests that this release had. Its replies have no ids, so one thread must make all calls."""

    def __init__(self, record: ClusterRecord, timeout_s: float) -> None:
        self._unanswered: deque[tuple[int, api.ClientRequest]] = deque()
        self._unreached_hosts: tuple[str, ...] = ()
        super().__init__(record, timeout_s)

    def _send(self, call: Call) -> None:
        if self._is_gone:
            raise self._gone()
        request = call.open(api.ClientRequest)
        message = {"type": "call", **self._translate(request)}
        if isinstance(request, (api.Subscribe, api.Stop)):  # it answers these only at the cluster's end
            self.deliver(Reply.success(call.id))
        else:
            self._unanswered.append((call.id, request))
        self._loop.post(partial(self._connection.send_encoded, message))

    def _translate(self, request: api.ClientRequest) -> Plain:
        match request:
            case api.GetStatus():
                return {"what": "status"}
            case api.GetEvents():
                return {"what": "events", "since": request.since}
            case api.GetLogs():
                return {"what": "logs", "rank": request.node, "previous": request.previous, "cursors": request.cursors}
            case api.GetAttachInfo():
                return {"what": "attach"}
            case api.Scale() if request.group == DEFAULT_GROUP:
                return {"what": "scale", "nodes": f"{request.min_nodes}:{request.max_nodes}"}
            case api.Stop():
                return {"what": "stop"}
            case api.Subscribe():
                return {"what": "end"}
            case _:
                raise ClusterError(f"Cluster {self.record.id} was started by zoo_cluster 0.1.0, which cannot do that.")

    def _on_message(self, encoded: Plain) -> None:
        if "failed" in encoded:
            self.deliver(api.ClusterEnded(encoded["reason"], encoded["failed"], self._unreached_hosts))
        elif not self._unanswered:  # the reply to a stop
            self._unreached_hosts = tuple(encoded.get("value") or ())
        elif "error" in encoded:
            call_id, _ = self._unanswered.popleft()
            self.deliver(Reply.failure(call_id, encoded["error"]))
        else:
            call_id, request = self._unanswered.popleft()
            self.deliver(Reply.success(call_id, _result_of(request, encoded["value"])))


def _result_of(request: api.ClientRequest, value: Any) -> object:
    match request:
        case api.GetStatus():
            return Snapshot(**Snapshot.fields_from(value))
        case api.GetEvents():
            return api.EventPage([Event.from_dict(event) for event in value["events"]], value["count"])
        case api.GetLogs():
            return api.LogPage(value["files"], value["cursors"])
        case api.GetAttachInfo():
            gcs_address, ip, temp_dir, ray_node_id = value["door"]
            raylet = RayletAddress("", 0, gcs_address, ip, temp_dir, ray_node_id)
            return api.AttachInfo(raylet, value["lease"], value["token"])
        case _:
            return None

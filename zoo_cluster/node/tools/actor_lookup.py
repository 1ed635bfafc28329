"""Answers `ray.util.state.get_actor` from the GCS, as Ray's API server would.

Ray Train asks every second whether its controller lives. That alone is no reason to start the API server.
"""

import json
import re
from typing import Any
from urllib.parse import parse_qs

GCS_TIMEOUT_S = 5
_ID_FIELDS = ["actor_id", "owner_id", "job_id", "node_id", "placement_group_id"]
_ACTOR_ID = re.compile("[0-9a-f]{32}")
_TIMEOUTS = ("timeout", "server_timeout_multiplier")
_GET_BY_ID = {"filter_keys": ["actor_id"], "filter_predicates": ["="], "detail": ["True"]}


def requested_actor(target: str) -> str | None:
    """Returns the actor's id if `target` is the URL path and query that `get_actor` sends."""
    path, _, query = target.partition("?")
    parameters = parse_qs(query)
    for name in _TIMEOUTS:
        parameters.pop(name, None)
    actor_ids = parameters.pop("filter_values", [])
    if path != "/api/v0/actors" or parameters != _GET_BY_ID or len(actor_ids) != 1:
        return None
    return actor_ids[0] if _ACTOR_ID.fullmatch(actor_ids[0]) else None


def describe_actor(gcs_client: Any, actor_id: str) -> str:
    """Returns the body of the answer. Its list is empty if there is no such actor."""
    import asyncio

    import ray
    from ray.util.state.common import ActorState, filter_fields, protobuf_message_to_dict

    async def ask() -> Any:
        return await gcs_client.async_get_all_actor_info(ray.ActorID.from_hex(actor_id), timeout=GCS_TIMEOUT_S)

    actors = [protobuf_message_to_dict(message, _ID_FIELDS) for message in asyncio.run(ask()).values()]
    rows = [filter_fields(actor, ActorState, detail=True) for actor in actors]
    counts = dict.fromkeys(("total", "num_after_truncation", "num_filtered"), len(rows))
    return json.dumps({"result": True, "msg": "", "data": {"result": {**counts, "result": rows}}})

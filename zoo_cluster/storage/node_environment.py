"""The environment variables that tell Ray's processes where the storage is. Pickles never hold the way there."""

import json
import os
from collections.abc import Mapping

from ..wire import codec
from ..wire.messages.storage import Endpoint

LOCATION = "ZOO_CLUSTER_STORAGE"
ENDPOINT = "ZOO_CLUSTER_STORAGE_ENDPOINT"
NAMES = (LOCATION, ENDPOINT)


def variables(location: str, endpoint: Endpoint) -> dict[str, str]:
    return {LOCATION: location, ENDPOINT: json.dumps(codec.encode(endpoint))}


def read_location() -> str | None:
    return os.environ.get(LOCATION)


def read_endpoint(environment: Mapping[str, str] = os.environ) -> Endpoint | None:
    """Returns None unless these are the variables of a node, or of a client that brings one."""
    if ENDPOINT not in environment:
        return None
    endpoint: Endpoint = codec.decode(Endpoint, json.loads(environment[ENDPOINT]))
    return endpoint

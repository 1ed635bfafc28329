"""Has `get_log` and `list_logs` follow RAY_API_SERVER_ADDRESS, as the rest of the state API does."""

from contextlib import ExitStack
from types import ModuleType

from . import patches
from .import_hook import after_import


def follow_variable(undo: ExitStack) -> None:
    def patch(state_api: ModuleType) -> None:
        if patches.LOG_API_ADDRESS.available():
            from ray.dashboard.utils import get_address_for_submission_client

            undo.callback(setattr, state_api, "ray_address_to_api_server_url", state_api.ray_address_to_api_server_url)
            state_api.ray_address_to_api_server_url = get_address_for_submission_client  # type: ignore[attr-defined]

    after_import("ray.util.state.api", patch, undo)

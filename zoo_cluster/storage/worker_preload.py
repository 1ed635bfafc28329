"""Ray imports this in each worker, so that the paths that a task names are resolved too. It must stay cheap."""

from . import file_apis

file_apis.install(f"{__package__}.plain_paths")

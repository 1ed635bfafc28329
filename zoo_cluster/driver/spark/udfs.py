"""Makes a Ray call in a Spark task say at once that it cannot work. Left alone, it would start a local Ray cluster.

A Spark task has no Ray session, and its executor may have no Ray. So while a cluster runs, each function that PySpark
pickles is searched for a mention of Ray, and one that has any is sent with a guard. An explicit `ray.init` still works.

Spark pickles the nested functions here by value, annotations included, for executors that lack this package.
So they have no annotations, and use no name of this module.
"""

import re
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...node import bundle
from ...node.ray.import_hook import after_import
from ..ray.driver import replaced

_NAME_OF_RAY = re.compile(rb"\x8c\x03ray|\x8c.ray\.", re.DOTALL)  # a short string in a pickle


def guard_against_ray(undo: ExitStack) -> None:
    def patch(serializers: ModuleType) -> None:
        dumps = serializers.CloudPickleSerializer.dumps

        def dumps_guarded(serializer: Any, value: Any) -> Any:
            pickled = dumps(serializer, value)
            is_code = callable(value[0] if type(value) is tuple and value else value)  # rows pass here too
            if not is_code or not _NAME_OF_RAY.search(pickled):
                return pickled
            return dumps(serializer, CallOnLoad(bundle.as_text("node.ray.unconnected", "load"), pickled))

        undo.enter_context(replaced(serializers.CloudPickleSerializer, "dumps", dumps_guarded))

    after_import("pyspark.serializers", patch, undo)


class CallOnLoad:
    """Becomes the result of the call, when it is unpickled."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

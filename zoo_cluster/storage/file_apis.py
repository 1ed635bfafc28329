"""Finds the places where Ray's libraries take a path, in drivers and in workers, and has plain paths resolved there.

Each place gets a path and a `filesystem`, as a user could have passed them. The constructors are wrapped, and not
`read_csv` and its kin, so it also holds for a name that was imported before `init()`, and for a user's own subclass.
The wrappers stay for the life of the process, and change nothing while it has no cluster.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType
from typing import Any

from ..node.ray import patches
from ..node.ray.import_hook import after_import

PATH_PARAMETERS = ("paths", "path", "root")
Arguments = dict[str, Any]


@functools.cache
def install(resolver_module: str) -> None:
    """`resolver_module` is `storage.plain_paths`. It needs PyArrow, so it is imported at its first use."""
    hooks: dict[str, Callable[[Any, Any], None]] = {
        "ray.data.datasource.datasource": _wrap_sources,
        "ray.data._internal.datasource_v2.datasource_v2": _wrap_sources,
        "ray.data._internal.datasource_v2.interfaces.datasource_v2": _wrap_sources,
        "ray.data.datasource.datasink": _wrap_sinks,
        "ray.data": _wrap_table_readers,
        "ray.data.dataset": _guard_overwrites,
        "ray.data.checkpoint.interfaces": _wrap_data_checkpoints,
        "ray.train._checkpoint": _wrap_checkpoints,
        "ray.train._internal.storage": _wrap_storage_context,
        "ray.train.v2._internal.execution.storage": _wrap_storage_context,
        "ray.train.v2.api.data_parallel_trainer": _wrap_fit,
        "ray.tune.tuner": _wrap_restore,
        "ray.tune.analysis.experiment_analysis": _wrap_analysis,
        "ray.air.result": _wrap_results,
        "ray.train.v2.api.result": _wrap_results,
    }
    for name, hook in hooks.items():
        after_import(name, functools.partial(hook, _Lazy(resolver_module)), ExitStack())


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # pickle and copy look for these
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


def _edit_arguments(owner: Any, name: str, edit: Callable[[Arguments], None]) -> None:
    """Has `edit` change the arguments of each call, by their names."""
    attribute = inspect.getattr_static(owner, name)
    is_class_method = isinstance(attribute, classmethod)
    function = attribute.__func__ if is_class_method else attribute
    signature = inspect.signature(function)

    @functools.wraps(function)
    def edited(*positional: Any, **keywords: Any) -> Any:
        call = signature.bind(*positional, **keywords)
        edit(call.arguments)
        return function(*call.args, **call.kwargs)

    setattr(owner, name, classmethod(edited) if is_class_method else edited)


def _resolve(resolve: Callable[[Any], tuple[Any, Any]], path: str, filesystem: str, arguments: Arguments) -> None:
    """Leaves alone a file system of the user's, unless it is PyArrow's local one, which a plain path implies anyway."""
    given = arguments.get(filesystem)
    if given is None or isinstance(given, sys.modules["pyarrow.fs"].LocalFileSystem):
        arguments[path], resolved = resolve(arguments.get(path))
        arguments[filesystem] = resolved or given


def _resolve_uri(resolver: Any, path: str, filesystem: str, arguments: Arguments, **options: bool) -> None:
    if arguments.get(filesystem) is None and ":/" in str(arguments.get(path)):
        arguments[path], arguments[filesystem] = resolver.for_uri(arguments[path], **options)


def _resolve_run(resolver: Any, path: str, filesystem: str, arguments: Arguments) -> None:
    """The default folder may stand for a URI, so that comes second."""
    if not arguments.get("read_only"):  # as for Result.from_path
        _resolve(resolver.for_run, path, filesystem, arguments)
    _resolve_uri(resolver, path, filesystem, arguments)


def _for_each_subclass(base: Any, wrap: Callable[[Any], None]) -> None:
    """Calls `wrap` with Ray's own subclasses, also those that Ray imports later."""

    def visit(subclass: Any) -> None:
        if subclass.__module__.startswith("ray.") and "__init__" in vars(subclass):
            wrap(subclass)

    def on_new_subclass(subclass: Any, **keywords: Any) -> None:
        super(base, subclass).__init_subclass__(**keywords)
        visit(subclass)

    subclasses = list(base.__subclasses__())
    for subclass in subclasses:
        subclasses += [found for found in subclass.__subclasses__() if found not in subclasses]
        visit(subclass)
    base.__init_subclass__ = classmethod(on_new_subclass)


def _wrap_sources(resolver: Any, module: ModuleType) -> None:
    for name in ("Datasource", "DataSourceV2"):
        if getattr(getattr(module, name, None), "__module__", None) == module.__name__:
            _for_each_subclass(getattr(module, name), functools.partial(_wrap_data_class, resolver, False))


def _wrap_sinks(resolver: Any, module: ModuleType) -> None:
    def wrap(sink_class: Any) -> None:
        _wrap_data_class(resolver, True, sink_class)
        if sink_class.__name__ == "ParquetDatasink":
            _edit_arguments(sink_class, "write", functools.partial(_respell_partitions, resolver))
        _guard_unresolved_writes(resolver, sink_class)

    _for_each_subclass(module.Datasink, wrap)


def _respell_partitions(resolver: Any, arguments: Arguments) -> None:
    sink = arguments["self"]
    if getattr(sink, "partition_cols", None) and hasattr(sink.filesystem, "handler"):
        sink = arguments["self"] = copy.copy(sink)  # the guard below must find Ray's file system at the next write too
        sink.filesystem = resolver.readable_by_spark(sink.filesystem, sink.partition_cols)


def _guard_overwrites(resolver: Any, module: ModuleType) -> None:
    def check(arguments: Arguments) -> None:
        resolver.refuse_own_input(arguments["self"], arguments["datasink"])

    if patches.OWN_INPUT.available():
        _edit_arguments(module.Dataset, "write_datasink", check)


def _guard_unresolved_writes(resolver: Any, sink_class: Any) -> None:
    """A driver that zoo_cluster has not connected, such as a Ray job, has none of these wrappers. Its workers do."""

    def check_folder(arguments: Arguments) -> None:
        sink = arguments["self"]
        if hasattr(sink, "unresolved_path") and hasattr(sink.filesystem, "unwrap"):
            resolver.check_unresolved_write(sink.unresolved_path, sink.path, sink.filesystem.unwrap())

    if "write" in vars(sink_class):
        _edit_arguments(sink_class, "write", check_folder)


def _wrap_data_class(resolver: Any, writable: bool, data_class: Any) -> None:
    parameters = inspect.signature(data_class.__init__).parameters
    path = next((name for name in PATH_PARAMETERS if name in parameters), None)

    def edit(arguments: Arguments) -> None:
        assert path
        _resolve(lambda named: resolver.for_data(named, writable), path, "filesystem", arguments)
        _resolve_uri(resolver, path, "filesystem", arguments, expands_globs=not writable and path == "paths")

    if path and "filesystem" in parameters:
        _edit_arguments(data_class, "__init__", edit)
    elif data_class.__name__ == "LanceDatasink":
        _guard_lance_writes(resolver, data_class)
    elif data_class.__name__ == "IcebergDatasink":
        _edit_arguments(data_class, "write", functools.partial(_guard_iceberg_write, resolver))
    elif data_class.__name__ in ("LanceDatasource", "HudiDatasource"):
        _edit_arguments(data_class, "__init__", functools.partial(_make_absolute, resolver, ("uri", "table_uri")))


def _make_absolute(resolver: Any, names: tuple[str, ...], arguments: Arguments) -> None:
    for name in arguments.keys() & names:
        arguments[name] = resolver.absolute(arguments[name])


def _guard_lance_writes(resolver: Any, sink_class: Any) -> None:
    """Lance takes no file system, so a node that lacks the folder can only refuse."""

    def name_folder(arguments: Arguments) -> None:
        arguments["uri"], arguments["self"]._zoo_cluster_check = resolver.for_own_io(arguments.get("uri"))

    def check_folder(arguments: Arguments) -> None:
        sink = arguments["self"]
        if check := getattr(sink, "_zoo_cluster_check", None):
            check("Lance")

    _edit_arguments(sink_class, "__init__", name_folder)
    _edit_arguments(sink_class, "write", check_folder)


def _guard_iceberg_write(resolver: Any, arguments: Arguments) -> None:
    """Only the catalog knows the table's folder, which holds its metadata already."""
    metadata = getattr(arguments["self"], "_table_metadata", None)
    resolver.require_folder(getattr(metadata, "location", None), "Iceberg")


def _wrap_table_readers(resolver: Any, data: ModuleType) -> None:
    """`read_delta` has no constructor to wrap: it opens the table itself, with paths that start at the table."""
    patches.DATA_PATHS.available()

    def resolve(named: Any) -> tuple[Any, Any]:
        path, filesystem = resolver.for_data(resolver.absolute(named), False)
        return path, filesystem and sys.modules["pyarrow.fs"].SubTreeFileSystem(path, filesystem)

    def edit(arguments: Arguments) -> None:
        if arguments.get("catalog") is None:
            _resolve(resolve, "path", "filesystem", arguments)

    if patches.has("ray.data:read_delta(filesystem)"):
        _edit_arguments(data.read_api, "read_delta", edit)
        vars(data)["read_delta"] = data.read_api.read_delta


def _wrap_data_checkpoints(resolver: Any, module: ModuleType) -> None:
    if patches.has(f"{module.__name__}:CheckpointConfig.__init__(override_filesystem)"):
        edit = functools.partial(_resolve_run, resolver, "checkpoint_path", "override_filesystem")
        _edit_arguments(module.CheckpointConfig, "__init__", edit)


def _wrap_checkpoints(resolver: Any, module: ModuleType) -> None:
    """A checkpoint is resolved as it is pickled, because only then is it bound for a node."""

    def note_own_disk(arguments: Arguments) -> None:
        if str(arguments["path"]).startswith("file:"):
            arguments["self"]._zoo_cluster_on_each_node = True
        _resolve_uri(resolver, "path", "filesystem", arguments, needs_nodes=False)

    def get_state(checkpoint: Any) -> dict[str, Any]:
        state = dict(vars(checkpoint))
        is_unresolved = type(state.get("filesystem")) is sys.modules["pyarrow.fs"].LocalFileSystem
        if is_unresolved and "_zoo_cluster_on_each_node" not in state:
            _resolve(resolver.for_checkpoint, "path", "filesystem", state)
        return state

    _edit_arguments(module.Checkpoint, "__init__", note_own_disk)
    module.Checkpoint.__getstate__ = get_state


def _wrap_storage_context(resolver: Any, module: ModuleType) -> None:
    if patches.has(f"{module.__name__}:StorageContext.__init__(storage_filesystem)"):
        edit = functools.partial(_resolve_run, resolver, "storage_path", "storage_filesystem")
        _edit_arguments(module.StorageContext, "__init__", edit)
    else:
        patches.RUN_PATHS.available()


def _wrap_fit(resolver: Any, module: ModuleType) -> None:
    """Train opens its storage at first use, which may be in its controller. That is a worker, with other paths."""

    def open_storage_here(arguments: Arguments) -> None:
        run_config = arguments["self"].run_config
        vars(run_config).pop("storage_context", None)  # it may be from before this cluster
        getattr(run_config, "storage_context", None)

    _edit_arguments(module.DataParallelTrainer, "fit", open_storage_here)


def _wrap_restore(resolver: Any, module: ModuleType) -> None:
    """Ray takes only an absolute path here, so a run with a relative `storage_path` could not be found again."""

    def edit(arguments: Arguments) -> None:
        if arguments.get("storage_filesystem") is None:
            _make_absolute(resolver, ("path",), arguments)
        _resolve_uri(resolver, "path", "storage_filesystem", arguments)

    for name in ("restore", "can_restore"):
        _edit_arguments(module.Tuner, name, edit)


def _wrap_analysis(resolver: Any, module: ModuleType) -> None:
    if patches.has(f"{module.__name__}:ExperimentAnalysis.__init__(storage_filesystem)"):
        edit = functools.partial(
            _resolve_uri, resolver, "experiment_checkpoint_path", "storage_filesystem", needs_nodes=False
        )
        _edit_arguments(module.ExperimentAnalysis, "__init__", edit)


def _wrap_results(resolver: Any, module: ModuleType) -> None:
    if patches.has(f"{module.__name__}:Result.from_path(storage_filesystem)"):
        _edit_arguments(
            module.Result,
            "from_path",
            functools.partial(_resolve_uri, resolver, "path", "storage_filesystem", needs_nodes=False),
        )

"""Every patch of Ray and of what it runs on, in any process: its reason, its check, and what happens without it.

The code of a patch asks here first, so a release of Ray that lacks a private name costs only what needs that name. On a
newer Ray a trial follows, for the fast start and for the driver, and a patch that fails it is left out too.

`tests/unit/test_patches.py` searches the whole package for assignments to other people's objects and for Ray's private
names, and fails for one that is not listed here. Before you add a patch, look for a public call to wrap, or a subclass.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

from ...wire.immutable import immutable
from .. import versions

_warned: set[str] = set()  # both by a patch's reason
_ruled_out: set[str] = set()


class MissingName(Exception):
    """Ray lacks a name that a patch needs."""


@immutable
class Patch:
    """One change to Ray, or one use of its private parts.

    Each of `needs` is `module:attribute`, or `module:function(keyword)`. Of several that ` or ` joins, one is enough.
    Each of `changes` is `owner.attribute` as our source spells it, or `owner.* in function` if that computes the name.
    """

    reason: str
    needs: tuple[str, ...]
    without: str
    changes: tuple[str, ...] = ()
    if_present: tuple[str, ...] = ()  # private names that only some releases have; written as in `needs`
    since: tuple[int, int] = (0, 0)  # an older Ray neither has the names nor needs the patch

    def missing(self) -> str | None:
        """Returns the first need that the installed Ray does not meet. It imports Ray."""
        for need in self.needs:
            if not any(has(name) for name in need.split(" or ")):
                return need
        return None

    def available(self) -> bool:
        """Returns whether the patch can be made. If not, it warns once of what that costs."""
        if self.reason in _ruled_out:
            return False
        need = self.missing()
        if need is not None:
            self._warn_once(f"has no {_dotted(need)}")
        return need is None

    def rule_out(self, error: str) -> None:
        """Makes it unavailable in this process, because it has failed a trial."""
        _ruled_out.add(self.reason)
        self._warn_once(f"failed a trial of zoo_cluster's patches ({error})")

    def _warn_once(self, problem: str) -> None:
        version = versions.ray_version() or versions.UNKNOWN_VERSION
        if versions.minor(version) >= self.since and self.reason not in _warned:
            _warned.add(self.reason)
            warnings.warn(f"Ray {version} {problem}, so {self.without}.", stacklevel=3)


def has(name: str) -> bool:
    """Returns whether Ray has a name, written as in `Patch.needs`."""
    module_name, _, rest = name.partition(":")
    path, _, keyword = rest.removesuffix(")").partition("(")
    try:
        module = sys.modules.get(module_name) or import_module(module_name)  # a forked child must take no import lock
        found: Any = reduce(getattr, path.split("."), module)
    except (ImportError, AttributeError):
        return False
    return not keyword or takes_keyword(found, keyword)


def takes_keyword(function: Callable[..., Any], keyword: str) -> bool:
    """Also finds a keyword that the function takes out of its `**kwargs` by name, as `ray.init` does."""
    function = inspect.unwrap(function)
    return keyword in inspect.signature(function).parameters or keyword in function.__code__.co_consts


def _dotted(need: str) -> str:
    return need.replace(":", ".")


# On the driver. Each is lost on its own.

SESSION_ADDRESS = Patch(
    reason="Tells which cluster this process is connected to, also while another thread connects or leaves.",
    needs=("ray._private.worker:global_worker.node",),
    without="the driver asks Ray's runtime context for its cluster, which can fail while another thread connects",
)
PIN_RAYLET = Patch(
    reason="Ray takes any raylet of the host, the head's first, and that one may be restarted under the driver.",
    needs=("ray._private.services:find_node_ids or ray._private.services:get_node_to_connect_for_driver",),
    without="a driver that shares its host with other nodes may use one of them, and end when that node does",
    changes=("services.find_node_ids", "services.get_node_to_connect_for_driver"),
)
NODE_KEYWORDS = Patch(
    reason="Ray guesses the address and the temp folder of the driver's node.",
    needs=("ray:init(_node_ip_address)", "ray:init(_temp_dir)"),
    without="Ray guesses the driver's address, which can be wrong on a host with several",
)
FRESH_JOB_ID = Patch(
    reason="A new head counts jobs from 1 again, and ids of objects derive from the job's.",
    needs=("ray._private.state:next_job_id",),
    without="a reference from before a lost head may name a new object",
    changes=("state.next_job_id",),
)
GUARD_CALLS = Patch(
    reason="A Ray call without a session starts a local cluster by itself.",
    needs=("ray._private.auto_init_hook:auto_init_ray",),
    without="a Ray call after ray.shutdown() or a lost head is left to Ray, and raises no HeadLostError",
    changes=("module.auto_init_ray",),
)
UNBLOCK_CALLS = Patch(
    reason="Ray ends a process whose session is shut down under a blocked call.",
    needs=("ray._raylet:raise_sys_exit_with_custom_error_message", "ray._raylet:sys"),
    without="a thread that waits in a Ray call when the session ends may end the process",
    changes=("native.* in interrupting_waits", "native.sys"),
)
GATE_CALLS = Patch(
    reason="Ray's native clients wait for a lost GCS for good, and end the process for a handle of an earlier session.",
    needs=(
        "ray._private.node:GcsClient",
        "ray._private.state:GlobalStateAccessor",
        "ray._private.state:state.placement_group_table",
        "ray._private.worker:global_worker.function_actor_manager.lock._is_owned",
        "ray._raylet:CoreWorker.get_current_job_id",
        "ray._raylet:CoreWorker.get_job_config",
        "ray._raylet:CoreWorker.get_local_actor_state",
        "ray._raylet:CoreWorker.get_owner_address",
        "ray._raylet:CoreWorker.shutdown_driver",
    ),
    without="after a lost head only `get` and `wait` are released, and an old actor handle may end the process",
    changes=(
        "owner.* in install",
        "core_worker.* in __init__",
        "_core_worker.* in _bind_reference_counting",
        "core_worker.shutdown_driver",
    ),
)
EXPLAIN_OUTAGE = Patch(
    reason="Between two sessions Ray says that it has not been started.",
    needs=(
        "ray._private.worker:Worker.check_connected",
        "ray._private.worker:_internal_kv_reset",
        "ray._private.state:GlobalState._connect_and_get_accessor",
    ),
    without="while the head is rebuilt, some calls raise Ray's own errors instead of HeadLostError",
    changes=("Worker.* in _explain_outages", "owner.* in _explain_outages", "worker._internal_kv_reset"),
)
ABANDON_INIT = Patch(
    reason="`ray.init` waits for days, and holds Ray's locks, when the head dies in the middle of it.",
    needs=("ray._private.state:state", "ray._private.worker:global_worker.set_is_connected"),
    without="a driver whose head dies while it connects may not connect again",
    if_present=("ray._private.worker:_connect_or_shutdown_lock",),
    changes=("worker._connect_or_shutdown_lock", "state._init_lock"),
)
DISOWN_IN_CHILD = Patch(
    reason="At its exit a forked child tears down the connection that it shares with its parent.",
    needs=("ray._private.state:state", "ray._private.worker:global_worker.set_is_connected"),
    without="the exit of a forked child may break the driver's session",
    changes=("worker.core_worker", "type(worker).__getattr__"),
)
EXPLAIN_DEATHS = Patch(
    reason="Ray's errors say only that a worker died.",
    needs=(
        "ray.exceptions:ActorDiedError",
        "ray.exceptions:WorkerCrashedError",
        "ray._private.worker:Worker.deserialize_objects",
    ),
    without="only the events say that a worker was killed for its memory, and logs(error) gives the latest crash",
    changes=("error_class.__str__", "worker_class.deserialize_objects", "value.task_id"),
)
WORKER_JOURNAL = Patch(
    reason="Ray names a worker's log files by its id, and loses its records of the tasks just before a crash.",
    needs=(
        "ray._private.worker:Worker.actor_id",
        "ray._private.worker:Worker.actor_name",
        "ray._private.worker:Worker.current_task_function_name",
        "ray._private.worker:Worker.current_task_name",
        "ray._private.worker:Worker.get_err_file_path",
        "ray._private.worker:Worker.get_out_file_path",
        "ray._private.worker:Worker.record_task_log_start",
    ),
    without="logs() finds no worker, the status shows none that died, and workers' logs are not rotated",
    changes=("worker.record_task_log_start",),
)
WORKER_EXITS = Patch(
    reason="Only the GCS knows whether Ray meant a worker to end.",
    needs=("ray._raylet:GcsClientOptions.create", "ray._raylet:GlobalStateAccessor.get_worker_info"),
    without="the status also shows an actor as dead that `ray.kill` has ended",
)
EXPLAIN_FULL_STORE = Patch(
    reason="With spilling off, Ray's error for a full object store blames the disk.",
    needs=("ray.exceptions:OutOfDiskError.__str__",),
    without="with spilling off, the error for a full object store speaks of a full disk",
    changes=("error_class.__str__",),
)
IGNORE_UV_RUN = Patch(
    reason="Under `uv run` Ray starts every worker with uv, which executors seldom have.",
    needs=("ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",),
    without="under `uv run` the executors may need uv",
    changes=("ray_constants.* in ignore_uv_run",),
)
REREAD_SETTINGS = Patch(
    reason="Ray reads its RAY_* variables once, as it is imported.",
    needs=("ray._raylet:Config.initialize",),
    without="Ray keeps the settings that it was imported with: call init() before importing it",
)
REREAD_TOKEN = Patch(
    reason="Ray keeps the first token that it finds.",
    needs=("ray._raylet:AuthenticationTokenLoader.instance", "ray._raylet:AuthenticationTokenLoader.reset_cache"),
    without="a second cluster in this process needs the first one's token: set RAY_AUTH_TOKEN",
)
KEEP_TOKEN = Patch(
    reason="Ray retries a call that waited for a lost GCS, even after the stop, and aborts if it then has no token.",
    needs=("ray._private.worker:ensure_token_if_auth_enabled",),
    without="after a lost head, Ray may end this process when the cluster has stopped",
    changes=("worker.ensure_token_if_auth_enabled",),
)
DETACH_AT_SHUTDOWN = Patch(
    reason="An attached client must end its node, and stay away from the next head, once it has left Ray.",
    needs=("ray:shutdown",),
    without="an attached client keeps its node until it exits, and its next Ray call connects again",
    changes=("ray.shutdown",),
)
GCS_CLIENT = Patch(
    reason="Ray has no public client for demand, drains, jobs, its key-value store, or a message to the drivers.",
    needs=(
        "ray._raylet:GcsClient",
        "ray._raylet:InnerGcsClient.async_get_all_actor_info",
        "ray._raylet:InnerGcsClient.drain_node",
        "ray._raylet:InnerGcsClient.drain_nodes",
        "ray._raylet:InnerGcsClient.get_all_job_info",
        "ray._raylet:InnerGcsClient.get_all_node_info",
        "ray._raylet:InnerGcsClient.get_cluster_resource_state",
        "ray._raylet:InnerGcsClient.internal_kv_exists",
        "ray._raylet:InnerGcsClient.internal_kv_get",
        "ray._raylet:InnerGcsClient.internal_kv_keys",
        "ray._raylet:InnerGcsClient.internal_kv_multi_get",
        "ray._raylet:InnerGcsClient.internal_kv_put",
        "ray._raylet:InnerGcsClient.publish_error",
        "ray._raylet:InnerGcsClient.publish_logs",
        "ray._raylet:InnerGcsClient.request_cluster_resource_constraint",
    ),
    without="what needs that call fails: autoscale, auto_stop, drains, the membership or Ray's tools",
)  # the nodes use it, and they have the same Ray, but only the driver can warn the user
MARK_REVISION = Patch(
    reason="Ray reuses a worker whatever it has imported, unless the task's runtime_env differs.",
    needs=("ray.remote_function:RemoteFunction._remote(serialized_runtime_env_info)", "ray.actor:ActorClass._remote"),
    without="after a reload or an install, workers that have run before keep the old code",
    changes=("RemoteFunction._remote", "ActorClass._remote"),
)
REFUSE_IN_SPARK_TASKS = Patch(
    reason="A Ray call in a Spark task would start a local cluster there.",
    needs=(
        "ray._private.auto_init_hook:auto_init_ray",
        "ray._private.worker:Worker.check_connected",
        "ray._private.worker:global_worker.connected",
    ),
    without="a Ray call in a Spark task may start a local cluster there",
    changes=("auto_init_hook.auto_init_ray", "Worker.check_connected", "CloudPickleSerializer.dumps"),
)  # likewise
ON_DRIVER = (
    REFUSE_IN_SPARK_TASKS,
    MARK_REVISION,
    GCS_CLIENT,
    SESSION_ADDRESS,
    PIN_RAYLET,
    NODE_KEYWORDS,
    FRESH_JOB_ID,
    GUARD_CALLS,
    UNBLOCK_CALLS,
    GATE_CALLS,
    EXPLAIN_OUTAGE,
    ABANDON_INIT,
    DISOWN_IN_CHILD,
    EXPLAIN_DEATHS,
    WORKER_JOURNAL,
    WORKER_EXITS,
    EXPLAIN_FULL_STORE,
    IGNORE_UV_RUN,
    REREAD_SETTINGS,
    REREAD_TOKEN,
    DETACH_AT_SHUTDOWN,
)

# Checked at first use, because they need a session or a slow import.

PACE_TRAIN = Patch(
    reason="`train.report` waits for a poll, which by default comes every 2 s whatever the cluster's size.",
    needs=("ray.train.v2._internal.execution.controller.controller:DEFAULT_HEALTH_CHECK_INTERVAL_S",),
    without="`train.report` takes up to 2 s",
    changes=("controller.DEFAULT_HEALTH_CHECK_INTERVAL_S",),
)
GRAPHS_WITHOUT_TORCH = Patch(
    reason="An actor in a compiled graph imports PyTorch, even if it has no GPU and no tensor.",
    needs=("ray.dag.compiled_dag_node:_device_context_manager",),
    without="a compiled graph's first call may time out while the nodes copy PyTorch",
    changes=("graphs._device_context_manager",),
)
COUNT_GPUS = Patch(
    reason="The drop-in gives a head on the driver as many GPUs as `ray.util.spark` would.",
    needs=("ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_node_num_accelerators",),
    without="the head gets GPUs only if `num_gpus_head_node` is given",
)
READ_MEMBERSHIP = Patch(
    reason="The membership lies in the GCS's key-value store, which has no public client.",
    needs=("ray._private.worker:global_worker.gcs_client.internal_kv_get",),
    without="tasks cannot read the cluster's membership",
)
LIVING_OBJECTS = Patch(
    reason="Rows from Spark are kept for as long as Ray may have to load them again.",
    needs=("ray._private.worker:global_worker.core_worker.get_all_reference_counts",),
    without="rows from Spark stay on the nodes' disks until the cluster stops",
)
BLOCKS_IN_PLACE = Patch(
    reason="`from_arrow_refs` looks at each block in a task that needs a CPU, on any node.",
    needs=("ray.data.read_api:cached_remote_fn",),
    without="from_spark() needs a free CPU, and may copy blocks between nodes",
    changes=("read_api.cached_remote_fn",),
)
LOG_API_ADDRESS = Patch(
    reason="`get_log` and `list_logs` ignore RAY_API_SERVER_ADDRESS, which with encryption is the only way there.",
    needs=("ray.util.state.api:ray_address_to_api_server_url", "ray.dashboard.utils:get_address_for_submission_client"),
    without="with encryption, `get_log` and `list_logs` cannot reach Ray's API server",
    changes=("state_api.ray_address_to_api_server_url",),
)
OWN_TEMP_DIR = Patch(
    reason="Before Ray 2.55 a driver takes the head's temp folder, also on another host.",
    needs=("ray._private.node:Node.__init__(connect_only)",),
    without="a job on another host than the head's may fail, and leave a folder there",
    changes=("node_class.__init__",),
)
TUNNEL_RUNTIME_ENVS = Patch(
    reason="The API server asks every node for its runtime_envs in plain HTTP, with the token.",
    needs=("ray.util.state.state_manager:StateDataSourceClient.get_runtime_envs_info(runtime_env_agent_port)",),
    without="with encryption, `list_runtime_envs` may send Ray's token between hosts in plain text",
    changes=("client_class.get_runtime_envs_info",),
)
TUNNEL_JOB_AGENTS = Patch(
    reason="The API server asks a job's node for its output in plain HTTP, with the token.",
    needs=("ray.dashboard.modules.job.job_head:JobAgentSubmissionClient.__init__(dashboard_agent_address)",),
    without="with encryption, reading a job's output may send Ray's token between hosts in plain text",
    changes=("client_class.__init__",),
)
OWN_INPUT = Patch(
    reason="Ray Data empties a folder that it overwrites, even if the Dataset has yet to read its rows from there.",
    needs=(
        "ray.data.dataset:Dataset.write_datasink(datasink)",
        "ray.data._internal.logical.interfaces:LogicalPlan.sources",
    ),
    without="such a write deletes the rows",
    changes=("Dataset.write_datasink",),
)
DATA_PATHS = Patch(
    reason="Ray Data takes a plain path for a folder that all nodes share, and writes to each node's own disk.",
    needs=(
        "ray.data.datasource:FileBasedDatasource.__init__(filesystem)",
        "ray.data.datasource.file_datasink:_FileDatasink.__init__(filesystem)",
    ),
    without="in Ray Data a plain path means each node's own disk: pass `filesystem=ctx.storage.filesystem`",
    changes=(
        "base.__init_subclass__",
        "data_class.__init__",
        "data_class.write",
        "sink_class.__init__",
        "sink_class.write",
        "self._zoo_cluster_check",
        "read_api.read_delta",
        "data.read_delta",
        "CheckpointConfig.__init__",
    ),
)
RUN_PATHS = Patch(
    reason="Train and Tune take a plain `storage_path`, and a checkpoint's folder, for one that all nodes share.",
    needs=("ray.train._internal.storage:StorageContext.__init__(storage_filesystem)",),
    without="Train and Tune need `RunConfig(**ctx.storage)`",
    changes=(
        "StorageContext.__init__",
        "ExperimentAnalysis.__init__",
        "Result.from_path",
        "Checkpoint.__init__",
        "Checkpoint.__getstate__",
        "self._zoo_cluster_on_each_node",
        "DataParallelTrainer.fit",
        "Tuner.* in _wrap_restore",
    ),
)
CHECKPOINT_UPLOAD = Patch(
    reason="Ray uploads a checkpoint with PyArrow's copy_files, which is slow with a file system in Python.",
    needs=("pyarrow.fs:copy_files(destination_filesystem)",),
    without="a checkpoint takes longer to reach the driver's folder",
    changes=("fs.copy_files",),
)
TRIAL_FOLDERS = Patch(
    reason="Older releases make a trial's working folder at the driver's session path, on whichever host it runs.",
    needs=("ray.train.constants:_get_ray_train_session_dir",),
    without="the working folders of Tune's trials may stay on the executors' hosts",
    if_present=("ray.tune.experiment.trial:_noop_logger_creator",),
    changes=("module.* in install",),
)
SERVE_PORTS = Patch(
    reason="Serve listens on the head's loopback, and a laptop's program calls it on its own.",
    needs=(
        "ray.serve._private.client:ServeControllerClient.__init__(controller)",
        "ray.serve._private.client:ServeControllerClient.shutdown",
    ),
    without="the driver reaches Serve only at the address that `ctx.forward(8000)` returns",
    changes=("client_class.__init__", "client_class.shutdown"),
)
RAYDP_STAND_IN = Patch(
    reason="`ray.data.from_spark` and `Dataset.to_spark` import RayDP, so a stand-in takes that module's name.",
    needs=(),  # a check would import Ray Data, which takes a second
    without="those two calls ask for RayDP, and `ctx.from_spark` and `ctx.to_spark` still work",
    changes=("modules.* in stand_in_for_raydp", "module.spark"),
)

SPARK_BATCHES = Patch(
    reason="Ray's NumPy batches round ids and lose nulls, zones and types, and its Parquet files lack Spark's schema.",
    needs=(
        "ray.data:Dataset.map_batches(batch_format)",
        "ray.data:Dataset.write_datasink(datasink)",
        "ray.data:DataIterator.get_context",
        "ray.data.block:BlockAccessor.batch_to_block",
    ),
    without="a Dataset from Spark keeps its values only with batch_format='pyarrow'",
    changes=(
        "Dataset.map_batches",
        "GroupedData.map_groups",
        "Dataset.iter_batches",
        "DataIterator.iter_batches",
        "Dataset.streaming_split",
        "shard._zoo_cluster_context",
        "Dataset.write_datasink",
        "datasink.write",
        "Dataset.* in _install",
    ),
)
SPARK_ROWS = Patch(
    reason="After `map` and `flat_map`, Ray infers each block's types from its values.",
    needs=(
        "ray.data._internal.arrow_block:ArrowBlockBuilder._table_from_pydict",
        "ray.data._internal.execution.operators.map_operator:MapOperator.create(data_context)",
        "ray.data._internal.execution.operators.map_transformer:BlockMapTransformFn(output_block_size_option)",
        "ray.data._internal.execution.operators.map_transformer:MapTransformer.get_transform_fns",
        "ray.data._internal.execution.operators.map_transformer:RowMapTransformFn._apply_transform",
    ),
    without="`map` and `flat_map` change the types of a Dataset from Spark: use map_batches",
    changes=("MapOperator.create", "builder._table_from_pydict"),
)
FINISHED_RUNS = Patch(
    reason="A finished run of Ray Data is garbage in circles, which keeps the blocks of a dropped Dataset alive.",
    needs=(
        "ray.data._internal.execution.streaming_executor:StreamingExecutor.shutdown",
        "ray.data._internal.execution.interfaces.physical_operator:PhysicalOperator.set_logical_operators",
    ),
    without="the blocks of a dropped Dataset from Spark stay on disk until Python's next full garbage collection",
    changes=(
        "PhysicalOperator.set_logical_operators",
        "StreamingExecutor.shutdown",
        "upstream.* in _note_operator",
        "executor.* in _shut_down",
        "executor._callbacks",
        "planned._logical_operators",
        "operator._input_data",
    ),
)
SPARK_PARQUET = Patch(
    reason="Ray reads Spark's Parquet files without Spark's schema, and takes the keys of their folders for strings.",
    needs=("ray.data.read_api:read_datasource",),
    without="read_parquet loses the zones, vectors and keys' types of Spark's files: use from_spark",
    changes=(
        "read_api.* in adapt_parquet_reads",
        "source._user_schema",
        "source._parquet_format_kwargs",
        "source._partitioning",
    ),
)

# For a GCS that is started again.

GCS_STORE = Patch(
    reason="Ray's RocksDB store for the GCS is alpha, and nothing public tells whether a release has it.",
    needs=("ray._private.node:Node._is_rocksdb_gcs",),
    without="the cluster is rebuilt when its GCS dies",
    since=(2, 61),
)
RESUBSCRIBE = Patch(
    reason="A new GCS does not know that a driver has subscribed to the workers' output and to Ray's warnings.",
    needs=("ray._raylet:GcsLogSubscriber.subscribe", "ray._raylet:GcsErrorSubscriber.subscribe"),
    without="the workers' output no longer reaches the driver after a restart of the GCS",
)

# In the process of a tool that starts at first use.

PRIVATE_TOOL_PORTS = Patch(
    reason="The node holds a tool's ports, so the tool must listen on a loopback address behind them.",
    needs=("aiohttp.web:TCPSite", "aiohttp.web:AppRunner", "grpc.aio._server:Server.wait_for_termination"),
    without="Ray's tools do not start at their first call: set include_webui=True",
    changes=("web.TCPSite", "Server.add_insecure_port", "Server.add_secure_port", "Server.wait_for_termination"),
)

# For the last output before a stop.

FLUSH_OUTPUT = Patch(
    reason="Ray's log monitor looks for new output only now and then.",
    needs=(
        "ray._private.log_monitor:LogMonitor.update_log_filenames",
        "ray._private.log_monitor:LogMonitor.open_closed_files",
        "ray._private.log_monitor:LogMonitor.check_log_files_and_publish_updates",
    ),
    without="a stop waits a fixed time for the last output",
)
RECEIVE_FLUSH = Patch(
    reason="Nothing public tells a driver that it has printed all output so far.",
    needs=(
        "ray._private.worker:global_worker_stdstream_dispatcher.remove_handler",
        "ray._private.worker:global_worker_stdstream_dispatcher.add_handler",
    ),
    without="a stop waits a fixed time for the last output",
)

# For the driver's libraries and own code.

JOB_METADATA = Patch(
    reason="Nothing public tells a worker the metadata of its job, which names the program.",
    needs=("ray._raylet:InnerGcsClient.get_all_job_info", "ray._raylet:CoreWorker.get_current_job_id"),
    without="tasks cannot import the program's own modules: pass them as a working_dir",
)
MARK_DEPLOYMENTS = Patch(
    reason="A replica of Serve would get the modules and libraries that Serve's controller was started with.",
    needs=("ray.serve._private.build_app:_set_default_runtime_env",),
    without="call serve.shutdown() before you deploy reloaded code, or another client's",
    changes=("build_app._set_default_runtime_env",),
)
VIRTUALENVS = Patch(
    reason="Ray's virtualenv for `pip` needs the library virtualenv, and lacks what comes from the driver.",
    needs=("ray._private.runtime_env.virtualenv_utils:create_or_get_virtualenv",),
    without="`pip` in a runtime_env needs Ray and virtualenv to be installed on the executors",
    changes=("virtualenv_utils.create_or_get_virtualenv", "modules.virtualenv"),
)

# In a forked worker.

FORK_RUNTIME_ENV = Patch(
    reason="Ray applies a runtime_env's variables, and then starts a new interpreter, where a fork would do.",
    needs=("ray._private.runtime_env.context:update_envs",),
    without="every worker with a runtime_env gets a new interpreter",
)
PRELOAD_THREADS = Patch(
    reason="A library that was imported before the fork misses the OMP_NUM_THREADS that Ray sets for a task.",
    needs=(
        "ray._private.utils:set_num_threads_env_vars_if_unset or ray._private.utils:set_omp_num_threads_if_unset",
        "threading:Thread._bootstrap",
    ),
    without="workers start without `preload`",
    changes=("utils.* in follow_first_task", "thread_class._bootstrap"),
)
DEFER_ARROW = Patch(
    reason="Ray imports PyArrow in every worker, only to register its serializers.",
    needs=("ray._private.arrow_serialization:_register_custom_datasets_serializers",),
    without="every worker imports PyArrow as it starts",
    changes=("serializers._register_custom_datasets_serializers",),
)

# On a node that starts by `ray start`.

START_HOOK = Patch(
    reason="`ray start` has no option against its client server, nor against its calls to cloud metadata addresses.",
    needs=("ray._private.ray_constants:RAY_START_HOOK",),
    without="the head may run Ray's client server, and ask which cloud it is on",
    changes=("ray_params.* in hook",),
)
WORKER_SETUP = Patch(
    reason="A runtime_env's PYTHONPATH hides the module that ends a worker's connections to lost hosts.",
    needs=("ray._private.parameter:RayParams(setup_worker_path)", "ray._private.workers.setup_worker:parser"),
    without="a worker whose runtime_env sets PYTHONPATH prints an import error, and waits minutes for a lost host",
    changes=("ray_params.setup_worker_path",),
)
SPILL_FOLDER = Patch(
    reason="Older releases hand the workers of every node the head's folder for spilled objects.",
    needs=("ray._private.parameter:RayParams(worker_path)",),
    without="spilled objects may stay on the executors' hosts",
    changes=("ray_params.worker_path",),
)

# These wrap public names, which need no check.

PUBLIC_WRAPPERS = (
    Patch(
        reason="A copy of os.environ as `env_vars` holds the submitter's raylet, folders and token.",
        needs=(),
        without="workers with such a runtime_env would not start",
        changes=("runtime_env_class.serialize",),
    ),
    Patch(
        reason="Spark sets up SparkFiles only in its own tasks, and puts shipped files only into their working folder.",
        needs=(),
        without="a Ray task could not find the files of --files and addFile",
        changes=("spark_files._is_running_on_worker", "spark_files._root_directory", "spark_files.get", "os.chdir"),
    ),
    Patch(
        reason="IPython's autoreload may change a module's functions without importing it again.",
        needs=(),
        without="tasks would go on running the old code after such a reload",
        changes=("patcher.maybe_reload_module",),
    ),
    Patch(
        reason="A worker may be forked from a process that `preload` gave a module before its reload.",
        needs=(),
        without="that worker would run the old code",
        changes=("modules.* in _join",),
    ),
    Patch(
        reason="Ray has no option for the variables of one daemon, and launches each with Popen.",
        needs=(),
        without="the head would ask which cloud it is on, and Ray would mark a silent host dead 7 s later",
        changes=("Popen.__init__",),
    ),
    Patch(
        reason="The fork server notes which variables its imports read, for as long as they run.",
        needs=(),
        without="a forked worker could miss a variable of its runtime_env",
        changes=("environ_class.__getitem__",),
    ),
    Patch(
        reason="The server of `preload` notes the seeds and random values that its imports take, while they run.",
        needs=(),
        without="all forked workers would draw the same random numbers",
        changes=("owner.* in watching",),
    ),
    Patch(
        reason="A library is patched as the user imports it, through its loader.",
        needs=(),
        without="every driver and worker would import Ray's libraries as it starts",
        changes=("loader.exec_module",),
    ),
    Patch(
        reason="A dashboard agent takes its parent for the raylet, but is a child of the fork server.",
        needs=(),
        without="the dashboard would show another process as the raylet, and no workers",
        changes=("Process.parent",),
    ),
    Patch(
        reason="The dashboard's tables show what the agents measure, but never call them.",
        needs=(),
        without="those tables would stay empty until something else had started the agents",
        changes=("web.AppRunner",),
    ),
    Patch(
        reason="`ray.init` and faulthandler take SIGSEGV over, and later reset it. The second needs a real stderr.",
        needs=(),
        without="a JVM in the driver's process would crash, and a driver in some notebooks could not connect",
        changes=("faulthandler.enable", "constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER"),
    ),
    Patch(
        reason="A laptop's program calls `ray.init()` itself, and must get the driver's raylet.",
        needs=(),
        without="that call would raise, start a local cluster, or take any raylet of the host",
        changes=("ray.init",),
    ),
    Patch(
        reason="The script's PySpark must take the SparkContext of `zoo-cluster run`, and leave it running.",
        needs=(),
        without="the script's Spark would be a local one, or would end the cluster when it stops",
        changes=("SparkContext._initialize_context", "SparkContext.stop", "context.master", "context._jsc"),
    ),
)

# The fast start. It is made whole or not at all.

_PUBLIC_START = "the node starts by `ray start`"
FAST_START = (
    Patch(
        reason="`ray start` imports all of Ray's command line, so the node is constructed directly.",
        needs=("ray._private.node:Node", "ray._private.parameter:RayParams"),
        without=_PUBLIC_START,
    ),
    Patch(
        reason="The raylet gets its workers from the fork server, and its runtime-env agent at the first call.",
        needs=("ray._private.services:start_ray_process", "ray._raylet:Config.initialize"),
        without=_PUBLIC_START,
        if_present=("ray._raylet:persist_port",),
        changes=("services.start_ray_process", "web.run_app"),
    ),
    Patch(
        reason="Ray sleeps between the steps of a start, where quick polls will do.",
        needs=("ray._private.node:Node.start_gcs_server", "ray._private.node:time", "ray._private.services:get_node"),
        without=_PUBLIC_START,
        changes=("Node.start_gcs_server", "services.get_node", "node_module.time"),
    ),
    Patch(
        reason="A thread streams the logs, in place of a process that imports Ray again.",
        needs=(
            "ray._private.node:Node.start_log_monitor",
            "ray._private.services:start_log_monitor",
            "ray._private.log_monitor:LogMonitor.run",
            "ray._private.log_monitor:is_proc_alive",
        ),
        without=_PUBLIC_START,
        changes=("Node.start_log_monitor",),
    ),
    Patch(
        reason="Ray starts a dashboard process and its agents even with the dashboard off.",
        needs=("ray._private.node:Node.start_api_server", "ray._private.services:start_api_server"),
        without=_PUBLIC_START,
        if_present=("ray._private.utils:get_dashboard_dependency_error",),
        changes=("Node.start_api_server", "node._webui_url", "utils.get_dashboard_dependency_error"),
    ),
)


def check_driver() -> None:
    """Warns now of all that the driver will have to do without, so that a fault is not the first to show it."""
    for patch in ON_DRIVER:
        patch.available()


def require_fast_start() -> None:
    for patch in FAST_START:
        if need := patch.missing():
            raise MissingName(f"Ray has no {_dotted(need)}")

"""What the owner's process settles before anything starts: its checks, and what every node is told."""

import base64
import secrets
import warnings
from collections.abc import Mapping
from dataclasses import field, fields, replace
from typing import Any

from ..controller.core import sizing
from ..node import memory, versions
from ..node.ray import options
from ..wire import tls
from ..wire.errors import ConfigError
from ..wire.immutable import immutable
from ..wire.settings import DEFINITIONS, Settings
from ..wire.specs import ClusterSpec, DriverShare, HookSpec
from ..wire.units import parse_time
from .spark import conf as spark_conf
from .spark.application import Application


@immutable
class DropInOptions:
    """What only the drop-in for `ray.util.spark` asks for."""

    client_server: bool = False
    caps_object_store: bool = False
    head_options: Mapping[str, Any] = field(default_factory=dict)
    worker_options: Mapping[str, Any] = field(default_factory=dict)


NO_EXTRAS = DropInOptions()


def build_cluster_spec(
    settings: Settings,
    app: Application,
    ray_version: str,
    token: str | None,
    extras: DropInOptions = NO_EXTRAS,
    authority: str | None = None,
) -> ClusterSpec:
    """Returns all but the driver's port, which is chosen by this spec."""
    keep_env = []
    if "spark.executorEnv.OMP_NUM_THREADS" in app.conf:
        keep_env.append("OMP_NUM_THREADS")
    same_names = {each.name: getattr(settings, each.name) for each in fields(ClusterSpec) if each.name in DEFINITIONS}
    driver_hosts = app.driver_hosts(settings.driver_host)
    return replace(
        ClusterSpec(secrets.token_hex(4), driver_hosts, driver_port=0, secret=_new_secret(authority), **same_names),
        address_setting="driver_host" if settings.driver_host else app.address_setting,
        block_secret=_new_secret(authority),
        token=token,
        ray_version=ray_version,
        env=dict(settings.env),
        keep_env=keep_env,
        extra_params=options.validate(settings.extra_params),
        head_options=options.validate(extras.head_options, "head_node_options"),
        worker_options=options.validate(extras.worker_options, "worker_node_options"),
        named_ports=_named_ports(settings, extras),
        head_port=settings.redis_port,
        jvm_heap=app.heap("executor"),
        container=app.container("executor"),
        dashboard=settings.include_webui,
        client_server=extras.client_server,
        caps_object_store=extras.caps_object_store,
        preload=[name for name in settings.preload if name != "auto"] if settings.preload else None,
        keep_logs=settings.log_dir is not None,
        pre_hook=_pack_hook("pre_hook", settings.pre_hook),
        health_check=_pack_hook("health_check", settings.health_check),
        max_pause_s=parse_time(app.conf.get("spark.network.timeout", ClusterSpec.max_pause_s)),
        has_hadoop_tokens=app.hadoop().secure_root is not None,
        encrypts_disks=spark_conf.encrypts_disks(app.conf),
        spills=_is_on(settings.spilling, auto=not spark_conf.encrypts_disks(app.conf)),
    )


def make_authority(settings: Settings, app: Application) -> str | None:
    """Returns the certificate authority of a cluster that is to encrypt."""
    if not _is_on(settings.encryption, auto=spark_conf.encrypts_traffic(app.conf)):
        return None
    from ..controller import authority  # `cryptography` is slow to import

    return authority.create()


def _new_secret(key: str | None) -> str:
    if key is None:
        return secrets.token_hex(32)
    from ..controller import authority

    return tls.with_identity(secrets.token_hex(32), authority.issue_identity(key))


def _is_on(switch: str, auto: bool) -> bool:
    return auto if switch == "auto" else switch == "on"


def _named_ports(settings: Settings, extras: DropInOptions) -> list[tuple[int, int]]:
    ranges = [(port, port) for port in (settings.redis_port, settings.status_port) if port]
    for of_role in (extras.head_options, extras.worker_options):
        ranges += options.named_ports({**settings.extra_params, **of_role})
    return sorted(set(ranges))


def _pack_hook(name: str, hook: object) -> HookSpec | None:
    if hook is None:
        return None
    if not callable(hook):
        return HookSpec(command=hook)
    from ray import cloudpickle  # the nodes have Ray's copy, and may have no other

    try:
        pickled = cloudpickle.dumps(hook)
    except Exception as error:
        raise ConfigError(f"{name} cannot be sent to the nodes: {error}") from error
    return HookSpec(pickled=base64.b64encode(pickled).decode())


def check_driver(app: Application, settings: Settings) -> str:
    """Returns Ray's version."""
    ray_version = versions.check_driver(app.version)
    if settings.include_webui:
        versions.check_dashboard()
    for advice in container_advice(app, settings):
        warnings.warn(advice, stacklevel=6)
    return ray_version


def container_advice(app: Application, settings: Settings) -> list[str]:
    """Says which of Spark's containers may be killed once Ray runs in it."""
    executor_cores = spark_conf.number(app.conf, "spark.executor.cores") or 1
    ratio = app.virtual_memory_ratio()
    found = [
        memory.driver_shortfall(app.container("driver"), settings.fast_start),
        sizing.virtual_memory_shortfall(app.container("driver"), ratio, cores=1),
        sizing.virtual_memory_shortfall(app.container("executor"), ratio, executor_cores),
    ]
    return [advice for advice in found if advice]


def driver_share(app: Application, cores: int, gpus: int) -> DriverShare:
    """Takes the GPUs that Spark has given to the driver. Where it manages none, they are the first that are visible."""
    if not gpus:
        return DriverShare(cores)
    from_spark = app.driver_gpus()
    if from_spark and gpus > len(from_spark):
        raise ConfigError(
            f"driver_gpus is {gpus}, but Spark gave the driver {len(from_spark)}. "
            "Lower it, or raise spark.driver.resource.gpu.amount."
        )
    return DriverShare(cores, from_spark[:gpus] or tuple(map(str, range(gpus))))

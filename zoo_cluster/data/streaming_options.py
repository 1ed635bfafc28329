"""Checks the arguments of map_batches, and turns them into the description of a pool of actors."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..wire.errors import ConfigError
from ..wire.reports import Resources

Concurrency = int | tuple[int, int] | None
BATCH_FORMATS = ("numpy", "pandas", "pyarrow")
RAY_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "runtime_env",
    "scheduling_strategy",
)


@dataclass(frozen=True)
class PoolSpec:
    """What a pool's actors run and need."""

    fingerprint: str  # the same for equal calls of map_batches
    name: str  # of the function, for messages
    min_actors: int
    max_actors: int | None  # None: as many as there are Spark tasks
    resources: Resources = field(default_factory=dict)  # what each actor reserves, by Ray's names
    ray_options: dict[str, Any] = field(default_factory=dict, repr=False)
    pickled_function: bytes = field(default=b"", repr=False)  # the arguments of BatchFunction


def check_batch_size(batch_size: object) -> None:
    if batch_size is not None and not _is_count(batch_size):
        raise ConfigError(f"batch_size must be a number of rows, at least 1, or None. It is {batch_size!r}.")


def build_pool_spec(
    fn: Any,
    arrow_schema: Any,
    *,
    concurrency: Concurrency = None,
    batch_format: str = "numpy",
    fn_args: Iterable[Any] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_args: Iterable[Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    zero_copy_batch: bool = False,  # in Ray Data it allows read-only arrays, and writable ones do as well
    **ray_options: Any,
) -> PoolSpec:
    """Pickles the function as it is now. Raises ConfigError for arguments that cannot work."""
    _check_function(fn, has_constructor_arguments=bool(fn_constructor_args or fn_constructor_kwargs))
    if batch_format == "default":
        batch_format = "numpy"
    if batch_format not in BATCH_FORMATS:
        raise ConfigError(f"batch_format must be one of {', '.join(BATCH_FORMATS)}. It is {batch_format!r}.")
    min_actors, max_actors = _actor_range(concurrency)
    ray_options = {name: value for name, value in ray_options.items() if value is not None}
    _check_ray_options(ray_options)
    function = {
        "fn": fn,
        "fn_args": tuple(fn_args or ()),
        "fn_kwargs": dict(fn_kwargs or {}),
        "fn_constructor_args": tuple(fn_constructor_args or ()),
        "fn_constructor_kwargs": dict(fn_constructor_kwargs or {}),
        "batch_format": batch_format,
        "schema": arrow_schema,
    }
    pickled_function = _pickle(function)
    digest = hashlib.sha256(pickled_function)
    digest.update(_pickle([min_actors, max_actors, sorted(ray_options.items())]))
    name = getattr(fn, "__name__", type(fn).__name__)
    resources = _reserved_resources(ray_options)
    return PoolSpec(digest.hexdigest(), name, min_actors, max_actors, resources, ray_options, pickled_function)


def _check_function(fn: Any, has_constructor_arguments: bool) -> None:
    if not callable(fn):
        raise ConfigError(f"fn must be a function or a class, not {type(fn).__name__}.")
    if inspect.isclass(fn):
        if not any("__call__" in vars(base) for base in fn.__mro__):
            raise ConfigError(f"The class {fn.__name__} needs a method __call__(self, batch).")
    elif has_constructor_arguments:
        raise ConfigError("fn_constructor_args and fn_constructor_kwargs need fn to be a class.")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


def _actor_range(concurrency: Any) -> tuple[int, int | None]:
    if concurrency is None:
        return 1, None
    if _is_count(concurrency):
        return concurrency, concurrency
    is_pair = isinstance(concurrency, (tuple, list)) and len(concurrency) == 2
    if is_pair and all(map(_is_count, concurrency)) and concurrency[0] <= concurrency[1]:
        return concurrency[0], concurrency[1]
    raise ConfigError(f"concurrency must be a number of actors, at least 1, or (MIN, MAX). It is {concurrency!r}.")


def _check_ray_options(options: dict[str, Any]) -> None:
    import ray

    if "vectors" in options:
        raise ConfigError("map_batches has no keyword 'vectors'. Select pyspark.ml.functions.vector_to_array first.")
    for name in options:
        if name not in RAY_OPTIONS:
            raise ConfigError(f"map_batches has no keyword {name!r}. Of Ray's it takes {', '.join(RAY_OPTIONS)}.")
    try:
        ray.remote(**{"num_cpus": 0, **options})(type("Probe", (), {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray refuses these options of map_batches: {error}") from None


def _reserved_resources(options: dict[str, Any]) -> Resources:
    amounts = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
        **options.get("resources", {}),
    }
    return {name: amount for name, amount in amounts.items() if amount}


def _pickle(value: Any) -> bytes:
    import ray.cloudpickle

    try:
        return bytes(ray.cloudpickle.dumps(value))
    except Exception as error:
        raise ConfigError(
            f"fn and its arguments cannot be sent to Ray: {error}. Make what cannot be pickled in a class's __init__."
        ) from error

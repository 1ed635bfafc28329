"""Fit the cluster to the Spark application."""

import math
from dataclasses import replace

from ..model.errors import ConfigError, StartupError
from ..model.fleet import Allocation, Fleet, Shape
from ..model.parsers import Range
from ..model.settings import Settings
from .placement import Room


class DoesNotFit(StartupError, ConfigError):
    """The settings ask for more than the application can ever get."""


def fit(allocation: Allocation, settings: Settings) -> tuple[Shape, Range] | None:
    """The shape of a node and the number of nodes, or None while it is too early to tell."""
    executors = allocation.expected
    if executors is None:
        return None
    nodes = settings.num_ray_nodes or Range(max(1, executors), max(1, executors))
    cores, gpus = allocation.executor_cores, allocation.executor_gpus
    spread_over = (allocation.most or nodes.high) if allocation.dynamic else max(1, executors)
    per_executor = math.ceil(nodes.high / spread_over)
    if allocation.dynamic or per_executor > min(cores or 1, gpus or cores or 1):
        per_executor = math.ceil(nodes.low / spread_over)
    per_executor = min(per_executor, cores or per_executor)
    reserve = settings.slots == "reserve" or (settings.slots == "auto" and (allocation.dynamic or gpus > 0))
    reserve = reserve and not (allocation.local and settings.slots == "auto")
    shape = Shape(settings.ray_node_cpu_cores, settings.ray_node_gpus, per_executor, reserve)
    if gpus and shape.gpus is None:
        shape = replace(shape, gpus=max(1, gpus // per_executor))
    if reserve and gpus and not allocation.local:
        shape = replace(shape, profile=True, cores=shape.cores or max(1, (cores or 1) // per_executor))
    check_fits(allocation, shape, nodes.low)
    return shape, nodes


def check_fits(allocation: Allocation, shape: Shape, count: int) -> None:
    cores, gpus = allocation.executor_cores, allocation.executor_gpus
    where = "the N in local[N]" if allocation.local else "spark.executor.cores"
    if shape.gpus and shape.gpus > gpus:
        raise DoesNotFit(
            f"ray_node_gpus is {shape.gpus}, but an executor has {gpus} GPUs. "
            "Lower it, or raise spark.executor.resource.gpu.amount."
        )
    if cores is None:
        return
    if shape.cores and shape.cores > cores:
        raise DoesNotFit(
            f"ray_node_cpu_cores is {shape.cores}, but an executor has {cores} cores. Lower it, or raise {where}."
        )
    room = Room(Fleet(allocation=allocation, shape=shape))
    if allocation.most is not None and count > (most := allocation.most * room.capacity(cores, gpus)):
        more = where if allocation.local else f"the number of executors or {where}"
        raise DoesNotFit(
            f"{count} nodes of {room.cores(cores)} cores are asked for, but this application can hold at most {most}: "
            f"{allocation.most} executors of {cores} cores{f' and {gpus} GPUs' if gpus else ''}. "
            f"Lower num_ray_nodes or the size of a node, or raise {more}."
        )

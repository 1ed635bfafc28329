"""Has two executors hold each partition of a result. This runs in the user's process.

A result outlives the Ray cluster, so nothing can compute it again. It is a local checkpoint with Spark's own
replication: a task stores its partition, and sends it to another executor before it ends. Spark leaves two gaps.

- A copy that was not made is only a line in an executor's log. That is common: an executor that has found no peer does
  not look again for a minute. So the copies are counted afterwards, and the missing ones are ordered. Spark
  Connect can do neither, so there that minute is waited out.
- A task that fails on a full disk is tried again on the same executor, and then fails the job. So the job is run again
  on the other hosts. A task that has waited 3 s for its executor goes anywhere, so they get a task per slot at a time.

Spark makes a new second copy when an executor is lost, and dynamic allocation keeps executors that hold one.
"""

import re
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...node import bundle
from ...wire.errors import ClusterError
from . import jobs, scala
from .application import Application
from .classic import SparkApp

COPIES = 2
ASK_TIMEOUT_S = 10.0
REGISTRATION_S = 10.0  # from the start of an executor's JVM until others can find it
_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_FAILED_EXECUTOR = re.compile(r"Lost task .*? \((\S+) executor ([^)\s]+)\)")

_last_executors: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by Spark Connect session


def storage_level() -> Any:
    from pyspark import StorageLevel

    return StorageLevel(useDisk=True, useMemory=True, useOffHeap=False, deserialized=True, replication=COPIES)


def full_executor(error: Exception) -> dict[str, str]:
    """Returns the executor and its host if a job failed on its full disk, and else nothing."""
    failed = _FAILED_EXECUTOR.search(str(error))
    if failed and _FULL_DISK.search(str(error)):
        return {failed[2]: failed[1]}
    return {}


def no_room(app: Application, full: dict[str, str]) -> ClusterError:
    """Returns the error for these executors and their hosts. Spark's own has no folder, so they are asked."""
    ask = bundle.portable("node.executor_jobs", "local_dirs")
    answers = app.on_executors(ask, "name their folders", ASK_TIMEOUT_S).results
    places = [answers.get(executor, (host, "Spark's local dirs")) for executor, host in full.items()]
    named = "; ".join(f"{host}: {folders}" for host, folders in places)
    return ClusterError(
        f"Spark has no room for the rows, because a disk is full ({named}). "
        "Free some space there, or have Ray write the Dataset to a URI."
    )


def await_peers(app: Application, executors: set[str] | None) -> None:
    """Under Spark Connect, waits if only one of these executors was there for the last result, and so had no peer.

    None stands for all that answer. Under dynamic allocation a node's executor is a peer of those that run the tasks.
    """
    if isinstance(app, SparkApp) or app.dynamic:
        return
    ask = bundle.portable("node.executor_jobs", "age")
    if executors is None:
        executors = set(app.on_executors(ask, "tell their age", ASK_TIMEOUT_S).results)
    earlier = _last_executors.get(app.context, set())
    if len(executors & earlier) == 1 < len(executors):
        ages_s = app.on_executors(ask, "tell their age", ASK_TIMEOUT_S).results
        with_peer_s = max((age_s for executor, age_s in ages_s.items() if executor not in earlier), default=0)
        memory_s = float(app.conf.get("spark.storage.cachedPeersTtl", 60_000)) / 1000
        time.sleep(max(0, memory_s + REGISTRATION_S - with_peer_s))
    _last_executors[app.context] = executors


def hold(app: SparkApp, items: list[jobs.PlacedText], compute: Callable[[Any], Any]) -> tuple[Any, bool]:
    """Returns a JavaRDD with a partition for each text, and whether each has as many copies as executors allow.

    `compute` turns an RDD of texts into one of bytes.
    """
    parts: list[Any] = []
    full: dict[str, str] = {}
    try:
        while items:
            wave = _beside_full_disks(app, items, full) if full else items
            try:
                parts.append(_checkpoint(compute(jobs.placed(app, wave))))
                items = items[len(wave) :]
            except Exception as error:
                failed = {app.executors.id_of(spark_id): host for spark_id, host in full_executor(error).items()}
                if not failed:
                    raise
                if failed.keys() <= full.keys():  # the others had no free slot
                    raise no_room(app, full) from error
                full |= failed
        is_safe = all([_complete_copies(app, part) for part in parts])
    except BaseException:
        for part in parts:
            part.unpersist(False)
        raise
    return _joined(app, parts), is_safe


def _checkpoint(rdd: Any) -> Any:
    rdd.persist(storage_level())
    rdd.localCheckpoint()
    try:
        rdd._jrdd.count()
    except Exception:
        rdd.unpersist(blocking=True)  # the next try needs the room
        raise
    return rdd._jrdd


def _beside_full_disks(app: SparkApp, items: list[jobs.PlacedText], full: dict[str, str]) -> list[jobs.PlacedText]:
    """Returns as many of the first texts as the executors with room can start at once, each placed on one of those."""
    allocation = app.allocation()
    slots = [
        executor.id
        for executor in allocation.executors.values()
        if executor.id not in full and executor.profile is None
        for _ in range(int(allocation.tasks_on(executor.cores)))
    ]
    if not slots:
        raise no_room(app, full)
    return [(text, executor_id) for (text, _), executor_id in zip(items, slots, strict=False)]


def _joined(app: SparkApp, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    class_tag = parts[0].classTag()
    rdds = app.jvm.PythonUtils.toSeq([part.rdd() for part in parts])
    return app.jvm.JavaRDD(app.scala.union(rdds, class_tag), class_tag)


def _complete_copies(app: SparkApp, rdd: Any) -> bool:
    """Orders the second copies that are missing. Returns False if one could not be made, although there is a peer."""
    from py4j.protocol import Py4JError

    master = scala.private_field(app.jvm, "SparkEnv", "blockManager", app.scala.env()).master()
    block_id = app.jvm.org.apache.spark.storage.RDDBlockId
    rdd_id = rdd.id()
    for partition in range(rdd.getNumPartitions()):
        block = block_id(rdd_id, partition)
        holders = _holders(master, block)
        if not holders:
            raise ClusterError("Executors were lost while Spark took the rows. Call to_spark() again.")
        if len(holders) < COPIES and master.getPeers(holders[0]).nonEmpty():
            with suppress(Py4JError):  # the holder has just gone, or a vendor's Spark has other fields
                _order_copy(app, block, holders[0])
            if len(_holders(master, block)) < COPIES:
                return False
    return True


def _holders(master: Any, block: Any) -> list[Any]:
    """Returns a BlockManagerId for each executor. A shuffle service is listed under the executor that it serves."""
    locations = master.getLocations(block)
    found = [locations.apply(index) for index in range(locations.size())]
    return list({location.executorId(): location for location in reversed(found)}.values())


def _order_copy(app: SparkApp, block: Any, holder: Any) -> None:
    """Sends the message that Spark sends after it has lost a copy. The holder then looks for its peers anew."""
    field = partial(scala.private_field, app.jvm)
    dispatcher = field("rpc.netty.NettyRpcEnv", "dispatcher", field("SparkEnv", "rpcEnv", app.scala.env()))
    endpoints = field("rpc.netty.Dispatcher", "endpointRefs", dispatcher).keySet().toArray()
    master = next(each for each in endpoints if each.getClass().getSimpleName() == "BlockManagerMasterEndpoint")
    known = field("storage.BlockManagerMasterEndpoint", "blockManagerInfo", master).get(holder)
    if known.isDefined():
        message_class = getattr(app.jvm.org.apache.spark.storage, "BlockManagerMessages$ReplicateBlock")
        message = message_class(block, app.jvm.PythonUtils.toSeq([]), COPIES)  # no other has it
        known.get().storageEndpoint().askSync(message, scala.any_class_tag(app.jvm))

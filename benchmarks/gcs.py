"""What `gcs_restart` costs. Clusters with and without it take turns, so that drift cancels."""

import math
import time
from itertools import cycle, islice
from statistics import fmean, median, stdev

from measuring import MB, ROUNDS, print_table, spark_with_executors_up, spread, timed
from support import lab, work

from zoo_cluster import RayContext
from zoo_cluster.node.ray import gcs_store
from zoo_cluster.wire.messages.client import GetTimeline

PAIRS = 3 * ROUNDS
ACTORS = 6
BLOCK_BYTES = 512
TITLES = (
    "Start, until a task has run on both nodes, s",
    "Of that, the head's GCS and raylet, s",
    f"A new actor answers, the median of {ACTORS}, s",
    "The GCS's RSS, MB",
)


def time_actors(nodes):
    """One after another, so that no write to the store is hidden behind other work."""
    actors = []
    places = islice(cycle(nodes), ACTORS)
    return median(timed(lambda node=node: actors.append(work.actor_on(node))) for node in places)


def time_head(ctx, head):
    """The part of the start that waits for the store to be made. It varies less than the whole."""
    steps = ctx._require_cluster().handle.request(GetTimeline())
    times = {step.what: step.time for step in steps}
    label = f"node 0 on {head.host}"
    return times[f"{label}: raylet registered"] - times[f"{label}: Ray imported"]


def store_size(head):
    files = [path for folder in lab.folders([head.host]) for path in folder.glob(f"ray/{gcs_store.FOLDER_NAME}/**/*")]
    return sum(path.stat().st_blocks for path in files) * BLOCK_BYTES / MB


def measure(sc, gcs_restart):
    """Returns a value for each title, and then the store's size."""
    begun = time.perf_counter()
    with RayContext(sc, gcs_restart=gcs_restart) as ctx:
        work.on_every_node(ctx, work.hostname)
        start_s = time.perf_counter() - begun
        nodes = work.members(ctx)
        actors_s = time_actors(nodes)
        head = nodes[0]
        memory = lab.daemon(head, "gcs_server").memory_info().rss / MB
        return start_s, time_head(ctx, head), actors_s, memory, store_size(head)


def mean_ratio(ones, others):
    logs = [math.log(one / other) for one, other in zip(ones, others, strict=True)]
    middle, error = fmean(logs), 2 * stdev(logs) / len(logs) ** 0.5
    return "{:.2f} ({:.2f} to {:.2f})".format(*map(math.exp, (middle, middle - error, middle + error)))


def main():
    sc = spark_with_executors_up()
    measure(sc, gcs_restart=True)  # warms the caches
    results = {True: [], False: []}
    for number in range(PAIRS):
        for gcs_restart in (True, False) if number % 2 else (False, True):
            results[gcs_restart].append(measure(sc, gcs_restart))
            print(f"{gcs_restart=}:", *(f"{value:.3f}" for value in results[gcs_restart][-1]), flush=True)
    *with_store, sizes = zip(*results[True], strict=True)
    *without_store, _ = zip(*results[False], strict=True)
    rows = [
        [title, spread(on), spread(off), mean_ratio(on, off)]
        for title, on, off in zip(TITLES, with_store, without_store, strict=True)
    ]
    rows.append(["The store on disk, MB", spread(sizes, 0), "", ""])
    print_table(["", "On", "Off", "Mean ratio, 95% interval"], rows)


main()

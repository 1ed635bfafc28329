"""What a node reports of its memory, its ports and its end."""

import os

import pytest
import ray
from support import lab, wait_for, work

MIB = 2**20


@pytest.mark.slow
def test_objects_count_after_their_writer_has_gone_and_a_lost_executor_has_sparks_reason(start):
    ports = {"min-worker-port": 20000, "max-worker-port": 32767}  # all that daemons would otherwise choose from
    ctx = start(object_store_memory="600m", extra_params=ports)
    node = work.members(ctx)[1]
    writer = work.actor_on(node)
    objects = [writer.call.remote(lambda: bytes(100 * 2**20)) for _ in range(4)]
    ray.wait(objects, num_returns=4, fetch_local=False)
    pid = ray.get(writer.call.remote(os.getpid))
    ray.kill(writer)
    wait_for(lambda: pid not in work.members(ctx)[1].pids)
    wait_for(lambda: 400 * MIB < work.members(ctx)[1].used_memory < 600 * MIB)
    assert not 20000 <= int(node.address.rpartition(":")[2]) <= 32767

    lab.disturbed.add(node.host)
    lab.executor(node).kill()
    (message,) = wait_for(lambda: work.messages(ctx, "executor_lost"))
    assert message.startswith(f"node 1 on {node.host}: Spark lost its executor {node.executor}: ")

"""No port of ours is one that the user has named."""

import random
from contextlib import closing

import pytest

from zoo_cluster.node.memory import Budget
from zoo_cluster.node.ray import options
from zoo_cluster.wire import network
from zoo_cluster.wire.specs import ClusterSpec, NodeSpec

NODE = NodeSpec("node", cores=1, executor_cores=1, ip="127.0.0.1")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"min-worker-port": 30000, "max-worker-port": "30200"}, {30000, 30100, 30200}),
        ({"min-worker-port": 65000}, {65000, 65535}),
        ({"worker-port-list": "21000, 21002"}, {21000, 21002}),
        ({"node-manager-port": 22000, "dashboard-port": "22001"}, {22000, 22001}),
        ({"metrics-export-port": 0, "min-worker-port": 0, "num-cpus": 21001}, set()),
    ],
)
def test_the_ports_that_options_name(given, named):
    probes = {21000, 21001, 21002, 22000, 22001, 29999, 30000, 30100, 30200, 30201, 65000, 65535}
    ranges = options.named_ports(given)
    assert {port for port in probes if any(first <= port <= last for first, last in ranges)} == named


@pytest.mark.parametrize("port_range", [None, (20000, 21999)])
def test_no_port_falls_into_the_users_range_for_workers(port_range):
    chance = random.Random(8)
    for _ in range(20):
        first = chance.choice([10002, chance.randint(20000, 20400)])
        last = chance.choice([21900, 21900 if port_range else 65535])
        given = {"min-worker-port": first, "max-worker-port": last}
        cluster = ClusterSpec("cluster", [], 0, "secret", extra_params=given, client_server=True)
        ports = network.Ports(port_range, options.named_ports(given))
        chosen = options.for_node(cluster, NODE, Budget(3, 1, 2), "/tmp/node", None, ports)
        with closing(ports.listen(NODE.ip)) as listener:
            ours = [port for name, port in chosen.items() if name.endswith("port") and name not in given]
            ours.append(listener.getsockname()[1])
        ports.release()
        assert len(ours) == 10
        assert not [port for port in ours if first <= port <= last]
        assert "worker-port-list" not in chosen

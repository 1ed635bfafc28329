"""The driver reaches a node's loopback, which on another host only a tunnel can."""

import socket
import urllib.request
from contextlib import suppress

import pytest
from support import wait_for, work

from zoo_cluster import ClusterError, ConfigError

pytestmark = [pytest.mark.slow, pytest.mark.spark(python="full")]


def fetch(address):
    """Returns None while nothing is served."""
    with suppress(OSError), urllib.request.urlopen(f"http://{address}/", timeout=10) as response:
        return response.read().decode()


def test_serve_answers_the_driver_before_and_after_a_node_is_replaced(start):
    import grpc
    import ray
    from ray import serve
    from ray.serve.generated import serve_pb2, serve_pb2_grpc

    @serve.deployment
    def where(request):
        return ray.get_runtime_context().get_node_id()

    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1, drain_timeout=1)
    head, old = work.members(ctx)
    holder = work.actor_on(head, num_cpus=1)  # so that the replica runs on the other node
    through_head = ctx.forward(8000)
    through_node = ctx.forward(8000, rank=1)
    assert ctx.forward(8000) == through_head != through_node
    for port, rank in ((0, None), (65536, None), ("http", None), (8000, 2), (8000, -1)):
        with pytest.raises(ConfigError, match="(port|rank): .* is not a whole number"):
            ctx.forward(port, rank)
    assert [fetch(through_node), fetch(through_node)] == [None, None]
    (warning,) = work.messages(ctx, "warning")
    assert "to node 1: nothing answers at port 8000" in warning

    try:
        servicer = f"{serve_pb2_grpc.__name__}.add_UserDefinedServiceServicer_to_server"
        serve.start(grpc_options={"grpc_servicer_functions": [servicer]})
        serve.run(where.bind())
        with grpc.insecure_channel("localhost:9000") as channel:
            list_applications = serve_pb2_grpc.RayServeAPIServiceStub(channel).ListApplications
            wait_for(lambda: list_applications(serve_pb2.ListApplicationsRequest()).application_names == ["default"])
        assert fetch(through_head) == fetch("localhost:8000") == old.ray_node_id
        assert wait_for(lambda: fetch(through_node)) == old.ray_node_id
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((head.node_ip, 8000))

        ctx.replace(1)
        new = work.await_successor(ctx, old)
        wait_for(lambda: fetch(through_head) == new.ray_node_id)
        wait_for(lambda: fetch(through_node) == new.ray_node_id)
    finally:
        serve.shutdown()
        ray.kill(holder)
    socket.create_server(("127.0.0.1", 8000)).close()

    ctx.stop()
    host, port = through_head.split(":")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)))
    with pytest.raises(ClusterError, match="has stopped"):
        ctx.forward(8000)


def test_a_forward_follows_the_head_to_another_host(start):
    def serve_hostname():
        import threading

        listener = socket.create_server(("127.0.0.1", 8123))

        def greet():
            while True:
                with listener.accept()[0] as connection:
                    connection.sendall(socket.gethostname().encode())

        threading.Thread(target=greet, daemon=True).start()

    ctx = start(num_ray_nodes=1, ray_node_cpu_cores=1)
    host, port = ctx.forward(8123).split(":")

    def ask_head():
        import ray

        server = work.actor_on(work.members(ctx)[0])
        ray.get(server.call.remote(serve_hostname))
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            return connection.makefile().read()

    old_host = work.members(ctx)[0].host
    assert ask_head() == old_host
    ctx.replace(0, force=True)
    assert ask_head() == work.members(ctx)[0].host != old_host

"""The Spark task: it offers its executor to the driver, and starts an agent there if it is accepted."""

import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

from ..adapters import spark_executor
from ..model.messages import Plan, Seat
from ..system import bundle, network
from ..system.channel import Channel

CONNECT_TIMEOUT = 3


def run(archive: bytes, plan: Plan, endings: Any, tickets: Iterable[str]) -> list[None]:
    """A failure is reported through the accumulator `endings`, not raised: Spark would only retry it."""
    for ticket in list(tickets):
        error = None
        try:
            with closing(call_driver(plan)) as channel:
                _offer(archive, plan, ticket, channel)
        except OSError as cause:
            error = f"the executor on {socket.gethostname()} {cause}"
        endings.add([(ticket, error)])
    return []


def call_driver(plan: Plan) -> Channel:
    try:
        return Channel.call(plan["hosts"], plan["port"], plan["secret"], CONNECT_TIMEOUT, plan["lease"])
    except OSError as error:
        raise OSError(
            f"cannot reach the driver at {error}. Check spark.driver.host, "
            "or set port_range to ports that the firewall lets through."
        ) from None


def node_address(channel: Channel) -> str:
    """The address on the network that leads to the driver."""
    return network.own_address(channel.socket.getsockname()[0], socket.gethostname())


def _offer(archive: bytes, plan: Plan, ticket: str, channel: Channel) -> None:
    here = spark_executor.whereabouts()
    network.keep_alive(channel.socket, plan["lease"])
    offer = {"ticket": ticket, "executor": here.executor, "cores": here.cores, "gpus": here.gpus}
    channel.send({"type": "offer", "host": socket.gethostname(), **offer})
    with suppress(OSError):  # the driver closes the link to turn us down, or to release the slot
        while True:
            reply = channel.receive(None)
            if "seat" not in reply:
                continue
            seat: Seat = reply["seat"]
            seat["parent"], seat["ip"] = here.jvm, node_address(channel)
            seat["local_dir"] = here.local_dir
            route: Plan = {**plan, "hosts": [channel.socket.getpeername()[0]]}
            try:
                bundle.spawn_agent(archive, route, seat, spark_executor.environment(plan["keep_env"]))
                channel.send({"type": "spawned"})
            except OSError as error:
                channel.send({"type": "spawned", "error": f"its agent did not start: {error}"})

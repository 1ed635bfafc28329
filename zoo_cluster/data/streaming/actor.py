"""The part of map_batches that runs in a Ray actor: it loads the user's model once, and serves batches over TCP.

The rows do not pass through Ray's object store, so nothing can spill, and Spark tasks need no Ray session.
"""

import asyncio
import inspect
import queue
import socket
import traceback
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import pyarrow as pa
import ray
import ray.cloudpickle

from ...wire import codec, network
from ...wire.channel import Channel
from ...wire.codec import Plain
from ...wire.messages.streaming import (
    ActorAddress,
    ActorFailed,
    ActorLoaded,
    ActorPlaced,
    DispatcherAddress,
    OpenBatchLink,
)
from ...wire.threaded_server import ThreadedServer
from ..values import batches
from . import link as streaming_link
from .link import BatchLink, FrameKind

MAX_TRACEBACK_CHARS = 50_000
Frame = tuple[FrameKind, pa.Buffer]


def serve(
    archive: bytes,
    plain_dispatcher: Plain,
    port_range: list[int] | None,
    named_ports: list[list[int]],
    actor_id: str,
    pickled_function: bytes,
) -> None:
    """Runs on the actor's main thread until the dispatcher kills the actor."""
    dispatcher = codec.from_plain(DispatcherAddress, plain_dispatcher)
    server = _BatchServer(actor_id, dispatcher.secret, network.Ports(port_range, named_ports))
    channel = streaming_link.connect_to_dispatcher(dispatcher)
    channel.send(ActorPlaced(actor_id, server.address))
    try:
        function = BatchFunction(**ray.cloudpickle.loads(pickled_function))
    except BaseException:
        channel.send(ActorFailed(_describe_failure()))
        channel.drain(dispatcher.lease_ttl)
        return
    channel.send(ActorLoaded())
    server.serve_forever(function)


class BatchFunction:
    """The user's function or model, as a function from one Arrow table to another."""

    def __init__(
        self,
        fn: Any,
        fn_args: tuple[Any, ...],
        fn_kwargs: dict[str, Any],
        fn_constructor_args: tuple[Any, ...],
        fn_constructor_kwargs: dict[str, Any],
        batch_format: str,
        schema: pa.Schema,
    ) -> None:
        self._event_loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._event_loop)
        if inspect.isclass(fn):
            fn = fn(*fn_constructor_args, **fn_constructor_kwargs)
        self._fn = fn
        self._args = fn_args
        self._kwargs = fn_kwargs
        self._batch_format = batch_format
        self._schema = schema

    def __call__(self, table: pa.Table) -> pa.Table:
        batch = self._batch_of(table)
        returned = self._fn(batch.value, *self._args, **self._kwargs)
        if inspect.isawaitable(returned):
            returned = self._event_loop.run_until_complete(returned)
        if isinstance(returned, AsyncIterator):
            returned = self._iterate(returned)
        if not isinstance(returned, Iterator):
            return batch.result_in_schema(returned, self._schema)
        # Copied as they come, because a generator may fill the same arrays again.
        parts = [_copy(batch.result_in_schema(result, self._schema)) for result in returned]
        return pa.concat_tables(parts or [self._schema.empty_table()])

    def _batch_of(self, table: pa.Table) -> batches.Batch:
        """Its arrays are the function's own, to change in place if it likes."""
        if self._batch_format == "numpy":
            return batches.NumpyBatch(table, writable=True)
        if self._batch_format == "pandas":
            return batches.PandasBatch(table, pa.Table.to_pandas)
        return batches.Batch(table.combine_chunks())

    def _iterate(self, results: AsyncIterator[Any]) -> Iterator[Any]:
        with suppress(StopAsyncIteration):
            while True:
                yield self._event_loop.run_until_complete(anext(results))


def _copy(table: pa.Table) -> pa.Table:
    return streaming_link.deserialize(streaming_link.serialize(table))


class _BatchServer:
    """A thread for each link moves the bytes. The model runs on the thread that loaded it, one batch at a time."""

    def __init__(self, actor_id: str, secret: str, ports: network.Ports) -> None:
        self._actor_id = actor_id
        self._secret = secret
        self._requests: queue.SimpleQueue[tuple[pa.Buffer, Future[Frame]]] = queue.SimpleQueue()
        self._ports = ports
        ip = ray.util.get_node_ip_address()
        self._server = ThreadedServer(self._ports.listen(ip), self._attend, "zoo_cluster-batches")
        ray_node_id = ray.get_runtime_context().get_node_id()
        self.address = ActorAddress(network.host_name(), ray_node_id, ip, self._server.port)

    def serve_forever(self, function: BatchFunction) -> None:
        self._server.start()
        while True:
            payload, reply = self._requests.get()
            reply.set_result(self._apply(function, payload))

    def _apply(self, function: BatchFunction, payload: pa.Buffer) -> Frame:
        try:
            result = function(streaming_link.deserialize(payload))
            return FrameKind.TABLE, streaming_link.serialize(result)
        except BaseException:  # also sys.exit() in the user's code
            text = f"map_batches failed in its actor on {self.address.host}:\n{_describe_failure()}"
            return FrameKind.ERROR, pa.py_buffer(text.encode())

    def _attend(self, connection: socket.socket) -> None:
        channel = Channel(connection, self._secret, caller=False)
        opening = channel.receive(OpenBatchLink, None)
        if opening.actor_id != self._actor_id:
            return
        self._server.trust(connection)
        channel.send(opening)
        link = BatchLink(connection)
        while True:
            self._answer_one(link)

    def _answer_one(self, link: BatchLink) -> None:
        _, payload = link.receive()
        reply: Future[Frame] = Future()
        self._requests.put((payload, reply))
        link.send(*reply.result())


def _describe_failure() -> str:
    """Returns the traceback of the exception that is being handled, cut to a size that a message can hold."""
    text = traceback.format_exc().encode(errors="backslashreplace").decode()
    if len(text) <= MAX_TRACEBACK_CHARS:
        return text
    half = MAX_TRACEBACK_CHARS // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"

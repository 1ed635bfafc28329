"""The part of map_batches that runs in a Ray actor: it loads the user's model once, and serves batches on a port.

The rows do not pass through Ray's object store, so nothing can spill, and Spark tasks need no Ray session. The actor's
stream to the dispatcher stays open for as long as it lives, which is how the dispatcher learns of its death.
"""

import asyncio
import inspect
import os
import queue
import traceback
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa
import ray
import ray.cloudpickle

from ...wire import codec, network
from ...wire.codec import Plain
from ...wire.messages.streaming import (
    BATCH_GIVE_UP_S,
    ActorAddress,
    ActorFailed,
    ActorLoaded,
    ActorPlaced,
    BatchFailed,
    DispatcherAddress,
    OpenBatchLink,
)
from ...wire.stream import Payload, Stream, StreamServer
from ..values import batches, conversion

MAX_TRACEBACK_CHARS = 50_000
Answer: TypeAlias = pa.Buffer | BatchFailed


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
    stream = Stream.connect(dispatcher.hosts, dispatcher.port, dispatcher.secret, give_up_s=dispatcher.lease_ttl)
    stream.send(ActorPlaced(actor_id, server.address))
    try:
        function = BatchFunction(**ray.cloudpickle.loads(pickled_function))
    except BaseException:
        stream.send(ActorFailed(_describe_failure()))
        return
    stream.send(ActorLoaded())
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
        batch = batches.batch_of(table, self._batch_format, writable=True)
        returned = self._fn(batch.value, *self._args, **self._kwargs)
        if inspect.isawaitable(returned) or isinstance(returned, AsyncIterator):
            returned = self._iterate(batches.awaited(returned))
        result = batches.convert_each(returned, partial(batch.result_in_schema, schema=self._schema))
        if isinstance(result, pa.Table):
            return result
        # Copied as they come, because a generator may fill the same arrays again.
        parts = [conversion.deserialize(conversion.serialize(part)) for part in result]
        return pa.concat_tables(parts or [self._schema.empty_table()])

    def _iterate(self, results: AsyncIterator[Any]) -> Iterator[Any]:
        with suppress(StopAsyncIteration):
            while True:
                yield self._event_loop.run_until_complete(anext(results))


class _BatchServer:
    """A thread for each stream moves the bytes. The model runs on the thread that loaded it, one batch at a time."""

    def __init__(self, actor_id: str, secret: str, ports: network.Ports) -> None:
        self._actor_id = actor_id
        self._requests: queue.SimpleQueue[tuple[pa.Buffer, Future[Answer]]] = queue.SimpleQueue()
        self._ports = ports  # it holds the claim on the port
        ip = ray.util.get_node_ip_address()
        self._server = StreamServer(ports.listen(ip), secret, self._attend, "zoo_cluster-batches", BATCH_GIVE_UP_S)
        runtime = ray.get_runtime_context()
        ray_actor_id = str(runtime.get_actor_id())
        self.address = ActorAddress(network.host_name(), runtime.get_node_id(), ray_actor_id, ip, self._server.port)

    def serve_forever(self, function: BatchFunction) -> None:
        self._server.start()
        while True:
            payload, reply = self._requests.get()
            reply.set_result(self._apply(function, payload))

    def _apply(self, function: BatchFunction, payload: pa.Buffer) -> Answer:
        try:
            result = function(conversion.deserialize(payload))
            return conversion.serialize(result)
        except BaseException:  # also sys.exit() in the user's code
            return BatchFailed(f"map_batches failed in its actor on {self.address.host}:\n{_describe_failure()}")

    def _attend(self, stream: Stream) -> None:
        if stream.receive(OpenBatchLink).actor_id != self._actor_id:
            raise ConnectionError("its port has passed to another actor")
        while True:
            self._answer_one(stream)

    def _answer_one(self, stream: Stream) -> None:
        payload = pa.allocate_buffer(stream.receive(Payload).size)
        stream.read_into(memoryview(payload))
        reply: Future[Answer] = Future()
        self._requests.put((payload, reply))
        answer = reply.result()
        if isinstance(answer, BatchFailed):
            stream.send(answer)
        else:
            stream.send_payload(memoryview(answer))


def _describe_failure() -> str:
    """Returns the traceback of the exception that is being handled, cut to a size that a message can hold."""
    text = traceback.format_exc().encode(errors="backslashreplace").decode()
    if ray.is_initialized():  # in Ray's form, which `logs(error)` reads
        text = f"In an actor (pid={os.getpid()}, ip={ray.util.get_node_ip_address()}):\n{text}"
    if len(text) <= MAX_TRACEBACK_CHARS:
        return text
    half = MAX_TRACEBACK_CHARS // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"

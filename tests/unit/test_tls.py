"""Links of a cluster that encrypts. The tests of streams and forwards run with TLS too."""

import random
import socket
import threading
from contextlib import suppress

import pyarrow as pa
import pytest
from support.encryption import ENCRYPTED, encrypted

from zoo_cluster import ConfigError
from zoo_cluster.data.frames import tasks
from zoo_cluster.driver.spark import conf
from zoo_cluster.wire import settings, tls
from zoo_cluster.wire.channel import Channel
from zoo_cluster.wire.messages.blocks import GetBlock
from zoo_cluster.wire.stream import Done, Patience, Payload, Stream, StreamServer

LOOPBACK = "127.0.0.1"


def serve(opened, secret, handle):
    server = opened(StreamServer(socket.create_server((LOOPBACK, 0)), secret, handle, "test"))
    server.start()
    return server.port


def tap(opened, port, edit):
    """Returns a port that passes bytes on to that one, those towards it through `edit`."""
    listener = opened(socket.create_server((LOOPBACK, 0)))

    def copy(source, target, edit):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(edit(data))
            target.shutdown(socket.SHUT_WR)

    def join():
        near, far = opened(listener.accept()[0]), opened(socket.create_connection((LOOPBACK, port)))
        threading.Thread(target=copy, args=[far, near, bytes], daemon=True).start()
        copy(near, far, edit)

    threading.Thread(target=join, daemon=True).start()
    return listener.getsockname()[1]


def swallow(stream):
    stream.receive(GetBlock)
    list(stream.read_chunks(stream.receive(Payload)))
    stream.send(Done())


@pytest.mark.parametrize(("secret", "is_readable"), [("plain", True), (ENCRYPTED, False)], ids=["plain", "encrypted"])
def test_only_a_plain_link_can_be_read_on_the_way(opened, secret, is_readable):
    seen = bytearray()
    port = tap(opened, serve(opened, secret, swallow), lambda data: seen.extend(data) or data)
    with Stream.connect([LOOPBACK], port, secret, Patience(20)) as stream:
        stream.send(GetBlock("a known name"))
        stream.send_payload(b"a known row")
        stream.receive(Done)
    assert (b"a known name" in seen, b"a known row" in seen) == (is_readable, is_readable)


def test_a_changed_payload_is_refused(opened):
    def flip(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if len(data) > 5000 else data

    port = tap(opened, serve(opened, ENCRYPTED, swallow), flip)
    with Stream.connect([LOOPBACK], port, ENCRYPTED, Patience(20)) as stream:
        stream.send(GetBlock("name"))
        stream.send_payload(bytes(10_000))
        with pytest.raises(ConnectionError):
            stream.receive(Done)


@pytest.mark.parametrize(
    "secret",
    ["secret", encrypted("secret"), tls.with_identity("guess", tls.identity_of(ENCRYPTED))],
    ids=["plain", "another authority", "another secret"],
)
def test_a_caller_needs_both_the_identity_and_the_secret(opened, secret):
    reached = []
    port = serve(opened, ENCRYPTED, reached.append)
    with pytest.raises(ConnectionError):
        Stream.connect([LOOPBACK], port, secret, Patience(20))
    assert not reached


@pytest.mark.parametrize("seed", range(5))
def test_a_channel_delivers_all_in_order_through_small_buffers(opened, seed):
    rng = random.Random(seed)
    listener = opened(socket.create_server((LOOPBACK, 0)))
    near = socket.create_connection(listener.getsockname())
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)
    caller = opened(Channel(near, ENCRYPTED, caller=True))
    callee = opened(Channel(listener.accept()[0], ENCRYPTED, caller=False))
    names = ["n" * rng.choice([0, 10, 2**14, 2**17, 2**19]) + str(number) for number in range(20)]
    waiting, arrived = list(names), []
    while len(arrived) < len(names):
        if waiting and rng.random() < 0.5:
            caller.send(GetBlock(waiting.pop(0)))
        caller.flush()
        caller.read()
        arrived += [message["fields"]["name"] for message in callee.read()]
    assert arrived == names


@pytest.mark.parametrize(
    "name", ["network.crypto.enabled", "authenticate.enableSaslEncryption", "ssl.enabled", "ssl.rpc.enabled"]
)
def test_each_kind_of_sparks_encryption_counts(name):
    assert conf.encrypts_traffic({f"spark.{name}": " TRUE "})
    assert not conf.encrypts_traffic({f"spark.{name}": "false", "spark.authenticate": "true"})


def test_the_setting_takes_what_people_write():
    given = ["auto", " AUTO ", "on", "On", True, "true", "off", False, "no"]
    assert [settings.parse_value("encryption", each) for each in given] == ["auto"] * 2 + ["on"] * 4 + ["off"] * 3
    with pytest.raises(ConfigError, match="encryption: 'tls' is not auto, on or off"):
        settings.parse_value("encryption", "tls")


@pytest.mark.parametrize("seed", range(5))
def test_a_sealed_block_hides_its_rows_and_any_damage_shows(tmp_path, seed):
    rng = random.Random(seed)
    key, path = rng.randbytes(32), tmp_path / "block"
    table = pa.table({"text": ["a known row"] * rng.choice([1, 1000, 1_500_000])})
    tasks._write_file(str(path), table.to_batches(), key)
    sealed = path.read_bytes()
    assert b"a known row" not in sealed
    assert tasks.read_file(str(path), len(table), key) == table

    place = rng.randrange(len(sealed))
    for damaged in (sealed[:place], sealed[:place] + bytes([sealed[place] ^ 1]) + sealed[place + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(OSError, match="the block is"):
            tasks.read_file(str(path), len(table), key)

"""The block store, on real sockets and threads."""

import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from support import wait_for

from zoo_cluster.node.block_store import BlockServer, BlockStore
from zoo_cluster.wire import network
from zoo_cluster.wire.codec import Message
from zoo_cluster.wire.messages.blocks import PutBlock
from zoo_cluster.wire.stream import CHUNK_BYTES, Done, Patience, Stream

SECRET = "secret"
TIMEOUT_S = 20


@pytest.fixture
def start_store():
    servers = []

    def start_store(folder):
        folder.mkdir()
        listener = socket.create_server(("127.0.0.1", 0))
        address = network.join(*listener.getsockname())
        servers.append(BlockServer(listener, str(folder), SECRET))
        servers[-1].start()
        return BlockStore(address, SECRET)

    yield start_store
    for server in servers:
        server.close()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "blocks"


@pytest.fixture
def store(start_store, folder):
    return start_store(folder)


def call(store, request):
    ip, port = network.split(store.address)
    stream = Stream.connect([ip], port, SECRET, Patience(TIMEOUT_S))
    stream.send(request)
    return stream


@pytest.mark.parametrize("size", [0, 1, 3 * CHUNK_BYTES + 1])
def test_a_block_comes_back_as_it_was_put(store, folder, size):
    data = random.Random(size).randbytes(size)
    store.put("block", data)
    assert store.get("block") == data
    assert os.listdir(folder) == ["block"]


def test_many_clients_are_served_at_once(store):
    def put_and_get(number):
        store.put(f"block-{number}", bytes([number]) * 1000)
        return bytes(store.get(f"block-{number}"))

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(put_and_get, range(80))) == [bytes([number]) * 1000 for number in range(80)]


def test_a_store_fetches_a_block_from_another(store, start_store, tmp_path):
    other = start_store(tmp_path / "other")
    store.put("block", b"rows")
    other.fetch("block", store.address)
    assert other.get("block") == b"rows"
    with pytest.raises(FileNotFoundError, match="missing"):
        other.fetch("missing", store.address)
    with pytest.raises(OSError, match="no port"):
        other.fetch("block", "no port")
    assert os.listdir(tmp_path / "other") == ["block"]


def test_a_drop_takes_only_the_blocks_with_its_prefix(store, folder):
    for name in ("b1x-0", "b1x-1", "b10x-0"):
        store.put(name, b"rows")
    store.drop("b1x")
    assert os.listdir(folder) == ["b10x-0"]
    with pytest.raises(FileNotFoundError, match=store.address):
        store.get("b1x-0")


def test_a_speed_test_stores_nothing(store, folder):
    assert store.speed() > 0
    assert os.listdir(folder) == []


@pytest.mark.parametrize("name", ["", "../outside", "a/b", "block\n", "é"])
def test_a_name_that_is_not_a_blocks_is_refused(store, tmp_path, name):
    (tmp_path / "outside").write_bytes(b"private")
    for request in (store.get, store.drop, lambda name: store.put(name, b""), lambda name: store.fetch(name, "")):
        with pytest.raises(OSError, match="not the name of a block"):
            request(name)
    assert (tmp_path / "outside").read_bytes() == b"private"


def test_a_client_without_the_secret_stores_nothing(store, folder):
    with pytest.raises(ConnectionError, match="secret"):
        BlockStore(store.address, "guess").put("block", b"rows")
    assert os.listdir(folder) == []


@dataclass(frozen=True)
class CompressBlock(Message):
    name: str


def test_an_unknown_request_is_refused(store):
    with (
        call(store, CompressBlock("block")) as stream,
        pytest.raises(OSError, match="the message 'Compr"),
    ):
        stream.receive(Done)


def test_half_a_block_is_never_served_and_not_kept(store, folder):
    with call(store, PutBlock("block")) as stream:
        stream._announce(100)
        stream._write(b"half")
        wait_for(lambda: os.listdir(folder) == ["block-part"])
        with pytest.raises(FileNotFoundError):
            store.get("block")
    wait_for(lambda: os.listdir(folder) == [])


def test_a_full_disk_is_an_error_that_names_the_folder(store, folder):
    (folder / "block-part").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"could not be stored whole in {folder}.*No space left"):
        store.put("block", b"rows")
    assert os.listdir(folder) == []

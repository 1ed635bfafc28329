import hashlib
import hmac
import random
import socket

import pytest

from zoo_cluster.wire import codec
from zoo_cluster.wire.channel import MAX_FRAME, Channel, PeerClosed, Wire
from zoo_cluster.wire.codec import ProtocolError
from zoo_cluster.wire.messages.client import Pause, Resume, Scale

TIMEOUT_S = 20


def take(wire):
    data = bytes(wire.outgoing)
    wire.outgoing.clear()
    return data


def frame_of(wire, message):
    wire.send(message)
    return take(wire)


def pair():
    """Returns both ends after their handshake, and what the caller sent in it."""
    caller = Wire("secret", caller=True)
    callee = Wire("secret", caller=False)
    heard = take(caller)
    callee.feed(heard)
    caller.feed(take(callee))
    proof = take(caller)
    callee.feed(proof)
    return caller, callee, heard + proof


def test_messages_arrive_however_the_stream_is_cut():
    chance = random.Random(3)
    caller, callee, _ = pair()
    sent = [{"n": n, "text": "é" * chance.randrange(300)} for n in range(200)]
    for message in sent:
        caller.send(message)
    data = take(caller)
    received = []
    while data:
        size = chance.randint(1, 90)
        received += callee.feed(data[:size])
        data = data[size:]
    assert received == sent


def test_a_callee_without_the_secret_is_told_nothing():
    caller = Wire("secret", caller=True)
    callee = Wire("guess", caller=False)
    caller.send({"private": 1})
    callee.feed(take(caller))
    with pytest.raises(ProtocolError, match="secret"):
        caller.feed(take(callee))
    assert not caller.outgoing


def test_a_recorded_handshake_is_refused():
    with pytest.raises(ProtocolError, match="secret"):
        Wire("secret", caller=False).feed(pair()[2])


@pytest.mark.parametrize("trick", ["again", "skipped", "reflected", "other link"])
def test_a_frame_counts_only_once_and_in_its_place(trick):
    caller, callee, _ = pair()
    frames = [frame_of(caller, {"n": n}) for n in range(2)]
    target, data = {
        "again": (callee, frames[0] * 2),
        "skipped": (callee, frames[1]),
        "reflected": (caller, frames[0]),
        "other link": (pair()[1], frames[0]),
    }[trick]
    with pytest.raises(ProtocolError, match="replayed"):
        target.feed(data)


def test_a_huge_frame_is_refused_before_it_is_read():
    with pytest.raises(ProtocolError, match="too large"):
        pair()[1].feed((MAX_FRAME + 1).to_bytes(4, "big"))


def test_no_damaged_stream_yields_a_message_that_was_not_sent():
    chance = random.Random(4)
    refusals = 0
    for _ in range(3000):
        caller, callee, _ = pair()
        sent = [{"n": n} for n in range(3)]
        data = bytearray(b"".join(frame_of(caller, message) for message in sent))
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(4)] = chance.randbytes(chance.randrange(4))
        stranger = chance.random() < 0.2
        try:
            received = (Wire("secret", caller=False) if stranger else callee).feed(b"zoo1" * stranger + data)
        except ProtocolError:
            refusals += 1
        else:
            assert received == sent[: 0 if stranger else len(received)]
    assert refusals > 2000


def test_the_released_handshake_and_frame_are_understood():
    callee = Wire("secret", caller=False)
    callee.feed(b"zoo1" + bytes(16))
    answer = take(callee)
    nonces = bytes(16) + answer[:16]

    def derive(purpose):
        return hmac.digest(b"secret", purpose + nonces, "sha256")

    assert answer[16:] == derive(b"proof of callee")
    body = b'{"n":1}'
    mac = hashlib.blake2b(bytes(8) + body, key=derive(b"key of caller"), digest_size=32).digest()
    assert callee.feed(derive(b"proof of caller") + len(body).to_bytes(4, "big") + mac + body) == [{"n": 1}]


@pytest.fixture
def channels():
    """Gives both ends of a Unix socket, after their handshake."""
    near, far = socket.socketpair()
    with near, far:
        caller = Channel(near, "secret", caller=True)
        callee = Channel(far, "secret", caller=False)
        caller.flush()
        callee.read()
        caller.drain(TIMEOUT_S)
        callee.drain(TIMEOUT_S)
        yield caller, callee


def test_a_channel_gives_only_the_messages_that_are_expected(channels):
    caller, callee = channels
    caller.send(Scale(1, 2))
    caller.send(Resume())
    assert callee.receive(Scale | Pause, TIMEOUT_S) == Scale(1, 2)
    with pytest.raises(ProtocolError, match="Resume"):
        callee.receive(Scale | Pause, TIMEOUT_S)
    with pytest.raises(TimeoutError):
        callee.receive(Scale, 0)


def test_what_came_behind_a_received_message_is_read_before_the_end_of_the_link(channels):
    caller, callee = channels
    caller.send(Pause())
    caller.send(Resume())
    caller.close()
    assert callee.receive(Pause, TIMEOUT_S) == Pause()
    assert callee.read() == [codec.encode(Resume())]
    with pytest.raises(PeerClosed):
        callee.read()

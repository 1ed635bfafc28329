import random

import pytest

from zoo_cluster.system.channel import MAX_FRAME, ProtocolError, Wire


def take(wire):
    data = bytes(wire.outgoing)
    wire.outgoing.clear()
    return data


def pair(other_secret="secret"):
    caller, callee = Wire("secret", caller=True), Wire(other_secret, caller=False)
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
    data, received = take(caller), []
    while data:
        size = chance.randint(1, 90)
        received, data = received + callee.feed(data[:size]), data[size:]
    assert received == sent


def test_a_callee_without_the_secret_is_told_nothing():
    caller, callee = Wire("secret", caller=True), Wire("guess", caller=False)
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
    frames = [caller.send({"n": n}) or take(caller) for n in range(2)]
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
    chance, refusals = random.Random(4), 0
    for _ in range(3000):
        caller, callee, _ = pair()
        sent = [{"n": n} for n in range(3)]
        data = bytearray(b"".join(caller.send(message) or take(caller) for message in sent))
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

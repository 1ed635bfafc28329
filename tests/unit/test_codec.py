"""Seeded properties of the codec, over every message that wire/ defines."""

import dataclasses
import importlib
import json
import pkgutil
import random
import types
import typing
from enum import Enum

import pytest

from zoo_cluster import wire
from zoo_cluster.wire import codec
from zoo_cluster.wire.calls import Call, Reply, Request
from zoo_cluster.wire.codec import Message, ProtocolError
from zoo_cluster.wire.errors import ClusterError, ConfigError
from zoo_cluster.wire.messages.client import ClientRequest, GetLogs, Pause, Scale

ROUNDS = 40
SCALARS = {
    type(None): [None],
    bool: [False, True],
    int: [0, 1, -7, 2**40],
    float: [0.0, -1.5, 1e300, 3],
    str: ["", "node 1", 'é\0\n"\\', "\udcff"],
}


def all_messages():
    messages = []
    for found in pkgutil.walk_packages(wire.__path__, f"{wire.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            is_message = dataclasses.is_dataclass(value) and isinstance(value, type) and issubclass(value, Message)
            if is_message and value.__module__ == found.name:
                messages.append(value)
    return messages


MESSAGES = all_messages()
REQUESTS = [message for message in MESSAGES if issubclass(message, Request)]
each_message = pytest.mark.parametrize("message_type", MESSAGES, ids=lambda message: message.__name__)


def any_json(chance, depth=2):
    kind = chance.choice([*SCALARS, list, dict] if depth else list(SCALARS))
    if kind is list:
        return [any_json(chance, depth - 1) for _ in range(chance.randrange(3))]
    if kind is dict:
        return {chance.choice(SCALARS[str]): any_json(chance, depth - 1) for _ in range(chance.randrange(3))}
    return chance.choice(SCALARS[kind])


def any_value(annotation, chance):
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is typing.Any:
        return any_json(chance)
    if origin in (types.UnionType, typing.Union):
        return any_value(chance.choice(arguments), chance)
    if origin is list or (origin is tuple and arguments[-1] is Ellipsis):
        return origin(any_value(arguments[0], chance) for _ in range(chance.randrange(3)))
    if origin is tuple:
        return tuple(any_value(argument, chance) for argument in arguments)
    if origin is dict:
        return {any_value(arguments[0], chance): any_value(arguments[1], chance) for _ in range(chance.randrange(3))}
    if dataclasses.is_dataclass(annotation):
        return annotation(**{field.name: any_value(field.type, chance) for field in dataclasses.fields(annotation)})
    if issubclass(annotation, Enum):
        return chance.choice(list(annotation))
    return chance.choice(SCALARS[annotation])


def samples(message_type):
    chance = random.Random(message_type.__name__)
    return [any_value(message_type, chance) for _ in range(ROUNDS)]


def over_the_wire(plain):
    return json.loads(json.dumps(plain))


def damage(plain, chance):
    """Replaces or removes one value, at any depth."""
    key = chance.choice(list(plain) if isinstance(plain, dict) else range(len(plain)))
    if isinstance(plain[key], (dict, list)) and plain[key] and chance.random() < 0.8:
        damage(plain[key], chance)
    elif chance.random() < 0.2:
        del plain[key]
    else:
        plain[key] = any_json(chance)


def test_the_messages_of_every_link_are_found():
    modules = {message.__module__.rpartition(".")[2] for message in MESSAGES}
    assert modules >= {"agent", "blocks", "calls", "client", "owner", "task"}


@each_message
def test_a_message_arrives_as_it_was_sent(message_type):
    for message in samples(message_type):
        decoded = codec.decode(message_type, over_the_wire(codec.encode(message)))
        assert repr(decoded) == repr(message)  # a Word equals its text, but does not print as that
        assert decoded == message


@pytest.mark.parametrize("request_type", REQUESTS, ids=lambda request: request.__name__)
def test_a_result_arrives_as_it_was_sent(request_type):
    (result_type,) = typing.get_args(request_type.__orig_bases__[0])
    chance = random.Random(1)
    for request in samples(request_type):
        result = any_value(result_type, chance)
        reply = codec.decode(Reply, over_the_wire(codec.encode(Reply.success(1, result))))
        assert reply.result_of(request) == result


@each_message
def test_unknown_messages_and_other_releases_are_refused(message_type):
    encoded = codec.encode(samples(message_type)[0])
    other_type = Scale if message_type is Pause else Pause
    with pytest.raises(ProtocolError, match=f"'{message_type.__name__}' is not expected"):
        codec.decode(other_type, encoded)
    with pytest.raises(ProtocolError, match="'Later' is not expected"):
        codec.decode(message_type, {**encoded, "type": "Later"})
    for release in ("0.1.0", None):
        with pytest.raises(ProtocolError, match="another release"):
            codec.decode(message_type, {**encoded, "release": release})


@each_message
def test_noise_gives_a_message_or_a_protocol_error(message_type):
    chance = random.Random(2)
    refusals = 0
    for message in samples(message_type) * 5:
        encoded = over_the_wire(codec.encode(message))
        damage(encoded, chance)
        try:
            decoded = codec.decode(message_type, encoded)
        except ProtocolError:
            refusals += 1
        else:
            assert type(decoded) is message_type
            assert codec.decode(message_type, over_the_wire(codec.encode(decoded))) == decoded
    assert refusals > ROUNDS


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (Scale(1, 2), {"min_nodes": "hunter2"}),
        (Scale(1, 2), {"min_nodes": 1.5}),
        (Scale(1, 2), {"min_nodes": None}),
        (GetLogs(0), {"node": 1.5}),
        (GetLogs(0), {"cursors": {"node": {"file": "hunter2"}}}),
    ],
)
def test_a_value_of_another_type_is_refused_and_not_shown(message, changes):
    encoded = codec.encode(message)
    encoded["fields"].update(changes)
    with pytest.raises(ProtocolError, match=f"a malformed {type(message).__name__}") as refusal:
        codec.decode(ClientRequest, encoded)
    assert "hunter2" not in str(refusal.value)


def test_an_unknown_request_still_has_an_id_to_be_refused_by():
    unknown = {**codec.encode(Pause()), "type": "Later"}
    call = codec.decode(Call, codec.encode(Call(7, unknown)))
    assert call.id == 7
    with pytest.raises(ProtocolError, match="Later"):
        call.open(ClientRequest)


def test_a_failure_arrives_as_its_own_class():
    with pytest.raises(ConfigError, match="too many"):
        Reply.failure(1, ConfigError("too many")).result_of(Pause())


@pytest.mark.parametrize("error_type", ["LaterError", "Evacuate", "__doc__", "__class__"])
def test_a_failure_of_any_other_class_is_a_cluster_error(error_type):
    with pytest.raises(ClusterError, match="broken"):
        Reply(1, error="broken", error_type=error_type).result_of(Pause())


@pytest.mark.parametrize("value", ["/scratch", 7, 1.5])
def test_a_subclass_of_a_scalar_travels_as_that_scalar(value):
    """Libraries for TOML, YAML and paths, and NumPy, give users such values for settings."""
    subclass = type("Fancy", (type(value),), {})
    (plain,) = codec.to_plain([subclass(value)])
    assert (plain, type(plain)) == (value, type(value))

import dataclasses
import pickle
import random

import pytest

from zoo_cluster.wire.immutable import immutable
from zoo_cluster.wire.specs import ClusterSpec


def define(decorator):
    @decorator
    class Sample:
        first: int
        second: int
        hidden: int = dataclasses.field(default=3, repr=False)
        made: tuple = dataclasses.field(default_factory=tuple)

    return Sample


def outcome(cls, positional, named):
    try:
        value = cls(*positional, **named)
    except TypeError:
        return "refused"
    changed = dataclasses.replace(value, second=-1)
    return repr(value), hash(value), dataclasses.asdict(value), value == cls(*positional, **named), value == changed


def test_it_behaves_as_a_frozen_dataclass_for_any_arguments():
    ours, standard = define(immutable), define(dataclasses.dataclass(frozen=True))
    chance, accepted = random.Random(1), 0
    for _ in range(2000):
        positional = [chance.randrange(9) for _ in range(chance.randrange(6))]
        names = chance.sample(["first", "second", "hidden", "made", "other"], chance.randrange(3))
        named = {name: chance.randrange(9) for name in names}
        assert outcome(ours, positional, named) == outcome(standard, positional, named)
        accepted += outcome(ours, positional, named) != "refused"
    assert accepted > 300
    assert ours.__match_args__ == standard.__match_args__
    assert ours(1, 2) != standard(1, 2)


def test_it_cannot_be_changed_and_can_be_pickled():
    spec = ClusterSpec("id", ["host"], 1, "secret")
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.driver_port = 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        del spec.driver_port
    assert pickle.loads(pickle.dumps(spec)) == spec

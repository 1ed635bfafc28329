"""Ranks are stable, and dense with the fewest moves."""

from collections.abc import Iterator
from itertools import count

from ..model.actions import Action, SetRank
from ..model.fleet import Fleet
from ..model.settings import Settings


def vacant(fleet: Fleet, settings: Settings) -> Iterator[int]:
    """The ranks that a worker can take, lowest first. Rank 0 is kept for a head in an executor."""
    taken = {node.rank for node in fleet.nodes.values()}
    return (rank for rank in count(int(settings.head == "executor")) if rank not in taken)


def close_gaps(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Move the last ranks into the gaps, once no replacement is awaited."""
    if fleet.last_loss is not None or fleet.head is None:
        return []
    members = fleet.members()
    beyond = sorted((node for node in members if (node.rank or 0) >= len(members)), key=lambda node: node.rank or 0)
    return [SetRank(node, rank) for node, rank in zip(beyond, vacant(fleet, settings), strict=False)] if beyond else []

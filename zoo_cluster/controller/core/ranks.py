"""Ranks are stable, and dense with the fewest moves."""

from collections.abc import Iterator
from itertools import count

from ...wire.settings import Settings
from .advice import Action, SetRank
from .fleet import Fleet
from .node import rank_order


def vacant(fleet: Fleet, settings: Settings) -> Iterator[int]:
    """Yields the ranks that a worker can take, lowest first. Rank 0 is kept for a head in an executor."""
    taken = {node.rank for node in fleet.nodes.values()}
    first = 1 if settings.head == "executor" else 0
    return (rank for rank in count(first) if rank not in taken)


def close_gaps(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Moves the last ranks into the gaps, once no replacement is awaited."""
    if fleet.losses.awaits_replacement or fleet.head is None:
        return []
    members = fleet.members()
    beyond = [node for node in members if rank_order(node) >= len(members)]
    if not beyond:
        return []
    beyond.sort(key=rank_order)
    return [SetRank(node, rank) for node, rank in zip(beyond, vacant(fleet, settings), strict=False)]

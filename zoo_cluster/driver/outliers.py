"""Names the nodes that are much slower than the rest."""

from statistics import median

SLOW_FRACTION = 0.4


def outliers(speeds: dict[int, dict[str, float]]) -> dict[int, list[str]]:
    """Returns, by rank, the tests in which a node reached less than SLOW_FRACTION of the typical speed."""
    found: dict[int, list[str]] = {}
    tests = {test for results in speeds.values() for test in results}
    for test in sorted(tests):
        by_rank = {rank: results[test] for rank, results in speeds.items() if test in results}
        typical = _typical(list(by_rank.values()))
        for rank, speed in by_rank.items():
            if speed < SLOW_FRACTION * typical:
                found.setdefault(rank, []).append(f"{test}: {speed:.0f} MB/s, against {typical:.0f} elsewhere")
    return found


def _typical(speeds: list[float]) -> float:
    """Returns the median without the slowest, which would drag down that of a small cluster."""
    if len(speeds) == 1:
        return speeds[0]
    return median(sorted(speeds)[1:])

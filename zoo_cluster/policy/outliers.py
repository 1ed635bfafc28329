"""Name the nodes that are much slower than the rest."""

from statistics import median

SLOW = 0.4


def outliers(speeds: dict[int, dict[str, float]]) -> dict[int, list[str]]:
    """For each rank, the tests in which it reached less than SLOW of the median without the slowest."""
    found: dict[int, list[str]] = {}
    for test in sorted({name for results in speeds.values() for name in results}):
        values = sorted(results[test] for results in speeds.values() if test in results)
        typical = median(values[1:] or values)
        for rank, results in speeds.items():
            if results.get(test, typical) < SLOW * typical:
                found.setdefault(rank, []).append(f"{test}: {results[test]:.0f} MB/s, against {typical:.0f} elsewhere")
    return found

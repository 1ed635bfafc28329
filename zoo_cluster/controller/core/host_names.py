"""Gives each host one name. Spark often knows a host only by its address, and its tasks tell us its name."""

from dataclasses import replace

from ...wire.allocation import Allocation
from .fleet import Fleet


class HostNames:
    """Keeps the fleet's allocation and its excluded hosts in the hosts' own names."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._from_spark = Allocation()
        self._names: dict[str, str] = {}  # by what Spark calls the host
        self._has_news = False

    def name_of(self, host: str) -> str:
        return self._names.get(host, host)

    def set_allocation(self, allocation: Allocation) -> None:
        self._from_spark = allocation
        self._rename()

    def learn(self, executor_id: str, name: str) -> None:
        """Notes a name for `apply_news`. To rename at each task would make a start quadratic."""
        executor = self._from_spark.executors.get(executor_id)
        if executor and self.name_of(executor.host) != name:
            self._names[executor.host] = name
            self._has_news = True

    def apply_news(self) -> None:
        if self._has_news:
            self._rename()

    def _rename(self) -> None:
        self._has_news = False
        executors = {
            executor_id: replace(executor, host=self.name_of(executor.host))
            for executor_id, executor in self._from_spark.executors.items()
        }
        self._fleet.allocation = replace(self._from_spark, executors=executors)
        exclusions = self._fleet.exclusions
        exclusions.isolated = {self.name_of(host) for host in exclusions.isolated}
        exclusions.failing = {self.name_of(host): record for host, record in exclusions.failing.items()}

"""Gathers the Prometheus metrics of Ray's nodes into one page."""

import http.client
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..wire import network
from ..wire.snapshot import Snapshot

SCRAPE_TIMEOUT_S = 5.0  # half of Prometheus's own default
MAX_PARALLEL_SCRAPES = 64
UP = "zoo_cluster_ray_scrape_up"
_SAMPLE = re.compile(r"([^{\s]+)(?:\{(.*)\})?( [^}]*)")  # name, labels, value


class Exporter(NamedTuple):
    """One of Ray's metrics ports."""

    node_id: str
    address: str


def exporters_of(snapshot: Snapshot) -> list[Exporter]:
    return [Exporter(node.id, address) for node in snapshot.nodes for address in node.metrics_addresses]


def ray_metrics(exporters: Sequence[Exporter], token: str | None) -> str:
    """Asks all exporters at once. One that does not answer costs only its own series."""
    with ThreadPoolExecutor(MAX_PARALLEL_SCRAPES, "zoo_cluster-scrape") as pool:
        pages = pool.map(lambda exporter: _scrape(exporter.address, token), exporters)
        return merge(zip(exporters, pages, strict=True))


def merge(pages: Iterable[tuple[Exporter, str | None]]) -> str:
    """Joins pages in Prometheus's text format, which allows each family once and each series once.

    Nodes on one host report equal labels, so each series gets two more that name its exporter.
    """
    comments = {UP: {"HELP": f"# HELP {UP} 1 if the exporter answered.", "TYPE": f"# TYPE {UP} gauge"}}
    samples: dict[str, list[str]] = {UP: []}
    for exporter, page in pages:
        origin = f'zoo_node="{exporter.node_id}",zoo_exporter="{exporter.address}"'
        samples[UP].append(f"{UP}{{{origin}}} {int(page is not None)}")
        family = ""
        for line in (page or "").split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, keyword, family, *_ = line.split(" ", 3)
                comments.setdefault(family, {}).setdefault(keyword, line)
            elif not line.startswith("#") and (sample := _SAMPLE.fullmatch(line)):
                name, labels, value = sample.groups()
                all_labels = f"{origin},{labels}" if labels else origin
                samples.setdefault(family, []).append(f"{name}{{{all_labels}}}{value}")
    lines: list[str] = []
    for family, family_samples in samples.items():
        lines += comments.get(family, {}).values()
        lines += family_samples
    return "\n".join(lines) + "\n"


def _scrape(address: str, token: str | None) -> str | None:
    """Uses http.client, which ignores the proxy in the environment."""
    connection = http.client.HTTPConnection(*network.split(address), timeout=SCRAPE_TIMEOUT_S)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request("GET", "/metrics", headers=headers)
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            return None
        return response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()

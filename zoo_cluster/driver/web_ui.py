"""Opens the status page of a cluster that this process runs."""

from ..wire import network
from ..wire.errors import StartupError
from .owned_cluster import OwnedCluster


def open_status_page(cluster: OwnedCluster) -> str | None:
    """Returns the page's address, or None without `status_port`. The page closes when the cluster ends."""
    settings = cluster.settings
    if settings.status_port is None:
        return None
    from ..controller.page import StatusPage  # http.server is slow to import

    ports = network.Ports(settings.port_range, cluster.spec.named_ports)
    try:
        listener = ports.listen(settings.status_host, settings.status_port)
    except OSError as error:
        where = f"{settings.status_host}:{settings.status_port}"
        raise StartupError(f"The status page cannot listen on {where} ({error}). Change status_port.") from None
    finally:
        ports.release()
    ray_tokens = [cluster.spec.token] if cluster.spec.token else []
    page = StatusPage(listener, cluster.snapshot, ray_tokens)
    cluster.resources.callback(page.close)
    return page.url

"""Who a request is from, and which route it takes. The first gateway decides, and the owner believes it."""

import functools
import re

from aiokt.wire.calls.web import Headers, header
from aiokt.wire.errors import ServiceNotFound
from aiokt.wire.schema.routes import is_gateways_own, normal_host
from aiokt_gateway.control.route_table import RouteMatch
from aiokt_gateway.control.table import ServiceTable, unreadable
from aiokt_gateway.ownership.base import Ownership
from aiokt_gateway.routes.forwarding import Client, Forwarding, TrustedProxies
from aiokt_gateway.routes.relayed import RequestSource, relayed_source
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings

_IN_CLUSTER = re.compile(r"([a-z0-9-]{1,63})\.([a-z0-9-]{1,63})(?:\.svc(?:\..+)?)?")


class Arrivals:
    def __init__(self, settings: GatewaySettings, services: ServiceTable, ownership: Ownership) -> None:
        self._services = services
        self._routes = services.routes
        self._ownership = ownership
        self._names_port = settings.names_port
        self._proxies = TrustedProxies(settings.trusted_proxies) if settings.trusted_proxies else None

    def source_of(self, headers: Headers, path: str, peer: Client | None, port: int | None) -> RequestSource:
        """`port` is the gateway's own. Raises if the host is one for routes, and none of them fits."""
        peers = self._ownership.peers
        if peers is not None and (relayed := relayed_source(headers, peers)):
            return relayed
        client, forwarding = self._proxies.read(headers, peer) if self._proxies and peer else (peer, None)
        if port is not None and port == self._names_port:
            # Said outright, since the way to the owner may be by TLS.
            forwarding = forwarding or Forwarding("http")
            return RequestSource(client, 0, forwarding, _named_in_cluster(header(headers, b"host")))
        if not self._routes.is_in_use or is_gateways_own(path):
            return RequestSource(client, 0, forwarding)
        host, forwarding = self._host_of(headers, forwarding)
        route = self._routes.find(host, path)
        # A granted host faces its namespace's customers, and must not lead them to any other service.
        if route is None and (namespace := self._routes.grantee(host)):
            if not self._services.has_routes_of(namespace):
                raise unreadable(namespace)
            raise ServiceNotFound(f"no service has a route for {host + path!r:.200}")
        return RequestSource(client, 0, forwarding, route)

    def _host_of(self, headers: Headers, forwarding: Forwarding | None) -> tuple[str, Forwarding | None]:
        host = _name_in(header(headers, b"host") or b"")
        if forwarding is None or (told := _name_in(forwarding.host.encode())) in ("", host):
            return host, forwarding
        if self._routes.knows(host):  # the proxy kept Host, so the other name may be its client's invention
            return host, forwarding._replace(host="")
        return told, forwarding


@functools.lru_cache(maxsize=64)
def _name_in(authority: bytes) -> str:
    return normal_host(authority.decode("latin-1").partition(":")[0].strip())


def _named_in_cluster(authority: bytes | None) -> RouteMatch:
    host = _name_in(authority or b"")
    if (found := _IN_CLUSTER.fullmatch(host)) is None:
        raise ServiceNotFound(f"address a service as <service>.<namespace>, not as {host!r:.100}")
    return RouteMatch(ServiceKey(found[2], found[1]), "")

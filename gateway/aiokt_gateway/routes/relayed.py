"""The header by which one gateway tells another where a request came from, and what it is for."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from aiokt_gateway.control.route_table import RouteMatch
from aiokt_gateway.ownership.base import Owner
from aiokt_gateway.ownership.peers import PeerGroup
from aiokt_gateway.routes.forwarding import Client, Forwarding
from aiokt_gateway.service_key import ServiceKey

RELAYED = b"x-aiokt-relayed"
SOURCE = "aiokt.source"  # in a request's scope: its RequestSource


class RequestSource(NamedTuple):
    client: Client | None
    epoch: int = 0  # under which the last gateway took this one for the owner
    forwarding: Forwarding | None = None
    route: RouteMatch | None = None  # None: the path names the service

    def header_for(self, owner: Owner) -> bytes:
        host, port = self.client or ("", 0)
        text = f"{owner.epoch} {port} {host}"
        if self.forwarding or self.route:
            text += f" {json.dumps([self.forwarding, self.route])}"
        return b"%b: %b\r\n" % (RELAYED, owner.peer.group.vouch(text).encode())


def relayed_source(headers: Iterable[tuple[bytes, bytes]], peers: PeerGroup) -> RequestSource | None:
    """None unless another gateway vouches for it."""
    for name, value in headers:
        if name == RELAYED and (text := peers.vouched(value.decode("latin-1"))):
            epoch, port, host, more = (*text.split(" ", 3), "", "")[:4]
            forwarding, route = json.loads(more) if more else (None, None)
            return RequestSource(
                (host, int(port)) if host else None,
                int(epoch),
                forwarding and Forwarding(*forwarding),
                route and RouteMatch(ServiceKey(*route[0]), route[1]),
            )
    return None

"""The header by which one gateway tells another where a request came from."""

from collections.abc import Iterable
from typing import NamedTuple

from aiokt_gateway.ownership.base import Owner
from aiokt_gateway.ownership.peers import PeerGroup

RELAYED = b"x-aiokt-relayed"


class RequestSource(NamedTuple):
    client: tuple[str, int] | None
    epoch: int = 0  # under which the last gateway took this one for the owner

    def header_for(self, owner: Owner) -> bytes:
        host, port = self.client or ("", 0)
        return b"%b: %b\r\n" % (RELAYED, owner.peer.group.vouch(f"{owner.epoch} {port} {host}").encode())


def source_of(
    headers: Iterable[tuple[bytes, bytes]], connected: tuple[str, int] | None, peers: PeerGroup | None
) -> RequestSource:
    if peers is None:
        return RequestSource(connected)
    for name, value in headers:
        if name == RELAYED and (text := peers.vouched(value.decode("latin-1"))):
            epoch, port, *host = text.split()
            return RequestSource((host[0], int(port)) if host else None, int(epoch))
    return RequestSource(connected)

"""What trusted proxies say of a request, in `X-Forwarded-*` or in `Forwarded` (RFC 7239)."""

import functools
import ipaddress
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiokt.wire.schema.proxies import Network
from aiokt.wire.schema.routes import PREFIX

Client = tuple[str, int]

FORWARDING_HEADERS = frozenset(
    {b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-forwarded-prefix"}
)
_MAX_HOPS = 16
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_AUTHORITY = re.compile(r"(?:[A-Za-z0-9._-]{1,254}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{1,5})?")
_NODE = re.compile(r"(?:\[(?P<v6>[^]]*)\]|(?P<v4>[^:]*))(?::(?:(?P<port>[0-9]{1,5})|_[\w.-]+))?")
_LONGEST_NODE, _LONGEST_PREFIX = 100, 200


class Forwarding(NamedTuple):
    """The request as its client made it. What is empty was not told."""

    scheme: str = ""  # http or https
    host: str = ""
    prefix: str = ""  # that the proxies took off the path
    earlier: str = ""  # the addresses before the client's, for which no one vouches


class TrustedProxies:
    def __init__(self, networks: Sequence[Network]) -> None:
        self._networks = networks
        self.trusts = functools.lru_cache(maxsize=1024)(self._trusts)

    def _trusts(self, host: str) -> bool:
        node = _node(host)
        return node is not None and any(ipaddress.ip_address(node[0]) in each for each in self._networks)

    def read(self, headers: Iterable[tuple[bytes, bytes]], peer: Client) -> tuple[Client, Forwarding | None]:
        """The client, and what else is told. Each proxy appends, so all is read from the end."""
        if not self.trusts(peer[0]):
            return peer, None
        told: dict[bytes, list[str]] = {}
        for name, value in headers:
            if name in FORWARDING_HEADERS:
                told.setdefault(name, []).extend(map(str.strip, value.decode("latin-1").split(",")))
        if not told:
            return peer, None
        # A proxy passes on the kind that it does not write, so the two are never mixed.
        if b"forwarded" in told and b"x-forwarded-for" not in told:
            elements = [_pairs(element) for element in told[b"forwarded"][-_MAX_HOPS:]]
            chain, schemes, hosts = ([e.get(name, "") for e in elements] for name in ("for", "proto", "host"))
        else:
            chain, schemes, hosts = (told.get(b"x-forwarded-" + n, []) for n in (b"for", b"proto", b"host"))
        client, hops = self._walk(chain, peer)
        scheme, host, prefix = (
            values[-min(hops, len(values))] if values else ""
            for values in (schemes, hosts, told.get(b"x-forwarded-prefix", []))
        )
        prefix = prefix.removesuffix("/")
        return client, Forwarding(
            _SCHEMES.get(scheme.lower(), ""),
            host if _AUTHORITY.fullmatch(host) else "",
            prefix if len(prefix) <= _LONGEST_PREFIX and PREFIX.fullmatch(prefix) else "",
            ", ".join(node[0] for node in map(_node, chain[-_MAX_HOPS:-hops]) if node),
        )

    def _walk(self, chain: list[str], client: Client) -> tuple[Client, int]:
        """The first who is no trusted proxy, and how many proxies it came through."""
        hops = 0
        for text in reversed(chain[-_MAX_HOPS:]):
            hops += 1
            if (node := _node(text)) is None:  # such as "unknown": the proxy is all that is known
                break
            if not self.trusts((client := node)[0]):
                break
        return client, max(hops, 1)


def _pairs(element: str) -> dict[str, str]:
    """No value of use holds a comma or a semicolon. So a client's stray quote cannot hide what follows."""
    pairs = (pair.partition("=") for pair in element.split(";"))
    return {name.strip().lower(): value.strip().strip('"') for name, _, value in pairs}


def _node(text: str) -> Client | None:
    return _parsed_node(text) if len(text) <= _LONGEST_NODE else None


@functools.lru_cache(maxsize=1024)
def _parsed_node(text: str) -> Client | None:
    found = _NODE.fullmatch(text)
    host, port = (found["v6"] or found["v4"] or "", int(found["port"] or 0)) if found else (text, 0)
    try:
        address = ipaddress.ip_address(host.partition("%")[0])  # a zone may be any text
    except ValueError:
        return None
    return str(getattr(address, "ipv4_mapped", None) or address), port

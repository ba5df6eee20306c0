"""How the proxies that a gateway trusts are named."""

import ipaddress

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text)
    except ValueError as error:
        raise ValueError(
            f"a trusted proxy must be an address or a network, such as 10.0.0.0/8: {error!s:.200}"
        ) from None

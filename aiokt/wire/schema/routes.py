"""How a route and a granted host are written: "api.example.com/v1", and "*.example.com"."""

import re

from aiokt.wire.schema.cluster import GATEWAY_NAME
from aiokt.wire.schema.rules import require

MAX_ROUTES = 32  # of one service
# No dot segments, and nothing that a client might send either encoded or plain.
PREFIX = re.compile(r"(?:/(?!\.\.?(?:/|$))[A-Za-z0-9._~-]+)*")

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
_LONGEST_HOST, _LONGEST_PREFIX = 253, 200


def is_gateways_own(path: str) -> bool:
    return path in ("/health", "/metrics", "/_") or path.startswith("/_/")


def normal_host(host: str) -> str:
    return host.lower().removesuffix(".")


def split_route(route: str) -> tuple[str, str]:
    """Its host and its prefix, which is empty for the whole host."""
    host, slash, rest = route.partition("/")
    return normal_host(host), (slash + rest).removesuffix("/")


def normal_route(route: str) -> str:
    return "".join(split_route(route))


def check_routes(routes: tuple[str, ...]) -> None:
    require(len(routes) <= MAX_ROUTES, f"a service has at most {MAX_ROUTES} routes")
    for route in routes:
        host, prefix = split_route(route)
        what = f"{route!r:.100} in routes"
        require(
            host and "://" not in route,
            f"{what} must be a host and perhaps a path, with no scheme, such as 'api.example.com/v1'",
        )
        _check_host(host, what)
        require(
            len(prefix) <= _LONGEST_PREFIX and PREFIX.fullmatch(prefix),
            f"the path of {what} must be a plain prefix such as /v1: up to {_LONGEST_PREFIX} letters, "
            "digits and '._~-' between single slashes. It covers all that lies below it",
        )
        require(
            not is_gateways_own(prefix),
            f"{what} cannot be had: /health, /metrics and all under /_/ are the gateway's on every host",
        )


def check_grant(host: str) -> None:
    what = f"--host {host!r:.100}"
    require("/" not in host, f"{what} must be a name alone, such as api.example.com; services choose paths")
    _check_host(name := host.removeprefix("*."), what)
    labels = name.split(".")
    is_internal = labels[0] == GATEWAY_NAME or "svc" in (labels[-1], *labels[-3:-2]) or host == "localhost"
    require(not is_internal, f"{what} cannot be granted, since pods or clients find the gateway by it")


def _check_host(host: str, what: str) -> None:
    require(
        "[" not in host and not host.rpartition(".")[2].partition(":")[0].isdecimal(),
        f"{what} needs a host's name, not an address. On this machine, 'localhost' will do",
    )
    require(":" not in host, f"{what} must have no port: a route answers on any")
    require(
        len(host) <= _LONGEST_HOST and _HOST.fullmatch(host),
        f"the host of {what} must be ASCII letters, digits and inner '-' or '.', such as api.example.com",
    )

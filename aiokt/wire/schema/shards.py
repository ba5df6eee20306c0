"""How several gateways divide services among them. Clients and stored epochs rely on it, so it is fixed."""

import zlib
from collections.abc import Mapping
from typing import Any, Final

SHARDS: Final = 32
SHARD_HEADER: Final = "x-aiokt-shard"  # tells the gateway that takes a connection whose it is
_OF_NO_SERVICE = ("secrets.", "volumes.", "tokens.", "backup.secret", "jobs.list", "jobs.totals")


def shard_of(namespace: str, service: str, shards: int = SHARDS) -> int:
    """A lone gateway on its own volume has one shard."""
    return zlib.crc32(f"{namespace}/{service}".encode(errors="replace")) % shards


def service_named(operation: str, arguments: Mapping[str, Any]) -> str | None:
    """The service whose owner is to perform an operation, if its arguments tell."""
    named = arguments.get("saved", arguments)
    name = named.get("name") if isinstance(named, Mapping) else None
    return name if isinstance(name, str) and not operation.startswith(_OF_NO_SERVICE) else None

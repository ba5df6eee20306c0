"""How several gateways divide services among them. Clients and stored epochs rely on it, so it is fixed."""

import zlib
from typing import Final

SHARDS: Final = 32


def shard_of(namespace: str, service: str, shards: int = SHARDS) -> int:
    """A lone gateway on its own volume has one shard."""
    return zlib.crc32(f"{namespace}/{service}".encode(errors="replace")) % shards

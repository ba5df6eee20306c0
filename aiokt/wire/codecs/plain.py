"""Plain data as bytes: greetings, notes, and the arguments and results of operations."""

from collections.abc import Callable
from typing import Any

import msgpack

from aiokt.wire.errors import ProtocolError

_KEPT_BELOW = 256 * 1024  # a Packer never gives back the memory that it grew to


def packing(**options: Any) -> Callable[[Any], bytes]:
    """Like `msgpack.packb`, which makes a new Packer each time."""
    idle: list[Any] = []  # one is out of it while in use, which is safe across threads and signal handlers

    def pack(data: Any) -> bytes:
        try:
            packer = idle.pop()
        except IndexError:
            packer = msgpack.Packer(unicode_errors="surrogatepass", **options)
        packed: bytes = packer.pack(data)
        if len(packed) < _KEPT_BELOW:
            idle.append(packer)
        return packed

    return pack


pack = packing()


def unpack(data: bytes | list[bytes | memoryview]) -> Any:
    try:
        return msgpack.unpackb(data[0] if isinstance(data, list) else data, unicode_errors="surrogatepass")
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"expected msgpack data: {str(error) or type(error).__name__}") from None

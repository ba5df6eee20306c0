"""Plain data as bytes: greetings, notes, and the arguments and results of operations."""

from typing import Any

import msgpack

from aiokt.wire.errors import ProtocolError


def pack(data: Any) -> bytes:
    packed: bytes = msgpack.packb(data, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes | list[bytes | memoryview]) -> Any:
    try:
        return msgpack.unpackb(data[0] if isinstance(data, list) else data, unicode_errors="surrogatepass")
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"expected msgpack data: {str(error) or type(error).__name__}") from None

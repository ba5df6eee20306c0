"""An HTTP or WebSocket request for a service's web app, as one call with the option `asgi`.

The arguments are a `WebRequest`. The answer is a whole `WebResponse` as the result, or one as the note
"head" followed by a stream. Items are pieces of a body, or on a WebSocket its messages as plain data.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from typing import Any, Final, NamedTuple

from aiokt.wire.codecs import Payload, plain
from aiokt.wire.protocol.frames import INLINE_LIMIT

Message = MutableMapping[str, Any]
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

HEAD: Final = "head"
GONE: Final = "gone"  # a note, which needs no credit and so reaches even an app that never reads
END_OF_BODY: Final = b""
SWITCHING_PROTOCOLS: Final = 101
HEAD_LIMIT: Final = 32 * 1024
SMALL_BODY: Final = 24 * 1024  # fits into one frame with its head

_HOP_BY_HOP: Final = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade".split()
)


class WebRequest(NamedTuple):
    scheme: str  # http, https, ws or wss
    method: str
    prefix: str  # where the app is mounted
    path: bytes  # below the prefix, still percent-encoded
    query: bytes
    headers: Headers
    client: tuple[str, int] | None
    body: bytes = b""
    more_body: bool = False  # the body follows as items, up to END_OF_BODY
    subprotocols: tuple[str, ...] = ()


class WebResponse(NamedTuple):
    status: int
    headers: Headers
    body: bytes = b""
    subprotocol: str | None = None


def is_server_error(response: object) -> bool:
    """Whether a packed `WebResponse` has a status of 5xx. Its body is not decoded."""
    return isinstance(response, bytes) and plain.pack(500) <= response[1:4] <= plain.pack(599)


def status_of(server_error: bytes) -> int:
    return int(plain.unpack(server_error[1:4]))


def end_to_end(headers: Iterable[tuple[bytes, bytes]], without: frozenset[bytes] = frozenset()) -> Headers:
    """The headers that a proxy passes on, in order and with their names in lower case."""
    kept: Headers = []
    named: set[bytes] = set()
    for name, value in headers:
        name = name.lower()
        if name == b"connection":
            named.update(option.strip() for option in value.lower().split(b","))
        elif name not in _HOP_BY_HOP and name not in without:
            kept.append((name, value))
    return [header for header in kept if header[0] not in named] if named else kept


def header(headers: Headers, name: bytes) -> bytes | None:
    for found, value in headers:
        if found == name:
            return value
    return None


def pieces(body: bytes) -> Iterator[bytes]:
    """Cut part of a body into items that each fit a frame."""
    return (body[start : start + INLINE_LIMIT] for start in range(0, len(body), INLINE_LIMIT))


def as_bytes(item: Payload) -> bytes:
    return item if isinstance(item, bytes) else b"".join(item)


def socket_item(message: Message) -> str | bytes:
    """What an ASGI WebSocket message carries."""
    text = message.get("text")
    return str(text) if text is not None else bytes(message["bytes"])


def socket_message(kind: str, item: str | bytes) -> Message:
    return {"type": kind, "text" if isinstance(item, str) else "bytes": item}

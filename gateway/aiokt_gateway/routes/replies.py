"""Plain ASGI requests and replies, for the routes that are too busy for Starlette's own."""

from collections.abc import Iterable

from starlette.types import Receive, Scope, Send

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.failures import http_failure
from aiokt.wire.version import VERSION

Headers = Iterable[tuple[bytes, bytes]]

JSON = b"application/json"
# Tells our 503s from those of a proxy in between.
MARK = (b"x-aiokt-version", VERSION.encode())


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """Raises ConnectionResetError if the caller leaves first."""
    for name, value in scope["headers"]:
        if name == b"content-length" and int(value) > limit:
            raise _too_large(limit)
    pieces, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionResetError
        pieces.append(message["body"])
        size += len(message["body"])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(pieces)


def _too_large(limit: int) -> LimitExceeded:
    return LimitExceeded(
        f"an HTTP body may hold at most {limit >> 20} MiB; the Python client sends larger values"
    )


async def reply(
    send: Send, status: int, body: bytes, content_type: bytes = JSON, headers: Headers = ()
) -> None:
    fields = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), MARK, *headers]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


async def reply_failure(send: Send, failure: bytes, headers: Headers = ()) -> None:
    status, body = http_failure(failure)
    advice = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
    await reply(send, status, body, JSON, [*headers, *advice.get(status, ())])

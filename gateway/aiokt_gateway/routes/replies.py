"""Plain ASGI requests and replies, for the routes that are too busy for Starlette's own."""

import contextlib
import math
from collections.abc import Iterable, Iterator

from starlette.types import Message, Receive, Scope, Send

from aiokt.wire.calls.retrying import asked_pause, rate_limit_wait
from aiokt.wire.codecs.failures import http_failure
from aiokt.wire.errors import LimitExceeded, Overloaded
from aiokt.wire.protocol.frames import INLINE_LIMIT
from aiokt.wire.version import VERSION

Headers = Iterable[tuple[bytes, bytes]]

JSON = b"application/json"
# Tells our 503s from those of a proxy in between.
MARK = (b"x-aiokt-version", VERSION.encode())
_BODIES_LIMIT = 512 * 1024**2


class BodyBudget:
    """Bounds the memory of all the large bodies that are arriving, queued or in use."""

    def __init__(self, limit: int = _BODIES_LIMIT) -> None:
        self._limit = limit
        self._held = 0

    @contextlib.contextmanager
    def charging(self, receive: Receive) -> Iterator[Receive]:
        """A `receive` whose bytes count until the block ends. Small calls are never refused."""
        size = 0

        async def charged() -> Message:
            nonlocal size
            message = await receive()
            if arrived := len(message.get("body", b"")):
                size += arrived
                self._held += arrived
                if self._held > self._limit and size > INLINE_LIMIT:
                    raise Overloaded(
                        f"the gateway holds at most {self._limit >> 20} MiB of HTTP bodies; try again later"
                    )
            return message

        try:
            yield charged
        finally:
            self._held -= size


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


def describing(body: bytes, content_type: bytes) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), MARK]


async def reply(
    send: Send, status: int, body: bytes, content_type: bytes = JSON, headers: Headers = ()
) -> None:
    fields = [*describing(body, content_type), *headers]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


def refusing(scope: Scope, send: Send) -> Send:
    """A `send` that takes an HTTP reply, even in answer to a WebSocket handshake."""
    if scope["type"] == "http":
        return send
    return lambda message: send({**message, "type": f"websocket.{message['type']}"})


async def reply_failure(send: Send, failure: bytes, headers: Headers = ()) -> None:
    status, body = http_failure(failure)
    pause = asked_pause(failure)
    if status == 429 and (wait := rate_limit_wait(failure)) is not None:
        pause = max(wait, 1)
    if pause is not None or status == 503:
        headers = [*headers, (b"retry-after", b"%d" % math.ceil(1 if pause is None else pause))]
    elif status == 401:
        headers = [*headers, (b"www-authenticate", b"Bearer")]
    await reply(send, status, body, JSON, headers)

"""Gets a stream through proxies, which would buffer it, and cut it off once it is quiet."""

import asyncio
import contextlib
from typing import Self

from starlette.types import Message, Send

from aiokt.wire.calls.web import Headers, header

_BUFFERING = b"x-accel-buffering"
_QUIET_LIMIT = 15.0  # well below nginx's 60 s, and the 30 s of some load balancers
_COMMENT = b": keep-alive\n\n"
_EVENT_ENDS = (b"\n\n", b"\r\r", b"\n\r", b"\n\r\n", b"\r\r\n")  # any line's end, and then another


def _takes_comments(headers: Headers) -> bool:
    """Whether it is an event stream whose bytes can be added to."""
    media_type = (header(headers, b"content-type") or b"").partition(b";")[0].strip().lower()
    is_fixed = header(headers, b"content-length") or header(headers, b"content-encoding")
    return media_type == b"text/event-stream" and not is_fixed


class StreamedReply:
    """An event stream gets a comment whenever it has been quiet between two events."""

    def __init__(self, send: Send, head: Message, *, starts_unasked: bool = False) -> None:
        """`head` goes before the first piece, or with `starts_unasked` before the first comment."""
        self.has_started = False
        self._send = send
        self._head = head
        self._body_type = head["type"].replace(".start", ".body")
        self._starts_unasked = starts_unasked
        self._loop = asyncio.get_running_loop()
        self._tail = b"\n\n"
        self._last_sent = 0.0
        self._is_writing = False
        self._timer: asyncio.TimerHandle | None = None
        self._commenting: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        headers = self._head["headers"]
        # A download of known length is better buffered, which frees its replica sooner.
        if not (header(headers, b"content-length") or header(headers, _BUFFERING)):
            headers.append((_BUFFERING, b"no"))
        if _takes_comments(headers):
            self._last_sent = self._loop.time()
            self._timer = self._loop.call_later(_QUIET_LIMIT, self._look)
        return self

    def __exit__(self, *_: object) -> None:
        for pending in self._timer, self._commenting:
            if pending is not None:
                pending.cancel()

    async def start(self) -> None:
        if not self.has_started:
            self.has_started = True
            await self._send(self._head)

    async def write(self, body: bytes, *, more: bool = True) -> None:
        self._is_writing = True
        if self._commenting is not None:  # it may be waiting for a slow reader
            await self._commenting
        if not self.has_started:
            await self.start()
        await self._send({"type": self._body_type, "body": body, "more_body": more})
        if self._timer is not None and body:
            self._tail, self._last_sent = (self._tail + body[-3:])[-3:], self._loop.time()
        self._is_writing = not more

    def _look(self) -> None:
        """One timer outlasts many events."""
        left = self._last_sent + _QUIET_LIMIT - self._loop.time()
        is_free = (self.has_started or self._starts_unasked) and not (self._is_writing or self._commenting)
        if left <= 0 and is_free and self._tail.endswith(_EVENT_ENDS):
            self._commenting = self._loop.create_task(self._comment())
        self._timer = self._loop.call_later(left if left > 0 else _QUIET_LIMIT, self._look)

    async def _comment(self) -> None:
        with contextlib.suppress(OSError):  # the stream's own listener sees that the client has left
            await self.start()
            await self._send({"type": self._body_type, "body": _COMMENT, "more_body": True})
        self._commenting = None

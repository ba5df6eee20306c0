"""Passes a plain HTTP request to its service's owner, and the answer back. Bodies are never held whole."""

import asyncio
from collections import deque

import httptools
from starlette.types import Message, Receive, Scope, Send

from aiokt.wire.calls import web
from aiokt.wire.errors import CallLost
from aiokt_gateway.ownership.base import Owner
from aiokt_gateway.ownership.peers import Peer, PeerConnection
from aiokt_gateway.routes.relayed import RELAYED, RequestSource

_OURS_TO_SEND = frozenset({RELAYED, b"content-length", b"expect"})
_OURS_TO_ANSWER = frozenset({b"date"})
_IDLE_LIMIT = 256  # connections to one gateway
_IDLE_TIMEOUT = 60.0  # shorter than the owner's, so that it never closes one as we take it
_READ_AHEAD = 8  # messages


class OwnerConnection(PeerConnection):
    """One request at a time."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer)
        self.idle_since = 0.0
        self._messages: deque[Message] = deque()
        self._arrived, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._headers: web.Headers = []
        self._parser = httptools.HttpResponseParser(self)
        self._has_no_body = self._is_kept_alive = self._is_sent = False

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._arrived.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
        if len(self._messages) > _READ_AHEAD:
            self.transport.pause_reading()
        self._arrived.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        headers, self._headers = web.end_to_end(self._headers, _OURS_TO_ANSWER), []
        self._is_kept_alive = self._parser.should_keep_alive()
        status = self._parser.get_status_code()
        self._messages.append({"type": "http.response.start", "status": status, "headers": headers})
        if self._has_no_body:  # the parser cannot know, and would wait for one
            self._is_kept_alive = False
            self.on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._messages.append({"type": "http.response.body", "body": body, "more_body": True})

    def on_message_complete(self) -> None:
        if self._messages and self._messages[-1].get("more_body"):
            self._messages[-1]["more_body"] = False
        else:
            self._messages.append({"type": "http.response.body", "more_body": False})

    async def exchange(self, relayed: bytes, scope: Scope, receive: Receive, send: Send) -> bool:
        """Says whether the connection can be used again."""
        self._has_no_body, self._is_sent = scope["method"] == "HEAD", False
        length = web.header(scope["headers"], b"content-length")
        is_chunked = bool(web.header(scope["headers"], b"transfer-encoding"))
        framing = b"content-length: %d\r\n" % int(length) if length else b""
        head = _head(scope, relayed + (b"transfer-encoding: chunked\r\n" if is_chunked else framing))
        sending = asyncio.create_task(self._send_request(head, receive, is_chunked))
        try:
            return await self._pass_answer(send) and self._is_sent and self._is_kept_alive
        finally:
            sending.cancel()

    async def _send_request(self, unsent: bytes, receive: Receive, is_chunked: bool) -> None:
        """Then waits for the client to leave, which the owner learns as it would from the client itself."""
        while (message := await receive())["type"] != "http.disconnect" and not self.transport.is_closing():
            body, self._is_sent = message.get("body", b""), not message.get("more_body")
            if is_chunked:
                body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + b"0\r\n\r\n" * self._is_sent
            self.transport.write(unsent + body)
            unsent = b""
            if not self._is_sent:
                await self._writable.wait()
        self.transport.abort()

    async def _pass_answer(self, send: Send) -> bool:
        has_begun = False
        while True:
            while self._messages:
                await send(message := self._messages.popleft())
                if message.get("more_body") is False:
                    return True
                has_begun = True
            if self.transport.is_closing():
                if has_begun:  # it is left unfinished, so that no client takes a part for the whole
                    return False
                raise CallLost("the request may or may not have run: the service's gateway was lost")
            self.transport.resume_reading()
            self._arrived.clear()
            await self._arrived.wait()


def _head(scope: Scope, ours: bytes) -> bytes:
    target = scope["raw_path"] + (scope["query_string"] and b"?" + scope["query_string"])
    theirs = b"".join(b"%b: %b\r\n" % each for each in web.end_to_end(scope["headers"], _OURS_TO_SEND))
    return b"%b %b HTTP/1.1\r\n%b%b\r\n" % (scope["method"].encode(), target, theirs, ours)


class HttpRelay:
    def __init__(self) -> None:
        self._idle: dict[Peer, list[OwnerConnection]] = {}

    async def connect(self, owner: Owner) -> tuple[Owner, OwnerConnection]:
        idle, now = self._idle.get(owner.peer, []), asyncio.get_running_loop().time()
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing() and now - connection.idle_since < _IDLE_TIMEOUT:
                return owner, connection
            connection.transport.close()
        self._idle = {peer: each for peer, each in self._idle.items() if peer.connections}
        return owner, await owner.peer.connect(OwnerConnection)

    async def relay(
        self,
        way: tuple[Owner, OwnerConnection],
        source: RequestSource,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        (owner, connection), is_reusable = way, False
        try:
            is_reusable = await connection.exchange(source.header_for(owner), scope, receive, send)
        finally:
            idle = self._idle.setdefault(owner.peer, [])
            if is_reusable and len(idle) < _IDLE_LIMIT and not connection.transport.is_closing():
                connection.idle_since = asyncio.get_running_loop().time()
                connection.transport.resume_reading()
                idle.append(connection)
            else:
                connection.transport.abort()

"""One call, as the scope, `receive` and `send` of an ASGI request."""

import asyncio
import functools
import sys
from typing import Any
from urllib.parse import quote, unquote

from aiokt.wire.calls import web
from aiokt.wire.calls.response import Response
from aiokt.wire.calls.web import Headers, Message, Scope, WebRequest, WebResponse
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, Error
from aiokt.wire.protocol.frames import INLINE_LIMIT
from aiokt_pod.worker.web.prefix import under_prefix

_CR, _LF, _PERCENT = b"\r\n%"  # a number is found in bytes ten times as fast as bytes are


class Exchange:
    """Holds a response's head back for one turn of the loop, so that a small response is one frame."""

    _response_type: str

    def __init__(self, request: WebRequest, response: Response) -> None:
        self._request = request
        self._response = response
        self._head: WebResponse | None = None
        self._streaming = False
        self._over = asyncio.Event()

    def scope(self, state: dict[str, Any]) -> Scope:
        request, path = self._request, self._request.path
        return {
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "scheme": request.scheme,
            "root_path": request.prefix,
            "path": request.prefix + (unquote(path) if _PERCENT in path else path.decode(errors="replace")),
            "raw_path": _quoted(request.prefix) + path,
            "query_string": request.query,
            "headers": list(map(tuple, request.headers)),
            "client": tuple(request.client) if request.client else None,
            "server": None,
            "state": state,
        }

    async def receive(self) -> Message:
        raise NotImplementedError

    async def send(self, message: Message) -> None:
        if self._response.cancelled:
            raise ConnectionResetError("the client has left")
        kind = message["type"]
        if self._over.is_set():
            raise RuntimeError(f"{kind} was sent after the response had ended")
        if kind == f"{self._response_type}.start" and self._head is None:
            self._head = WebResponse(int(message["status"]), under_prefix(_headers(message), self._request))
            asyncio.get_running_loop().call_soon(self._open)
        elif kind == f"{self._response_type}.body" and self._head is not None:
            await self._write(self._head, bytes(message.get("body", b"")), message.get("more_body", False))
        else:
            raise RuntimeError(f"the ASGI message {kind} is out of place here")

    async def _write(self, head: WebResponse, body: bytes, more: bool) -> None:
        if not (more or self._streaming) and len(body) < INLINE_LIMIT:
            self._finish(plain.pack((head.status, head.headers, body)))
            return
        self._open()
        for piece in web.pieces(body):
            await self._response.send(piece)
        if not more:
            self._finish()

    def _open(self) -> None:
        if not (self._streaming or self._over.is_set()):
            self._streaming = True
            self._response.note(web.HEAD, self._head)
            self._response.open()

    def _finish(self, result: bytes = b"") -> None:
        self._over.set()
        self._response.finish(result)

    def conclude(self) -> None:
        """The app has returned."""
        if not (self._over.is_set() or self._response.cancelled):
            print("The app returned without completing its response.", file=sys.stderr)
            self.crash()

    def crash(self) -> None:
        if self._over.is_set():
            return
        if self._streaming:
            self.fail(Error("the app failed during its response"))
        else:
            self._answer_plainly(500, b"Internal Server Error")

    def fail(self, error: Error) -> None:
        if not self._over.is_set():
            self._over.set()
            self._response.fail(pack_failure(error))

    def abandon(self) -> None:
        """Wake whatever the app has left waiting for the client to go."""
        if self._response.cancelled:
            self._response.finish()
        self._over.set()

    def _answer_plainly(self, status: int, text: bytes) -> None:
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(text))]
        self._finish(plain.pack(WebResponse(status, headers, text)))


class HttpExchange(Exchange):
    _response_type = "http.response"
    _body_read = False

    def scope(self, state: dict[str, Any]) -> Scope:
        scope = super().scope(state)
        scope.update(type="http", method=self._request.method)
        return scope

    async def receive(self) -> Message:
        if self._body_read:
            await self._over.wait()
            return {"type": "http.disconnect"}
        if not self._request.more_body:
            self._body_read = True
            return {"type": "http.request", "body": self._request.body, "more_body": False}
        try:
            piece = web.as_bytes(await self._response.receive())
        except CallLost:
            return {"type": "http.disconnect"}
        self._body_read = piece == web.END_OF_BODY
        return {"type": "http.request", "body": piece, "more_body": not self._body_read}


class SocketExchange(Exchange):
    _response_type = "websocket.http.response"

    def __init__(self, request: WebRequest, response: Response) -> None:
        super().__init__(request, response)
        self._connected = self._accepted = False
        self._client_left = False  # its last messages may still be unread
        self._all_read = False
        response.on_note = self._on_note

    def _on_note(self, topic: str, _: object) -> None:
        self._client_left |= topic == web.GONE

    def scope(self, state: dict[str, Any]) -> Scope:
        scope = super().scope(state)
        scope.update(
            type="websocket", subprotocols=self._request.subprotocols, extensions={self._response_type: {}}
        )
        return scope

    async def receive(self) -> Message:
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        try:
            item = [1006, ""] if self._all_read else plain.unpack(await self._response.receive())
        except CallLost:
            item = [1006, ""]
        if isinstance(item, list):
            self._client_left = self._all_read = True
            return {"type": "websocket.disconnect", "code": item[0], "reason": item[1]}
        return web.socket_message("websocket.receive", item)

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "websocket.close":
            self._close(int(message.get("code", 1000)), message.get("reason") or "")
        elif kind == "websocket.accept" and self._head is None:
            self._head = WebResponse(
                web.SWITCHING_PROTOCOLS, _headers(message), b"", message.get("subprotocol")
            )
            self._accepted = True
            self._open()
        elif kind == "websocket.send" and self._accepted:
            if self._client_left or self._response.cancelled or self._over.is_set():
                raise ConnectionResetError("the WebSocket is closed")
            await self._response.send(plain.pack(web.socket_item(message)))
        else:
            await super().send(message)

    def conclude(self) -> None:
        if self._accepted:
            self._close(1000, "")
        else:
            super().conclude()

    def _close(self, code: int, reason: str) -> None:
        if self._accepted:
            self._finish(plain.pack([code, reason]))
        else:
            self._answer_plainly(403, b"Forbidden")


@functools.lru_cache(maxsize=16)
def _quoted(prefix: str) -> bytes:
    return quote(prefix).encode()


def _headers(message: Message) -> Headers:
    return [(_field(name), _field(value)) for name, value in message.get("headers") or ()]


def _field(text: bytes | str) -> bytes:
    field = text if type(text) is bytes else text.encode("latin-1") if isinstance(text, str) else bytes(text)
    if _CR in field or _LF in field:
        raise ValueError(f"a header may not hold a line break: {field!r:.80}")
    return field

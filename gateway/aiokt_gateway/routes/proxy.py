"""The reverse proxy to a service's web app: one HTTP or WebSocket request becomes one duplex call."""

import asyncio
import contextlib
import random
from functools import partial
from typing import Any
from urllib.parse import unquote

from aiokt.wire.calls import web
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.web import Headers, Message, Receive, Scope, Send, WebResponse
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.protocol.frames import Options
from aiokt_gateway.routes.forwarding import FORWARDING_HEADERS, Forwarding
from aiokt_gateway.routes.option_headers import OPTION_HEADERS, set_option
from aiokt_gateway.routes.relayed import RELAYED, SOURCE
from aiokt_gateway.routes.replies import refusing, reply_failure
from aiokt_gateway.routes.streamed_reply import StreamedReply

# In a scope: the header with our token, which the app must not see.
CREDENTIAL_HEADER = "aiokt.credential_header"

_HANDSHAKE = (b"sec-websocket-key", b"sec-websocket-version", b"sec-websocket-extensions")
_NOT_FOR_THE_APP = frozenset({b"x-aiokt-token", RELAYED, b"expect", *FORWARDING_HEADERS, *_HANDSHAKE})
_WITH_AUTHORIZATION = _NOT_FOR_THE_APP | {b"authorization"}
_NOT_FOR_THE_CLIENT = frozenset({b"date"})  # the gateway's own server writes it
_NOTHING_TOLD = Forwarding()
# Most calls are over by then, and are spared a task that listens for the client's leaving.
WATCH_AFTER = 0.05
_READ_AHEAD = 4  # messages, so that a client's leaving shows even while the app is not reading
_CLOSING_TIME = 10.0  # for an app to finish after its WebSocket has closed


async def serve_app(
    caller: Caller, service: str, prefix: str, scope: Scope, receive: Receive, send: Send
) -> None:
    """Answer an authorised request for a path under `prefix`."""
    kind = _ProxiedSocket if scope["type"] == "websocket" else ProxiedRequest
    try:
        exchange = kind(caller, service, prefix, scope)
    except Error as error:
        await _refuse(scope, send, pack_failure(error), _request_id_in(scope["headers"]))
        return
    if (body := await exchange.read_opening(receive)) is not None:
        exchange.start(body, asyncio.get_running_loop())
        await exchange.conclude(receive, send)


def _request_id_in(headers: Headers) -> str:
    given = web.header(headers[::-1], b"x-request-id")
    return given[:200].decode("latin-1") if given else f"{random.getrandbits(64):016x}"


async def _refuse(scope: Scope, send: Send, failure: bytes, request_id: str) -> None:
    await reply_failure(refusing(scope, send), failure, [(b"x-request-id", request_id.encode("latin-1"))])


class _Exchange:
    """What HTTP and WebSocket requests have in common, which includes being refused in HTTP."""

    _response_type: str
    _receive: Receive
    _send: Send
    request: Request  # once it has started
    is_small = False  # whether all that the client has to say travels with the head
    _started = _client_left = False

    def __init__(self, caller: Caller, service: str, prefix: str, scope: Scope) -> None:
        self._caller, self._service, self._scope = caller, service, scope
        self._asked = _head_of(scope, prefix)
        self._options: Options = {"asgi": True}
        *_, headers, _ = self._asked
        self._request_id = _request_id_in(headers)
        for name, value in headers:
            if name in OPTION_HEADERS:
                set_option(self._options, name, value)

    def start(self, body: bytes, loop: asyncio.AbstractEventLoop) -> None:
        self.request = Request(self._caller, loop.create_future())
        self._heads: list[Any] = []
        self.request.on_note = partial(_keep_head, self._heads)  # a method would make a cycle to collect
        more_body, subprotocols = self._scope["type"] == "http", self._scope.get("subprotocols", ())
        whole = (*self._asked, body, more_body and not self.is_small, subprotocols)
        self.request.start(self._service, "", self._request_id, self._options, plain.pack(whole))

    async def conclude(self, receive: Receive, send: Send) -> None:
        self._receive, self._send, loop = receive, send, asyncio.get_running_loop()
        listeners: list[asyncio.Task[None]] = []
        delay = WATCH_AFTER if self.is_small else 0
        timer = loop.call_later(delay, lambda: listeners.append(loop.create_task(self._listen())))
        try:
            await self._answer()
        except Failed as failed:
            await self._fail(failed.failure)
        except Error as error:
            await self._fail(pack_failure(error))
        finally:
            timer.cancel()
            for listener in listeners:
                listener.cancel()
            self.request.cancel()

    def response_for(self, result: Payload) -> WebResponse:
        return _for_client(*plain.unpack(result))

    async def _answer(self) -> None:
        try:
            whole = await self.request.answer
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            return  # `_listen` gave the call up
        if whole is not None:
            response = self.response_for(whole)
            await self._tell(self._opening(response))
            await self._tell(
                {"type": f"{self._response_type}.body", "body": response.body, "more_body": False}
            )
        elif not self._heads:
            raise ProtocolError("the service answered with a stream that has no head", status_code=502)
        else:
            await self._stream(_for_client(*self._heads[0]))

    async def _stream(self, head: WebResponse) -> None:
        with StreamedReply(self._tell, self._opening(head)) as reply:
            await reply.start()
            async for item in self.request:
                await reply.write(web.as_bytes(item))
            await reply.write(b"", more=False)

    def _opening(self, head: WebResponse) -> Message:
        self._started = True
        return {"type": f"{self._response_type}.start", "status": head.status, "headers": head.headers}

    async def _tell(self, message: Message) -> None:
        if not self._client_left:
            try:
                await self._send(message)
            except OSError:
                self._on_client_left()

    def _on_client_left(self) -> None:
        self._client_left = True

    async def _fail(self, failure: bytes) -> None:
        # A response that has begun is left unfinished: the server then drops the connection, so that
        # the client cannot take a part for the whole.
        if not self._started:
            await _refuse(self._scope, self._tell, failure, self._request_id)

    async def _pass_on(self) -> None:
        """Forward what the client sends, until it leaves."""
        arrived: asyncio.Queue[Message] = asyncio.Queue(_READ_AHEAD)

        async def forward() -> None:
            while True:
                await self._forward(await arrived.get())

        async with asyncio.TaskGroup() as tasks:
            forwarding = tasks.create_task(forward())
            while not (message := await self._receive())["type"].endswith(".disconnect"):
                await arrived.put(message)
            self._on_client_left()
            await self._take_leave(arrived, message)
            forwarding.cancel()

    async def read_opening(self, receive: Receive) -> bytes | None:
        """The body that is to travel with the head. None if the client has left."""
        raise NotImplementedError

    async def _listen(self) -> None:
        """Follow the client's side of the exchange, and cancel the call when it leaves."""
        await self._pass_on()
        self.request.cancel()

    async def _forward(self, message: Message) -> None:
        raise NotImplementedError

    async def _take_leave(self, arrived: "asyncio.Queue[Message]", disconnect: Message) -> None:
        """Do what must come between the client's leaving and the call's cancelling."""


class ProxiedRequest(_Exchange):
    _response_type = "http.response"

    def __init__(self, caller: Caller, service: str, prefix: str, scope: Scope) -> None:
        _Exchange.__init__(self, caller, service, prefix, scope)
        self._length = int(web.header(scope["headers"], b"content-length") or 0)
        is_chunked = web.header(scope["headers"], b"transfer-encoding")
        self.is_small = self._length <= web.SMALL_BODY and not is_chunked

    async def read_opening(self, receive: Receive) -> bytes | None:
        body = b""
        while self.is_small and len(body) < self._length:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
        return body

    async def _listen(self) -> None:
        if not self.is_small:
            await self._pass_on()
        else:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._on_client_left()
        self.request.cancel()

    async def _forward(self, message: Message) -> None:
        for piece in web.pieces(message.get("body", b"")):
            await self.request.send(piece)
        if not message.get("more_body"):
            await self.request.send(web.END_OF_BODY)


class _ProxiedSocket(_Exchange):
    _response_type = "websocket.http.response"
    _accepted = False

    async def read_opening(self, receive: Receive) -> bytes | None:
        return b"" if (await receive())["type"] == "websocket.connect" else None

    async def _stream(self, head: WebResponse) -> None:
        if head.status != web.SWITCHING_PROTOCOLS:
            await super()._stream(head)
            return
        self._started = self._accepted = True
        await self._tell(
            {"type": "websocket.accept", "subprotocol": head.subprotocol, "headers": head.headers}
        )
        async for item in self.request:
            await self._tell(web.socket_message("websocket.send", plain.unpack(item)))
        if self.request.summary:
            await self._close(*plain.unpack(self.request.summary))

    async def _fail(self, failure: bytes) -> None:
        if self._accepted:
            await self._close(1011, "the service failed")
        else:
            await super()._fail(failure)

    def _on_client_left(self) -> None:
        super()._on_client_left()
        self.request.note(web.GONE, None)

    async def _close(self, code: int, reason: str) -> None:
        await self._tell({"type": "websocket.close", "code": code, "reason": reason})

    async def _forward(self, message: Message) -> None:
        if message["type"] == "websocket.disconnect":
            await self.request.send(plain.pack([message.get("code", 1005), message.get("reason") or ""]))
        else:
            await self.request.send(plain.pack(web.socket_item(message)))

    async def _take_leave(self, arrived: "asyncio.Queue[Message]", disconnect: Message) -> None:
        """Let the app read its last messages and the close. If it then ends, so does this wait."""
        if self._accepted:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_TIME):
                    await arrived.put(disconnect)
                    await asyncio.Event().wait()


def _keep_head(heads: list[Any], topic: str, data: Any) -> None:
    if topic == web.HEAD:
        heads[:] = [data]


def _for_client(status: int, headers: Headers, body: bytes = b"", protocol: str | None = None) -> WebResponse:
    return WebResponse(status, web.end_to_end(headers, _NOT_FOR_THE_CLIENT), body, protocol)


def _path_below(prefix: str, raw_path: bytes) -> bytes:
    if (raw_path + b"/").startswith(plainly := f"{prefix}/".encode()):
        return raw_path[len(plainly) - 1 :] or b"/"
    depth = prefix.count("/") + 1
    segments = raw_path.split(b"/", depth)
    if unquote(b"/".join(segments[:depth])) != prefix:
        raise ProtocolError(f"the slashes in {prefix}/ may not be percent-encoded")
    return b"/" + b"".join(segments[depth:])


def _head_of(scope: Scope, prefix: str) -> tuple[str, str, str, bytes, bytes, Headers, object]:
    """The fields of a `WebRequest`, up to its body."""
    path, query = _path_below(prefix, scope["raw_path"]), scope["query_string"]
    told = (scope[SOURCE].forwarding if SOURCE in scope else None) or _NOTHING_TOLD
    prefix = told.prefix + prefix
    is_secure = told.scheme == "https" if told.scheme else scope["scheme"] in ("https", "wss")
    headers = _headers_for_app(scope, told, prefix, b"https" if is_secure else b"http")
    if len(path) + len(query) + len(b"".join(map(b"".join, headers))) + 8 * len(headers) > web.HEAD_LIMIT:
        message = f"a request's address and headers may hold at most {web.HEAD_LIMIT >> 10} KiB"
        raise LimitExceeded(message, status_code=431)
    scheme = ("http" if scope["type"] == "http" else "ws") + "s" * is_secure
    return scheme, scope.get("method", "GET"), prefix, path, query, headers, scope.get("client")


def _headers_for_app(scope: Scope, told: Forwarding, prefix: str, proto: bytes) -> Headers:
    withheld = _NOT_FOR_THE_APP
    if scope.get(CREDENTIAL_HEADER) == "authorization":
        withheld = _WITH_AUTHORIZATION
    if told.host:
        headers = [(b"host", told.host.encode()), *web.end_to_end(scope["headers"], withheld | {b"host"})]
    else:
        headers = web.end_to_end(scope["headers"], withheld)
    if told is _NOTHING_TOLD:
        chain = [value for name, value in scope["headers"] if name == b"x-forwarded-for"]
    else:  # without the trusted proxies, so that the last is the client here too
        chain = [told.earlier.encode()] if told.earlier else []
    if client := scope.get("client"):
        chain.append(client[0].encode())
    if forwarded_for := b", ".join(chain):
        headers.append((b"x-forwarded-for", forwarded_for))
    if host := web.header(headers, b"host"):
        headers.append((b"x-forwarded-host", host))
    headers.append((b"x-forwarded-proto", proto))
    if prefix:
        headers.append((b"x-forwarded-prefix", prefix.encode()))
    return headers

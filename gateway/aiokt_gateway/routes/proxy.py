"""The reverse proxy to a service's web app: one HTTP or WebSocket request becomes one duplex call."""

import asyncio
import contextlib
import random
from urllib.parse import unquote

from aiokt.wire.calls import web
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.web import Headers, Message, Receive, Scope, Send, WebRequest, WebResponse
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.protocol.endpoints import Caller
from aiokt_gateway.routes.forwarding import FORWARDING_HEADERS, Forwarding
from aiokt_gateway.routes.option_headers import OPTION_HEADERS, set_option
from aiokt_gateway.routes.relayed import RELAYED, SOURCE
from aiokt_gateway.routes.replies import reply_failure
from aiokt_gateway.routes.streamed_reply import StreamedReply

_FORWARDED = (b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-forwarded-prefix")
_HANDSHAKE = (b"sec-websocket-key", b"sec-websocket-version", b"sec-websocket-extensions")
_NOT_FOR_THE_APP = frozenset({b"x-aiokt-token", RELAYED, b"expect", *FORWARDING_HEADERS, *_HANDSHAKE})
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
    kind = _SocketExchange if scope["type"] == "websocket" else _HttpExchange
    await kind(caller, receive, send).run(service, prefix, scope)


class _Exchange:
    """What HTTP and WebSocket requests have in common, which includes being refused in HTTP."""

    _response_type: str

    def __init__(self, caller: Caller, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._request = Request(caller, asyncio.get_running_loop().create_future())
        self._request.on_note = self._on_note
        self._head: WebResponse | None = None
        self._request_id = f"{random.getrandbits(64):016x}"
        self._started = False
        self._client_left = False

    async def run(self, service: str, prefix: str, scope: Scope) -> None:
        try:
            await self._carry(service, prefix, scope)
        except Failed as failed:
            await self._fail(failed.failure)
        except Error as error:
            await self._fail(pack_failure(error))
        finally:
            self._request.cancel()

    async def _carry(self, service: str, prefix: str, scope: Scope) -> None:
        head = await self._complete(_head_of(scope, prefix), scope)
        if head is None:
            return
        options: dict[str, object] = {"asgi": True}
        for name, value in head.headers:
            if name in OPTION_HEADERS:
                set_option(options, name, value)
            elif name == b"x-request-id":
                self._request_id = value[:200].decode("latin-1") or self._request_id
        self._request.start(service, "", self._request_id, options, plain.pack(head))

        loop = asyncio.get_running_loop()
        listeners: list[asyncio.Task[None]] = []
        delay = WATCH_AFTER if scope["type"] == "http" and not head.more_body else 0
        timer = loop.call_later(delay, lambda: listeners.append(loop.create_task(self._listen(head))))
        try:
            await self._answer()
        finally:
            timer.cancel()
            for listener in listeners:
                listener.cancel()

    async def _answer(self) -> None:
        try:
            whole = await self._request.answer
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            return  # `_listen` gave the call up
        if whole is not None:
            response = WebResponse(*plain.unpack(whole))
            await self._tell(self._opening(response))
            await self._tell(
                {"type": f"{self._response_type}.body", "body": response.body, "more_body": False}
            )
        elif self._head is None:
            raise ProtocolError("the service answered with a stream that has no head", status_code=502)
        else:
            await self._stream(self._head)

    def _on_note(self, topic: str, data: list[object]) -> None:
        if topic == web.HEAD:
            self._head = WebResponse._make(data)

    async def _stream(self, head: WebResponse) -> None:
        with StreamedReply(self._tell, self._opening(head)) as reply:
            await reply.start()
            async for item in self._request:
                await reply.write(web.as_bytes(item))
            await reply.write(b"", more=False)

    def _opening(self, head: WebResponse) -> Message:
        self._started = True
        headers = web.end_to_end(head.headers, _NOT_FOR_THE_CLIENT)
        return {"type": f"{self._response_type}.start", "status": head.status, "headers": headers}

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
            await reply_failure(self._reply, failure, [(b"x-request-id", self._request_id.encode("latin-1"))])

    async def _reply(self, message: Message) -> None:
        await self._tell({**message, "type": message["type"].replace("http.response", self._response_type)})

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

    async def _complete(self, head: WebRequest, scope: Scope) -> WebRequest | None:
        """Add what is to travel with the head. None if the client has left."""
        raise NotImplementedError

    async def _listen(self, head: WebRequest) -> None:
        """Follow the client's side of the exchange, and cancel the call when it leaves."""
        await self._pass_on()
        self._request.cancel()

    async def _forward(self, message: Message) -> None:
        raise NotImplementedError

    async def _take_leave(self, arrived: "asyncio.Queue[Message]", disconnect: Message) -> None:
        """Do what must come between the client's leaving and the call's cancelling."""


class _HttpExchange(_Exchange):
    _response_type = "http.response"

    async def _complete(self, head: WebRequest, scope: Scope) -> WebRequest | None:
        length = int(web.header(scope["headers"], b"content-length") or 0)
        if length > web.SMALL_BODY or web.header(scope["headers"], b"transfer-encoding"):
            return head._replace(more_body=True)
        body = b""
        while len(body) < length:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
        return head._replace(body=body) if body else head

    async def _listen(self, head: WebRequest) -> None:
        if head.more_body:
            await self._pass_on()
        else:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._on_client_left()
        self._request.cancel()

    async def _forward(self, message: Message) -> None:
        for piece in web.pieces(message.get("body", b"")):
            await self._request.send(piece)
        if not message.get("more_body"):
            await self._request.send(web.END_OF_BODY)


class _SocketExchange(_Exchange):
    _response_type = "websocket.http.response"
    _accepted = False

    async def _complete(self, head: WebRequest, scope: Scope) -> WebRequest | None:
        if (await self._receive())["type"] != "websocket.connect":
            return None
        return head._replace(subprotocols=tuple(scope.get("subprotocols", ())))

    async def _stream(self, head: WebResponse) -> None:
        if head.status != web.SWITCHING_PROTOCOLS:
            await super()._stream(head)
            return
        self._started = self._accepted = True
        headers = web.end_to_end(head.headers, _NOT_FOR_THE_CLIENT)
        await self._tell({"type": "websocket.accept", "subprotocol": head.subprotocol, "headers": headers})
        async for item in self._request:
            await self._tell(web.socket_message("websocket.send", plain.unpack(item)))
        if self._request.summary:
            await self._close(*plain.unpack(self._request.summary))

    async def _fail(self, failure: bytes) -> None:
        if self._accepted:
            await self._close(1011, "the service failed")
        else:
            await super()._fail(failure)

    def _on_client_left(self) -> None:
        super()._on_client_left()
        self._request.note(web.GONE, None)

    async def _close(self, code: int, reason: str) -> None:
        await self._tell({"type": "websocket.close", "code": code, "reason": reason})

    async def _forward(self, message: Message) -> None:
        if message["type"] == "websocket.disconnect":
            await self._request.send(plain.pack([message.get("code", 1005), message.get("reason") or ""]))
        else:
            await self._request.send(plain.pack(web.socket_item(message)))

    async def _take_leave(self, arrived: "asyncio.Queue[Message]", disconnect: Message) -> None:
        """Let the app read its last messages and the close. If it then ends, so does this wait."""
        if self._accepted:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_TIME):
                    await arrived.put(disconnect)
                    await asyncio.Event().wait()


def _head_of(scope: Scope, prefix: str) -> WebRequest:
    raw_path: bytes = scope["raw_path"]
    depth = prefix.count("/") + 1
    segments = raw_path.split(b"/", depth)
    if unquote(b"/".join(segments[:depth])) != prefix:
        raise ProtocolError(f"the slashes in {prefix}/ may not be percent-encoded")
    path, query = b"/" + b"".join(segments[depth:]), scope["query_string"]
    told = (scope[SOURCE].forwarding if SOURCE in scope else None) or _NOTHING_TOLD
    prefix = told.prefix + prefix
    is_secure = told.scheme == "https" if told.scheme else scope["scheme"] in ("https", "wss")
    headers = _headers_for_app(scope, told, prefix, b"https" if is_secure else b"http")
    if len(path) + len(query) + sum(len(name) + len(value) + 8 for name, value in headers) > web.HEAD_LIMIT:
        message = f"a request's address and headers may hold at most {web.HEAD_LIMIT >> 10} KiB"
        raise LimitExceeded(message, status_code=431)
    scheme = ("http" if scope["type"] == "http" else "ws") + "s" * is_secure
    return WebRequest(scheme, scope.get("method", "GET"), prefix, path, query, headers, scope.get("client"))


def _headers_for_app(scope: Scope, told: Forwarding, prefix: str, proto: bytes) -> Headers:
    withheld = _NOT_FOR_THE_APP
    if credential := scope.get("aiokt.credential_header"):
        withheld |= {credential.encode()}
    if told.host:
        headers = [(b"host", told.host.encode()), *web.end_to_end(scope["headers"], withheld | {b"host"})]
    else:
        headers = web.end_to_end(scope["headers"], withheld)
    if told is _NOTHING_TOLD:
        chain = [value for name, value in scope["headers"] if name == b"x-forwarded-for"]
    else:  # without the trusted proxies, so that the last is the client here too
        chain = [told.earlier.encode()] if told.earlier else []
    if scope.get("client"):
        chain.append(scope["client"][0].encode())
    values = (b", ".join(chain), web.header(headers, b"host"), proto, prefix.encode())
    return headers + [(name, value) for name, value in zip(_FORWARDED, values, strict=True) if value]

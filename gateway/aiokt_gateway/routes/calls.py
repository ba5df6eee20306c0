"""A call over plain HTTP. Its body goes to the worker as it came, and the result comes back likewise."""

import asyncio
import itertools
import json
import secrets
import struct
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope, Send

from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.web import Headers, WebResponse, as_bytes
from aiokt.wire.codecs.failures import http_failure
from aiokt.wire.errors import SerializationError
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.protocol.frames import Options
from aiokt_gateway.routes.option_headers import OPTION_HEADERS, set_option
from aiokt_gateway.routes.proxy import WATCH_AFTER
from aiokt_gateway.routes.replies import JSON, MARK, describing, read_body, reply_failure
from aiokt_gateway.routes.streamed_reply import StreamedReply

BODY_LIMIT = 128 * 1024**2
_MSGPACK = b"application/msgpack"
_EVENTS = b"text/event-stream"
_MSGPACK_TYPES = (_MSGPACK, b"application/x-msgpack")
_CODECS = {b"json": "json", b"pickle": "pickle+json", b"msgpack": "msgpack"}
_READ = frozenset({b"accept", b"content-type", b"x-request-id", b"x-serialization", *OPTION_HEADERS})

_request_ids = map(f"http-{secrets.token_hex(4)}-%d".__mod__, itertools.count(1))


class HttpCall:
    __slots__ = ("_accept", "_caller", "_codec", "_method", "_options", "_request_id", "_service", "request")

    request: Request  # once it has started

    def __init__(self, caller: Caller, service: str, route: str, method: str, headers: Headers) -> None:
        self._caller, self._service, self._method = caller, service, method
        self._options: Options = {"http": True, "route": route}
        self._accept, self._codec, self._request_id = b"", "json", ""
        self._read_headers(headers)

    def _read_headers(self, headers: Headers) -> None:
        named = None
        for name, value in headers:
            if name not in _READ:
                continue
            if name == b"content-type":
                if value.lower().startswith(_MSGPACK_TYPES):
                    self._codec = "msgpack"
            elif name == b"accept":
                self._accept = value
            elif name == b"x-serialization":
                named = value.lower()
            elif name == b"x-request-id":
                self._request_id = value[:200].decode("latin-1")
            else:
                set_option(self._options, name, value)
        if named is not None:
            if named not in _CODECS:
                raise SerializationError("X-Serialization must be json, pickle or msgpack", status_code=400)
            self._codec = _CODECS[named]
        self._request_id = self._request_id or next(_request_ids)
        self._options["codec"] = self._codec

    async def serve(self, scope: Scope, receive: Receive, send: Send, *, distributed: bool) -> None:
        body = await read_body(scope, receive, BODY_LIMIT)
        if distributed and self._codec != "msgpack":
            self._options |= await asyncio.to_thread(_gang_options, body)
        self.start(body, asyncio.get_running_loop())
        await self.conclude(receive, send)

    def start(self, body: bytes, loop: asyncio.AbstractEventLoop) -> None:
        self.request = Request(self._caller, loop.create_future())
        self.request.start(self._service, self._method, self._request_id, self._options, body)

    async def conclude(self, receive: Receive, send: Send) -> None:
        loop, request = asyncio.get_running_loop(), self.request
        watchers: list[asyncio.Task[None]] = []
        timer = loop.call_later(
            WATCH_AFTER, lambda: watchers.append(loop.create_task(_cancel_when_gone(receive, request)))
        )
        try:
            await self._answer(request, send)
        except Failed as failed:
            await reply_failure(send, failed.failure, [self._id_header()])
        except asyncio.CancelledError:
            if not (watchers and watchers[0].done()):
                raise
        finally:
            timer.cancel()
            request.cancel()
            for watcher in watchers:
                watcher.cancel()

    def response_for(self, result: bytes) -> WebResponse:
        content_type = _MSGPACK if self._codec == "msgpack" else JSON
        return WebResponse(200, [*describing(result, content_type), self._id_header()], result)

    def _id_header(self) -> tuple[bytes, bytes]:
        return b"x-request-id", self._request_id.encode("latin-1")

    async def _answer(self, request: Request, send: Send) -> None:
        result = await request.answer
        if result is not None:
            await self._reply(send, as_bytes(result))
        elif not request.has_lanes:
            await self._stream((as_bytes(item) async for item in request), send)
        else:
            results = {}
            async for lane, is_item, value in _lanes(request):
                if is_item:
                    await self._stream(self._ranked(lane, value, request), send)
                    return
                results[lane] = value
            await self._reply(send, self._array([results[lane] for lane in sorted(results)]))

    async def _reply(self, send: Send, result: bytes) -> None:
        status, headers, _, _ = self.response_for(result)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": result})

    async def _ranked(self, lane: int, first: bytes, request: Request) -> AsyncIterator[bytes]:
        def pair(rank: int, item: bytes) -> bytes:
            return self._array(
                [struct.pack("!BI", 0xCE, rank) if self._codec == "msgpack" else b"%d" % rank, item]
            )

        yield pair(lane, first)
        async for lane, _, item in _lanes(request):
            yield pair(lane, item)

    def _array(self, items: list[bytes]) -> bytes:
        if self._codec == "msgpack":
            return struct.pack("!BI", 0xDD, len(items)) + b"".join(items)
        return b"[" + b",".join(items) + b"]"

    async def _stream(self, items: AsyncIterator[bytes], send: Send) -> None:
        if self._codec == "msgpack":
            content_type, item_form, error_form = _MSGPACK, b"%s", None
        elif b"ndjson" in self._accept or b"jsonl" in self._accept:
            content_type, item_form, error_form = b"application/x-ndjson", b"%s\n", b'{"error":%s}\n'
        else:
            content_type, item_form, error_form = (
                _EVENTS,
                b"data: %s\n\n",
                b"event: error\ndata: %s\n\n",
            )
        fields = [(b"content-type", content_type), (b"cache-control", b"no-cache"), MARK, self._id_header()]
        head = {"type": "http.response.start", "status": 200, "headers": fields}
        # Until the first item, a failure can still be told by the status. One who asks for events by name
        # is rather kept from timing out.
        with StreamedReply(send, head, starts_unasked=_EVENTS in self._accept) as reply:
            ending = b""
            try:
                async for item in items:
                    await reply.write(item_form % item)
            except Failed as failed:
                if not reply.has_started:
                    raise
                if error_form is None:
                    return  # an unfinished reply closes the connection, which the caller sees as an error
                ending = error_form % http_failure(failed.failure)[1]
            await reply.write(ending, more=False)


async def _lanes(request: Request) -> AsyncIterator[tuple[int, bool, bytes]]:
    while True:
        try:
            lane, is_item, value = await request.next_in_lane()
        except StopAsyncIteration:
            return
        yield lane, is_item, as_bytes(value)


async def _cancel_when_gone(receive: Receive, request: Request) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    request.cancel()


def _gang_options(body: bytes) -> Options:
    """kubetorch's callers put these beside the arguments, so here alone the gateway reads a body."""
    if b'"workers"' not in body and b'"restart_procs"' not in body:
        return {}
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}  # the worker says what is wrong with it
    options: Options = {}
    if isinstance(document, dict):
        if document.get("workers") is not None:
            options["workers"] = json.dumps(document["workers"])[:4000]
        if document.get("restart_procs") is not None:
            options["restart_procs"] = bool(document["restart_procs"])
    return options

"""A call over plain HTTP. Its body goes to the worker as it came, and the result comes back likewise."""

import asyncio
import itertools
import json
import secrets
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from aiokt.wire.codecs import Payload
from aiokt.wire.errors import SerializationError
from aiokt.wire.failures import http_failure
from aiokt.wire.frames import Options
from aiokt.wire.request import Failed, Request
from aiokt.wire.sides import Caller
from aiokt_gateway.routes.proxy import OPTION_HEADERS
from aiokt_gateway.routes.replies import JSON, MARK, read_body, reply, reply_failure

BODY_LIMIT = 128 * 1024**2
_MSGPACK = b"application/msgpack"
_CODECS = {b"json": "json", b"pickle": "pickle+json", b"msgpack": "msgpack"}
# Most calls are over by then, and are spared a task that listens for the caller leaving.
_WATCH_AFTER = 0.05

_request_ids = map(f"http-{secrets.token_hex(4)}-{{}}".format, itertools.count(1))


@dataclass(slots=True)
class HttpCall:
    caller: Caller
    service: str
    route: str
    method: str
    distributed: bool
    request_id: str = ""
    codec: str = "json"
    accept: bytes = b""

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = self._read_headers(scope)
        body = await read_body(scope, receive, BODY_LIMIT)
        if self.distributed and self.codec != "msgpack":
            options |= await asyncio.to_thread(_gang_options, body)
        loop = asyncio.get_running_loop()
        request = Request(self.caller, loop.create_future())
        watchers: list[asyncio.Task[None]] = []
        timer = loop.call_later(
            _WATCH_AFTER, lambda: watchers.append(loop.create_task(_cancel_when_gone(receive, request)))
        )
        headers = [(b"x-request-id", self.request_id.encode("latin-1"))]
        try:
            request.start(self.service, self.method, self.request_id, options, body)
            await self._answer(request, send, headers)
        except Failed as failed:
            await reply_failure(send, failed.failure, headers)
        except asyncio.CancelledError:
            if not (watchers and watchers[0].done()):
                raise
        finally:
            timer.cancel()
            request.cancel()
            for watcher in watchers:
                watcher.cancel()

    def _read_headers(self, scope: Scope) -> Options:
        options: Options = {"http": True, "route": self.route}
        named = None
        for name, value in scope["headers"]:
            if name == b"content-type":
                if value.lower().startswith((_MSGPACK, b"application/x-msgpack")):
                    self.codec = "msgpack"
            elif name == b"accept":
                self.accept = value
            elif name == b"x-serialization":
                named = value.lower()
            elif name == b"x-request-id":
                self.request_id = value[:200].decode("latin-1")
            elif name in OPTION_HEADERS:
                options[OPTION_HEADERS[name]] = value[:500].decode("latin-1")
        if named is not None:
            if named not in _CODECS:
                raise SerializationError("X-Serialization must be json, pickle or msgpack", status_code=400)
            self.codec = _CODECS[named]
        self.request_id = self.request_id or next(_request_ids)
        options["codec"] = self.codec
        return options

    async def _answer(self, request: Request, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        content_type = _MSGPACK if self.codec == "msgpack" else JSON
        result = await request.answer
        if result is not None:
            await reply(send, 200, _whole(result), content_type, headers)
        elif not request.has_lanes:
            await self._stream((_whole(item) async for item in request), send, headers)
        else:
            results = {}
            async for lane, is_item, value in _lanes(request):
                if is_item:
                    await self._stream(self._ranked(lane, value, request), send, headers)
                    return
                results[lane] = value
            await reply(
                send, 200, self._array([results[lane] for lane in sorted(results)]), content_type, headers
            )

    async def _ranked(self, lane: int, first: bytes, request: Request) -> AsyncIterator[bytes]:
        def pair(rank: int, item: bytes) -> bytes:
            return self._array(
                [struct.pack("!BI", 0xCE, rank) if self.codec == "msgpack" else b"%d" % rank, item]
            )

        yield pair(lane, first)
        async for lane, _, item in _lanes(request):
            yield pair(lane, item)

    def _array(self, items: list[bytes]) -> bytes:
        if self.codec == "msgpack":
            return struct.pack("!BI", 0xDD, len(items)) + b"".join(items)
        return b"[" + b",".join(items) + b"]"

    async def _stream(
        self, items: AsyncIterator[bytes], send: Send, headers: list[tuple[bytes, bytes]]
    ) -> None:
        if self.codec == "msgpack":
            content_type, item_form, error_form = _MSGPACK, b"%s", None
        elif b"ndjson" in self.accept or b"jsonl" in self.accept:
            content_type, item_form, error_form = b"application/x-ndjson", b"%s\n", b'{"error":%s}\n'
        else:
            content_type, item_form, error_form = (
                b"text/event-stream",
                b"data: %s\n\n",
                b"event: error\ndata: %s\n\n",
            )
        # Until the first item, a failure can still be told by the status.
        item = await anext(items, None)
        fields = [(b"content-type", content_type), (b"cache-control", b"no-cache"), MARK, *headers]
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        ending = b""
        try:
            while item is not None:
                await send({"type": "http.response.body", "body": item_form % item, "more_body": True})
                item = await anext(items, None)
        except Failed as failed:
            if error_form is None:
                return  # an unfinished reply closes the connection, which the caller sees as an error
            ending = error_form % http_failure(failed.failure)[1]
        await send({"type": "http.response.body", "body": ending})


def _whole(payload: Payload) -> bytes:
    return payload if isinstance(payload, bytes) else b"".join(payload)


async def _lanes(request: Request) -> AsyncIterator[tuple[int, bool, bytes]]:
    while True:
        try:
            lane, is_item, value = await request.next_in_lane()
        except StopAsyncIteration:
            return
        yield lane, is_item, _whole(value)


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

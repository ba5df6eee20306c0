"""A way past ASGI for the commonest HTTP request: a small call with a plain result.

ASGI's task, scope and messages cost as much as all the rest of such a call. The shortcut holds on to the
request's bytes, and the moment that anything else turns up (a failure, a stream, a pipelined request) it
gives them to uvicorn, with the call if that has started.
"""

import asyncio
import functools
import re
from typing import Any, cast

import httptools

from aiokt.wire.calls.web import Headers
from aiokt.wire.codecs import Payload
from aiokt.wire.errors import Error
from aiokt.wire.protocol.frames import INLINE_LIMIT
from aiokt_gateway.http.protocol import HEAD_LIMIT, BoundedProtocol
from aiokt_gateway.routes.calls import HttpCall
from aiokt_gateway.routes.services import STARTED_CALL, ServiceRoutes
from aiokt_gateway.service_key import ServiceKey

_UNUSUAL = frozenset({b"expect", b"transfer-encoding", b"upgrade"})
_REQUEST_LINE = re.compile(
    rb"POST /[a-z0-9-]{1,63}/[a-z0-9-]{1,63}/(?!http\b)\w{1,200}(?:/\w{1,200})? HTTP/1\.1\r\n"
)


@functools.lru_cache(maxsize=256)
def _address(url: bytes) -> tuple[ServiceKey, str, str]:
    _, namespace, name, route, *method = url.decode().split("/")
    return ServiceKey(namespace, name), route, "".join(method)


class _Reader:
    """Parses the requests of one connection for as long as they are plain calls."""

    def __init__(self, routes: ServiceRoutes) -> None:
        self._routes = routes
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: Headers = []
        self.call: HttpCall | None = None
        self.body = b""
        self.complete = self._has_head = False

    def feed(self, data: bytes) -> bool:
        """Whether all that has come since `reset` is one plain call, whole but perhaps for its body."""
        try:
            self._parser.feed_data(data)
            if self._has_head:  # asked again when a body comes later, since the service may have moved
                self.call = self._routes.plain_call(*_address(self._url), self._headers)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, Error):
            return False
        return self.call is not None

    def reset(self) -> None:
        self._url, self._headers, self.call, self.body = b"", [], None, b""
        self.complete = self._has_head = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second request")

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _UNUSUAL or (name == b"content-length" and int(value) > INLINE_LIMIT):
            raise ValueError("not a small call")
        self._headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._has_head = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


class ShortcutProtocol(BoundedProtocol):
    _reader: _Reader | None = None
    _held = b""  # the request that the shortcut has taken, so far
    _started: HttpCall | None = None
    _in_request = False  # whether uvicorn is in the middle of reading one

    def connection_lost(self, exc: Exception | None) -> None:
        if self._started is not None:
            self._started.request.cancel()
        self._started = self._reader = None
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._give_way()  # uvicorn waits only for the requests that it knows of
        super().shutdown()

    def data_received(self, data: bytes) -> None:
        if self._started is not None or not (self._held or self._may_take(data)):
            self._give_way(data)
            return
        reader = self._reader = self._reader or _Reader(cast(ServiceRoutes, self.config.app))
        self._held += data
        if not reader.feed(data):
            self._give_way()
        elif reader.complete:
            self._start(cast(HttpCall, reader.call), reader.body)
            reader.reset()
        elif self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
            self._await_head()

    def _may_take(self, data: bytes) -> bool:
        if self._in_request or self.flow.write_paused or (self.cycle and not self.cycle.response_complete):
            return False
        return len(data) <= HEAD_LIMIT and _REQUEST_LINE.match(data) is not None

    def _start(self, call: HttpCall, body: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_due, self._started = None, call
        call.start(body, self.loop)
        call.request.answer.add_done_callback(self._answer)

    def _answer(self, answer: "asyncio.Future[Payload | None]") -> None:
        call = self._started
        if call is None or call.request.answer is not answer or self.transport.is_closing():
            return
        if answer.exception() is not None or type(result := answer.result()) is not bytes:
            self._give_way()
            return
        fields = b"\r\n".join(
            map(b": ".join, [*self.server_state.default_headers, *call.headers_for(result)])
        )
        self.transport.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (fields, result))
        self._held, self._started = b"", None
        self._await_head()

    def _give_way(self, later: bytes = b"") -> None:
        held, self._held = self._held, b""
        if held:
            self._reader = None  # it may be in the middle of a request
            super().data_received(held)
        if later:
            super().data_received(later)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        if self._started is not None:
            cast(dict[str, Any], self.scope)[STARTED_CALL], self._started = self._started, None

    def on_message_complete(self) -> None:
        self._in_request = False
        super().on_message_complete()

"""A way past ASGI for the commonest HTTP requests: a small call or web request, with a small answer.

ASGI's task and messages cost as much as all the rest of such a request. The shortcut holds on to the
request's bytes, and the moment that anything else turns up (a failure, a stream, a pipelined request) it
gives them to uvicorn, with the call if that has started.
"""

import asyncio
import re
from typing import Any, cast
from urllib.parse import unquote

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HEADER_RE, HEADER_VALUE_RE, STATUS_LINE

from aiokt.wire.calls.web import Headers, WebResponse, header
from aiokt.wire.codecs import Payload
from aiokt.wire.errors import Error
from aiokt.wire.protocol.frames import INLINE_LIMIT
from aiokt_gateway.http.protocol import HEAD_LIMIT, BoundedProtocol
from aiokt_gateway.routes.proxy import WATCH_AFTER
from aiokt_gateway.routes.services import STARTED, AdmittedRequest, ServiceRoutes

_UNUSUAL = frozenset({b"expect", b"transfer-encoding", b"upgrade"})
_REQUEST_LINE = re.compile(
    rb"(GET|POST|PUT|PATCH|DELETE) (/(?!_/)[!$->@-~]*)(?:\?([!$-~]*))? HTTP/1\.1\r\n"  # with no fragment
)
_CLOSING = b"connection", b"close"  # a gateway that drains adds it to every reply
_WITH_A_BODY = frozenset(range(200, 600)) - {204, 304}


class _Reader:
    """Parses the requests of one connection, for as long as they are small and come one at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self.reset()

    def feed(self, data: bytes) -> bool:
        """Whether all that has come since `reset` is one request, whole but perhaps for its body."""
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        return self._has_head

    def reset(self) -> None:
        self.headers: Headers = []
        self.body = b""
        self.complete = self._has_head = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second request")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _UNUSUAL or (name == b"content-length" and int(value) > INLINE_LIMIT):
            raise ValueError("not a small request")
        self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._has_head = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


class ShortcutProtocol(BoundedProtocol):
    _reader: _Reader | None = None
    _held = b""  # the request that the shortcut has taken, so far
    _line: re.Match[bytes] | None = None  # its first
    _started: AdmittedRequest | None = None
    _in_request = False  # whether uvicorn is in the middle of reading one

    def connection_lost(self, exc: Exception | None) -> None:
        if self._started is not None:  # as late as under ASGI, so that a quick request is not cut short
            asyncio.get_running_loop().call_later(WATCH_AFTER, self._started.call.request.cancel)
        self._started = self._reader = None
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._give_way()  # uvicorn waits only for the requests that it knows of
        super().shutdown()

    def data_received(self, data: bytes) -> None:
        if self._started is not None or not (self._held or self._may_take(data)):
            self._give_way(data)
            return
        reader = self._reader = self._reader or _Reader()
        self._held += data
        # Asked again when a body comes later, since the service may have moved.
        if not reader.feed(data) or (admitted := self._admit(reader.headers)) is None:
            self._give_way()
        elif reader.complete:
            self._start(admitted, reader.body)
            reader.reset()
        elif self._held == data:
            self._unset_keepalive_if_required()
            self._await_head()

    def _may_take(self, data: bytes) -> bool:
        if self._in_request or self.flow.write_paused or (self.cycle and not self.cycle.response_complete):
            return False
        self._line = _REQUEST_LINE.match(data) if len(data) <= HEAD_LIMIT else None
        return self._line is not None

    def _admit(self, headers: Headers) -> AdmittedRequest | None:
        assert self._line is not None
        method, path, query = self._line.groups(b"")
        scope: Scope = {
            "type": "http",
            "scheme": self.scheme,
            "method": method.decode(),
            "path": unquote(path.decode()),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
            "client": self.client,
            "server": self.server,
        }
        try:
            return cast(ServiceRoutes, self.config.app).admit_at_once(scope)
        except Error:
            return None

    def _start(self, admitted: AdmittedRequest, body: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_due, self._started = None, admitted
        admitted.call.start(body, self.loop)
        admitted.call.request.answer.add_done_callback(self._answer)

    def _answer(self, answer: "asyncio.Future[Payload | None]") -> None:
        call = self._started and self._started.call
        result = None if answer.cancelled() or answer.exception() else answer.result()
        if call is None or call.request.answer is not answer or self.transport.is_closing():
            return
        try:
            reply = self._as_bytes(call.response_for(result)) if type(result) is bytes else None
        except (Error, TypeError, ValueError, AttributeError):  # a pod may send anything
            reply = None
        if reply is None:
            self._give_way()
            return
        self.transport.write(reply)
        self._held, self._started, self._line = b"", None, None
        self._await_head()
        if _CLOSING in self.server_state.default_headers:
            self.transport.close()

    def _as_bytes(self, response: WebResponse) -> bytes | None:
        """None if uvicorn would frame it otherwise, or refuse it."""
        status, headers, body, _ = response
        if status not in _WITH_A_BODY or header(headers, b"content-length") != b"%d" % len(body):
            return None
        fields = b"\r\n".join(map(b": ".join, [*self.server_state.default_headers, *headers]))
        names, values = map(b"".join, zip(*headers, strict=True))
        if HEADER_RE.search(names) or HEADER_VALUE_RE.search(values):
            return None
        return b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], fields, body)

    def _give_way(self, later: bytes = b"") -> None:
        held, self._held, self._line = self._held, b"", None
        if held:
            self._reader = None  # it may be in the middle of a request
            super().data_received(held)
        if later:
            super().data_received(later)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        if self._started is not None:
            cast(dict[str, Any], self.scope)[STARTED], self._started = self._started, None

    def on_message_complete(self) -> None:
        self._in_request = False
        super().on_message_complete()

"""The span of one HTTP request to a service, named by OpenTelemetry's conventions for HTTP servers."""

import contextlib
import os
import random
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from starlette.types import Message, Receive, Scope, Send

from aiokt.wire.calls.web import Headers, header
from aiokt.wire.schema.spans import Attributes, Parent, Span
from aiokt_gateway.routes.forwarding import Forwarding
from aiokt_gateway.routes.relayed import SOURCE, RequestSource
from aiokt_gateway.routes.tracing.exporter import SpanExporter
from aiokt_gateway.routing.spans import RESOURCE
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

_METHODS = frozenset({"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"})
_TEXT_LIMIT = 500
_SAMPLED = 1


class RequestTracer:
    def __init__(self, url: str, settings: GatewaySettings, tasks: Tasks) -> None:
        self._ratio = settings.trace_ratio
        self._is_due = False
        self._exporter = SpanExporter(url, RESOURCE | {"service.instance.id": settings.name})
        tasks.keep_running("the export of spans", self._exporter.run)

    def wants(self, headers: Headers) -> bool:
        """A caller's choice is followed. A yes by chance stands until a span is begun for it."""
        if parent := _parent_in(headers):
            return bool(int(parent.flags, 16) & _SAMPLED)
        self._is_due = self._is_due or random.random() < self._ratio
        return self._is_due

    def begin(self, key: ServiceKey, scope: Scope, receive: Receive, send: Send) -> "RequestSpan":
        """From here on, the request's `traceparent` names the new span."""
        replaced = {b"traceparent"}
        if (parent := _parent_in(scope["headers"])) is None:
            parent, self._is_due = Parent(os.urandom(16).hex(), "", "01"), False
            replaced.add(b"tracestate")
        name, attributes = _describe(key, scope)
        span, place = Span.begin(parent, name, "server", RESOURCE, attributes)
        kept = [field for field in scope["headers"] if field[0] not in replaced]
        scope["headers"] = [*kept, (b"traceparent", str(place).encode())]
        return RequestSpan(partial(self._exporter.add, place.trace), span, receive, send)


class RequestSpan:
    """It follows the request through its `receive` and `send`."""

    def __init__(self, export: Callable[[Span], None], span: Span, receive: Receive, send: Send) -> None:
        self._export = export
        self._span = span
        self._receive = receive
        self._send = send
        self._status = 0
        self._is_complete = self._client_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._client_left |= message["type"] == "http.disconnect" and not self._is_complete
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = self._span.attributes["http.response.status_code"] = message["status"]
            if request_id := header(message["headers"], b"x-request-id"):
                self._span.attributes["aiokt.request_id"] = _text(request_id)
        elif not message.get("more_body"):
            self._is_complete = True
        await self._send(message)

    def end(self) -> None:
        if self._status >= 500:
            error = str(self._status)
        else:
            error = None if self._is_complete or self._client_left else "_OTHER"
        self._span.finish(error, cancelled=self._client_left)
        self._export(self._span)


def _parent_in(headers: Headers) -> Parent | None:
    given = [value for name, value in headers if name == b"traceparent"]
    return Parent.parse(_text(given[0])) if len(given) == 1 else None


def _describe(key: ServiceKey, scope: Scope) -> tuple[str, Attributes]:
    """The query is left out, since it may hold secrets."""
    source: RequestSource = scope[SOURCE]
    told, headers = source.forwarding or Forwarding(), scope["headers"]
    route = f"{source.route.prefix}/*" if source.route else f"/{key}/*"
    is_known = (method := scope["method"]) in _METHODS
    attributes: dict[str, str | int | None] = {
        "http.request.method": method if is_known else "_OTHER",
        "http.request.method_original": None if is_known else method,
        "http.route": route,
        "url.scheme": told.scheme or scope["scheme"],
        "url.path": _text(scope["raw_path"]),
        "network.protocol.version": scope["http_version"],
        "client.address": source.client and source.client[0],
        "user_agent.original": _text(header(headers, b"user-agent")),
        "aiokt.namespace": key.namespace,
        "aiokt.service": key.name,
        "aiokt.request_id": _text(header(headers, b"x-request-id")),
    }
    with contextlib.suppress(ValueError):
        server = urlsplit("//" + (told.host or _text(header(headers, b"host"))))
        attributes |= {"server.address": server.hostname, "server.port": server.port}
    return f"{method if is_known else 'HTTP'} {route}", {name: each for name, each in attributes.items() if each}


def _text(value: bytes | None) -> str:
    return (value or b"")[:_TEXT_LIMIT].decode("latin-1")

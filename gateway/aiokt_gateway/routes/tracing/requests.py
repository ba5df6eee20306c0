"""The span of one HTTP request to a service, named by OpenTelemetry's conventions for HTTP servers."""

import contextlib
import os
import random
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from starlette.types import Scope

from aiokt.wire.calls.web import Headers, header
from aiokt.wire.schema.spans import Attributes, Parent, Span
from aiokt_gateway.routes.forwarding import Forwarding
from aiokt_gateway.routes.relayed import SOURCE, RequestSource
from aiokt_gateway.routes.tracing.exporter import SpanExporter
from aiokt_gateway.routes.watched_request import WatchedRequest, as_text
from aiokt_gateway.routing.spans import RESOURCE
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)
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

    def begin(self, key: ServiceKey, scope: Scope) -> Callable[[WatchedRequest], None]:
        """From here on, the request's `traceparent` names the new span. Gives what ends it."""
        replaced = {b"traceparent"}
        if (parent := _parent_in(scope["headers"])) is None:
            parent, self._is_due = Parent(os.urandom(16).hex(), "", "01"), False
            replaced.add(b"tracestate")
        name, attributes = _describe(key, scope)
        span, place = Span.begin(parent, name, "server", RESOURCE, attributes)
        kept = [field for field in scope["headers"] if field[0] not in replaced]
        scope["headers"] = [*kept, (b"traceparent", str(place).encode())]
        return partial(self._end, place.trace, span)

    def _end(self, trace: str, span: Span, request: WatchedRequest) -> None:
        if request.status:
            span.attributes["http.response.status_code"] = request.status
        if request.request_id:
            span.attributes["aiokt.request_id"] = request.request_id
        broke_off = not (request.is_complete or request.client_left)
        error = str(request.status) if request.status >= 500 else "_OTHER" if broke_off else None
        span.finish(error, cancelled=request.client_left)
        self._exporter.add(trace, span)


def _parent_in(headers: Headers) -> Parent | None:
    given = [value for name, value in headers if name == b"traceparent"]
    return Parent.parse(as_text(given[0])) if len(given) == 1 else None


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
        "url.path": as_text(scope["raw_path"]),
        "network.protocol.version": scope["http_version"],
        "client.address": source.client and source.client[0],
        "user_agent.original": as_text(header(headers, b"user-agent")),
        "aiokt.namespace": key.namespace,
        "aiokt.service": key.name,
    }
    with contextlib.suppress(ValueError):
        server = urlsplit("//" + (told.host or as_text(header(headers, b"host"))))
        attributes |= {"server.address": server.hostname, "server.port": server.port}
    known = {name: value for name, value in attributes.items() if value}
    return f"{method if is_known else 'HTTP'} {route}", known

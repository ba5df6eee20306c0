"""All that touches OpenTelemetry. Import it only once the user has imported the SDK."""

import contextlib
import copy
import functools
import os
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error
from aiokt.wire.schema.spans import Attributes, Parent, Span
from aiokt.wire.version import VERSION


def configured_tracer() -> Tracer | None:
    provider = trace.get_tracer_provider()
    return _tracer_of(provider) if isinstance(provider, TracerProvider) else None


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: TracerProvider) -> Tracer | None:
    tracer = provider.get_tracer("aiokt", VERSION)
    return tracer if isinstance(tracer, Tracer) else None  # OTEL_SDK_DISABLED


def _under(parent: Parent) -> context.Context:
    flags = trace.TraceFlags(int(parent.flags, 16))
    place = trace.SpanContext(int(parent.trace, 16), int(parent.span, 16), True, flags)
    return trace.set_span_in_context(trace.NonRecordingSpan(place))


def make_current(parent: Parent) -> None:
    """For the rest of this task."""
    context.attach(_under(parent))


class ClientSpan:
    """A call's span in this process's SDK, which also exports the spans that come back."""

    def __init__(self, tracer: Tracer, name: str, attributes: Attributes, inherited: Parent | None) -> None:
        has_parent = trace.get_current_span().get_span_context().is_valid
        under = None if has_parent or inherited is None else _under(inherited)
        self._tracer = tracer
        self._span = tracer.start_span(name, under, trace.SpanKind.CLIENT, _as_exported(attributes))
        own = self._span.get_span_context()
        self.place = Parent(f"{own.trace_id:032x}", f"{own.span_id:016x}", f"{own.trace_flags:02x}")
        self.sampled = own.trace_flags.sampled

    def finish(self, error: str | None, *, cancelled: bool) -> None:
        if cancelled:
            self._span.set_attribute("aiokt.cancelled", True)
        _end(self._span, error)

    def adopt(self, data: Any) -> None:
        with contextlib.suppress(Error, TypeError, ValueError):  # no call fails over a malformed span
            span = dataclass_codec.load(Span, data, strict=False)
            tracer = copy.copy(self._tracer)
            tracer.id_generator = _GivenId(int(span.id, 16))
            tracer.resource = Resource(span.resource)
            tracer.sampler = ALWAYS_ON  # the trace has been sampled already
            under = _under(self.place._replace(span=span.parent))
            kind = trace.SpanKind[span.kind.upper()]
            begun = tracer.start_span(
                span.name, under, kind, _as_exported(span.attributes), start_time=span.start
            )
            _end(begun, span.error, span.end)


def _as_exported(attributes: Attributes) -> Attributes:
    """Spans travel under the former RPC conventions, which a hop of any release writes.

    Both conventions have `rpc.method`, so its new meaning comes only with OpenTelemetry's switch for that.
    """
    named = attributes | {"rpc.system.name": "aiokt"}
    if chosen := _rpc_opt_ins():
        parts = attributes.get("rpc.service"), attributes.get("rpc.method")
        named["rpc.method"] = "/".join(str(part) for part in parts if part)
        if "rpc/dup" not in chosen:
            named.pop("rpc.system", None)
            named.pop("rpc.service", None)
    return named


@functools.cache
def _rpc_opt_ins() -> set[str]:
    listed = os.environ.get("OTEL_SEMCONV_STABILITY_OPT_IN", "").split(",")
    return {each.strip() for each in listed} & {"rpc", "rpc/dup"}


def _end(span: trace.Span, error: str | None, when: int | None = None) -> None:
    if error is not None:
        span.set_attribute("error.type", error)
        span.set_status(trace.StatusCode.ERROR, error)
    span.end(when)


class _GivenId(RandomIdGenerator):
    def __init__(self, span_id: int) -> None:
        self._span_id = span_id

    def generate_span_id(self) -> int:
        return self._span_id

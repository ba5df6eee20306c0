"""Targets for tracing. Only `Instrumented` uses OpenTelemetry."""

import asyncio
import sys

import aiokt as kt


class Plain:
    def echo(self, x):
        return x

    def fail(self):
        raise KeyError("a secret")

    async def hang(self):
        await asyncio.Event().wait()

    async def count(self):
        for n in range(3):
            yield n

    async def relay(self, other, x):
        return await other.echo(x, async_=True)

    def relay_blocking(self, other, x):
        return other.echo(x, async_=False)

    def has_opentelemetry(self):
        return "opentelemetry" in sys.modules


def rank():
    return kt.context().rank


def set_up_sdk(endpoint, name):
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), schedule_delay_millis=20))
    trace.set_tracer_provider(provider)
    return trace.get_tracer(name)


class Instrumented:
    def __init__(self, endpoint):
        self._tracer = set_up_sdk(endpoint, "own-sdk")

    def work(self, other=None):
        with self._tracer.start_as_current_span("own work"):
            return other and other.echo(1, async_=False)


async def traced_app(scope, receive, send):
    """Answers with the trace headers that it got. Its path may name a status, or a way not to finish."""
    if scope["type"] != "http":
        return
    asked = scope["path"].rpartition("/")[2]
    body = b" ".join(value for name, value in scope["headers"] if name.startswith(b"trace"))
    await send({"type": "http.response.start", "status": int(asked) if asked.isdecimal() else 200})
    await send({"type": "http.response.body", "body": body, "more_body": asked in ("hang", "break")})
    if asked == "hang":
        await asyncio.Event().wait()

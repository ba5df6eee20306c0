"""The span of one attempt at a call: in the user's SDK, or else sent on to the running call's caller."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from aiokt._client.connection.attempt import Attempt
from aiokt._context import RunningCall
from aiokt.wire.calls.request import Failed
from aiokt.wire.schema import spans
from aiokt.wire.schema.spans import Parent, Span


def trace_attempt(attempt: Attempt, service: str, running: RunningCall | None) -> None:
    inherited = Parent.parse(running.trace if running else None)
    name, attributes = spans.describe_call(service, attempt.method, attempt.request_id)
    if spans.SDK in sys.modules:
        from aiokt import _otel

        if tracer := _otel.configured_tracer():
            own = _otel.ClientSpan(tracer, name, attributes, inherited)
            _follow(attempt, own.place, own.adopt if own.sampled else None, own.finish)
            return
    if inherited is None:
        return
    if (collector := spans.collector.get()) is None:
        attempt.options = {**attempt.options, "trace": str(inherited)}
        return
    span, place = Span.begin(inherited, name, "client", collector.resource, attributes)
    send = collector.send
    _follow(attempt, place, send, lambda error, cancelled: send(span.finish(error, cancelled=cancelled)))


def _follow(
    attempt: Attempt, place: Parent, adopt: Callable[[Any], None] | None, finish: Callable[..., None]
) -> None:
    attempt.options = {**attempt.options, "trace": str(place)}
    if adopt is not None:
        attempt.options["spans"] = True
        attempt.on_note = lambda topic, data: adopt(data) if topic == spans.TOPIC else None
    attempt.ending = None

    def on_end() -> None:
        ending = attempt.ending
        cancelled = attempt.answer.cancelled() or isinstance(ending, asyncio.CancelledError)
        if cancelled or ending is None or isinstance(ending, StopAsyncIteration):
            finish(None, cancelled=cancelled)
        else:
            error = ending.exception() if isinstance(ending, Failed) else ending
            finish(type(error).__name__, cancelled=False)

    attempt.at_end(on_end)

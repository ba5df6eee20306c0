"""The worker's span of a traced call, and the way back for the spans of the calls that it makes."""

import asyncio
import contextlib
import itertools
import sys
import threading
from collections.abc import Awaitable, Callable

from aiokt._context import place
from aiokt.wire.calls.response import Response
from aiokt.wire.codecs import Payload
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema import spans
from aiokt.wire.schema.spans import Collector, Parent, Span

_NESTED_LIMIT = 10_000  # spans a call; notes have no credit to hold them back


async def traced(
    answer: Awaitable[Payload], method: str, request_id: str, options: Options, response: Response
) -> Payload:
    parent = Parent.parse(options["trace"])
    if parent is None or "spans" not in options:  # a span that no one exports would orphan its children
        _make_current(parent)
        return await answer
    service = place.service or ""
    name, attributes = spans.describe_call(service, method, request_id)
    attributes |= {"aiokt.revision": place.revision or 0, "aiokt.rank": place.rank}
    resource: spans.Attributes = {"service.name": service, "service.instance.id": place.replica or ""}
    span, own = Span.begin(parent, f"run {name}", "server", resource, attributes)
    options["trace"] = str(own)
    spans.collector.set(Collector(resource, _sender(response)))
    error, cancelled = None, False
    try:
        _make_current(own)
        return await answer
    except asyncio.CancelledError:
        cancelled = True
        raise
    except BaseException as raised:
        error = type(raised).__name__
        raise
    finally:
        response.note(spans.TOPIC, span.finish(error, cancelled=cancelled))


def _make_current(parent: Parent | None) -> None:
    if parent is not None and spans.SDK in sys.modules:
        from aiokt import _otel

        _otel.make_current(parent)


def _sender(response: Response) -> Callable[[object], None]:
    loop, home, count = asyncio.get_running_loop(), threading.get_ident(), itertools.count()

    def send(span: object) -> None:
        if response.ended or next(count) >= _NESTED_LIMIT:
            return
        if threading.get_ident() == home:
            response.note(spans.TOPIC, span)  # at once, or the result would overtake it
        else:
            with contextlib.suppress(RuntimeError):  # the worker is stopping
                loop.call_soon_threadsafe(response.note, spans.TOPIC, span)

    return send

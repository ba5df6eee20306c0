"""The gateway's span of each traced call, from its arrival to its end, sent back ahead of that end."""

from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs import plain
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import ERROR, NOTE, Frame
from aiokt.wire.schema import spans
from aiokt.wire.schema.spans import Parent, Span
from aiokt.wire.version import VERSION

RESOURCE: spans.Attributes = {"service.name": "aiokt-gateway", "service.version": VERSION}


class Spans:
    def __init__(self, callee: Callee) -> None:
        self._open: dict[int, Span] = {}
        self._callee = callee

    def begin(self, frame: Frame) -> None:
        _, call, service, method, request_id, options, _ = frame
        if parent := Parent.parse(options.get("trace")):
            name, attributes = spans.describe_call(service, method, request_id)
            self._open[call], place = Span.begin(parent, f"route {name}", "server", RESOURCE, attributes)
            options["trace"] = str(place)

    def end(self, frame: Frame) -> None:
        if span := self._open.pop(frame[1], None):
            cancelled = frame[0] == ERROR and frame[3] == CANCELLED
            error = "_OTHER" if frame[0] == ERROR and not cancelled else None  # a relay reads no failure
            self._callee.send(
                [NOTE, frame[1], spans.TOPIC, plain.pack(span.finish(error, cancelled=cancelled))]
            )

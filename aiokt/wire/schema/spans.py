"""Spans as plain data. A process with no OpenTelemetry SDK sends its own to the caller, who has one."""

import os
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple

TOPIC = "span"
SDK = "opentelemetry.sdk.trace"  # tracing is off in a process that has not imported this

Attributes = dict[str, str | int | bool]

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


class Parent(NamedTuple):
    """A place in a trace. As text, it is a W3C `traceparent`."""

    trace: str
    span: str
    flags: str

    @classmethod
    def parse(cls, traceparent: str | None) -> "Parent | None":
        match = _TRACEPARENT.match(traceparent or "")
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return f"00-{self.trace}-{self.span}-{self.flags}"


@dataclass(slots=True)
class Span:
    """It belongs to the trace of the call that carries it. Times are nanoseconds since the epoch."""

    name: str
    kind: Literal["client", "server"]
    id: str
    parent: str
    resource: Attributes
    attributes: Attributes
    start: int
    end: int = 0
    error: str | None = None

    @classmethod
    def begin(
        cls,
        parent: Parent,
        name: str,
        kind: Literal["client", "server"],
        resource: Attributes,
        attributes: Attributes,
    ) -> "tuple[Span, Parent]":
        """Gives the span, and the parent of its children."""
        span = cls(name, kind, os.urandom(8).hex(), parent.span, resource, attributes, time.time_ns())
        return span, parent._replace(span=span.id)

    def finish(self, error: str | None = None, *, cancelled: bool = False) -> dict[str, object]:
        """Gives the body of a note."""
        self.end, self.error = time.time_ns(), error
        if cancelled:
            self.attributes["aiokt.cancelled"] = True
        return {name: getattr(self, name) for name in self.__slots__}


def describe_call(service: str, method: str, request_id: str) -> tuple[str, Attributes]:
    """The name and the attributes that all the spans of one call have in common."""
    attributes: Attributes = {"rpc.system": "aiokt", "rpc.service": service, "aiokt.request_id": request_id}
    if not method:
        return service, attributes
    return f"{service}.{method}", attributes | {"rpc.method": method}


class Collector(NamedTuple):
    """Where the spans of a running call's own calls go. `send` works on any thread."""

    resource: Attributes
    send: Callable[[object], None]


collector: ContextVar[Collector | None] = ContextVar("aiokt_collector", default=None)

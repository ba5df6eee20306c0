"""One call at the gateway, from its arrival to its end."""

import time
from typing import Protocol

from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallTimeout, GatewayUnavailable
from aiokt.wire.protocol.frames import ERROR, Frame, Options
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.stats import CallStats


class CallRouter(Protocol):
    name: str
    stats: CallStats
    waiting: int

    def enqueue(self, call: "RoutedCall", *, first: bool = False) -> None: ...

    def withdraw(self, call: "RoutedCall") -> None: ...

    def refill(self, freed: Destination | None = None) -> None: ...

    def refill_soon(self, freed: Destination) -> None: ...


class RoutedCall(Relay):
    __slots__ = ("arrival", "deadline", "destination", "options", "origin", "router")

    def __init__(self, router: CallRouter, origin: Origin, frame: Frame) -> None:
        Relay.__init__(self, origin, frame)
        self.origin = origin
        self.router = router
        self.options: Options = frame[5]
        self.destination: Destination | None = None
        self.arrival = time.monotonic()
        self.deadline: float | None = None

    def on_abandoned(self) -> None:
        self.router.withdraw(self)
        self.end([ERROR, self.call, False, CANCELLED])

    def on_end(self, frame: Frame) -> None:
        destination, self.destination = self.destination, None
        assert destination is not None
        never_started = frame[0] == ERROR and frame[2]
        if self.origin.name is not None and not never_started:
            self.origin.release_when_told(destination, self.call)
        destination.release()
        if never_started and self.repeatable:
            self.router.enqueue(self, first=True)
        else:
            self.end(frame)
        if self.router.waiting:
            self.router.refill_soon(destination)

    def end(self, frame: Frame) -> None:
        self.router.stats.count_end(self.arrival, frame[0] == ERROR and not self.cancelled)
        self.upstream.finish(frame)

    def fail(self, error: Exception) -> None:
        """Only for a call that has not started. If the gateway is stopping, the next one may have it."""
        if stopping := isinstance(error, GatewayUnavailable):
            self.upstream.note("stopping", self.router.name)
        self.end([ERROR, self.call, stopping, pack_failure(error)])

    def is_in_time(self) -> bool:
        """Pass on what is left of its timeout, or else fail it."""
        if self.deadline is not None:
            self.options["timeout"] = left = self.deadline - time.monotonic()
            if left <= 0:
                name = self.router.name
                self.fail(CallTimeout(f"the call to {name} timed out in the queue, and never started"))
                return False
        return True

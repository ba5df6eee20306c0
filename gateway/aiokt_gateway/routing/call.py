"""One call at the gateway, from its arrival to its end."""

import math
import time
from typing import Protocol

from aiokt.wire.calls import web
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.calls.retrying import STARTED
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, CallTimeout, GatewayUnavailable
from aiokt.wire.protocol.frames import ERROR, ITEM, NOTE, Frame, Options
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.rate_limiter import RateLimiter
from aiokt_gateway.routing.side import Side
from aiokt_gateway.routing.stats import CallStats


class CallRouter(Protocol):
    name: str
    stats: CallStats
    waiting: int
    rate: RateLimiter | None

    def enqueue(self, call: "RoutedCall", *, first: bool = False) -> None: ...

    def take_back(self, call: "RoutedCall", ending: Frame) -> None: ...

    def withdraw(self, call: "RoutedCall") -> None: ...

    def refill(self, freed: Destination | None = None) -> None: ...

    def refill_soon(self, freed: Destination) -> None: ...


class RoutedCall(Relay):
    __slots__ = ("arrival", "deadline", "destination", "options", "origin", "router", "turn")

    turn: int  # under the rate limit. Unset unless it has one and may yet give it back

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

    def on_request(self, frame: Frame) -> None:
        if frame[0] == ITEM and self.frame[6] is None and self.router.rate and hasattr(self, "turn"):
            self.router.rate.start_late(self.turn)  # these are its arguments
            del self.turn
        Relay.on_request(self, frame)

    def on_end(self, frame: Frame) -> None:
        destination, self.destination = self.destination, None
        assert destination is not None
        never_started = frame[0] == ERROR and frame[2]
        if self.origin.name is not None and not never_started:
            self.origin.release_when_told(destination, self.call)
        if destination.side is not None:
            self._count_on(destination.side, frame)
        destination.release()
        if never_started:
            self.router.take_back(self, frame)
        else:
            self.end(frame)
        if self.router.waiting:
            self.router.refill_soon(destination)

    def on_note(self, frame: Frame) -> None:
        if frame[2] == web.HEAD and self.destination and self.destination.side and "asgi" in self.options:
            self.destination.side.note_response(self, frame[3])
        self.upstream.send(frame)

    def _count_on(self, side: Side, ending: Frame) -> None:
        if ending[0] == ERROR and ending[2]:
            side.forget(self)
        elif ending[0] == ERROR:
            side.end(self, failed=not self.cancelled, cancelled=self.cancelled)
        else:
            side.end(self, failed="asgi" in self.options and web.is_server_error(ending[2]))

    def tell_started(self, started: bool) -> None:
        """Its caller times `run_timeout` from this."""
        if "run_timeout" in self.options:
            self.upstream.send([NOTE, self.call, STARTED, plain.pack(started)])

    def end(self, frame: Frame) -> None:
        self.router.stats.count_end(self.arrival, frame[0] == ERROR and not self.cancelled)
        self.upstream.finish(frame)

    def fail(self, error: Exception) -> None:
        """Only for a call that has not started. If the gateway is stopping, the next one may have it."""
        if stopping := isinstance(error, GatewayUnavailable):
            self.upstream.note("stopping", self.router.name)
        again = stopping or (self.origin.is_patient and not isinstance(error, CallLost))
        self.end([ERROR, self.call, again, pack_failure(error)])

    def begin(self) -> bool:
        """As it leaves the queue: pass on what is left of its timeout, or else fail it."""
        if self.deadline is not None and self.deadline < math.inf:
            self.options["timeout"] = left = self.deadline - time.monotonic()
            if left <= 0:
                name = self.router.name
                self.fail(CallTimeout(f"the call to {name} timed out in the queue, and never started"))
                return False
        if self.router.rate is not None:
            self.turn = self.router.rate.take()
        self.tell_started(True)
        return True

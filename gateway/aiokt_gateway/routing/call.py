"""One call at the gateway, from its arrival to its end."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from aiokt.wire.calls import web
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.calls.retrying import STARTED, TIMED_OUT
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, CallTimeout, GatewayUnavailable
from aiokt.wire.protocol.frames import CANCEL, ERROR, ITEM, NOTE, Frame, Options
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.failed_call import FailedCall, answered_5xx, raised
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.rate_limiter import RateLimiter
from aiokt_gateway.routing.side import Side
from aiokt_gateway.routing.stats import CallStats

_TIME_LIMITS = frozenset({"timeout", "run_timeout", "job"})
_DEADLINE_SLACK = 0.05  # a caller's clock starts before its call arrives


class CallRouter(Protocol):
    name: str
    stats: CallStats
    waiting: int
    rate: RateLimiter | None
    on_failure: Callable[[FailedCall], None]

    def enqueue(self, call: "RoutedCall", *, first: bool = False) -> None: ...

    def take_back(self, call: "RoutedCall", ending: Frame) -> None: ...

    def withdraw(self, call: "RoutedCall") -> None: ...

    def refill(self, freed: Destination | None = None) -> None: ...

    def refill_after_call(self, freed: Destination) -> None: ...


class RoutedCall(Relay):
    __slots__ = (
        "arrival",
        "deadline",
        "destination",
        "error_head",
        "options",
        "origin",
        "router",
        "timed_out",
        "turn",
    )

    turn: int  # under the rate limit. Unset unless it has one and may yet give it back
    error_head: bytes  # unset unless a web app has begun to answer with a status of 5xx

    def __init__(self, router: CallRouter, origin: Origin, frame: Frame) -> None:
        Relay.__init__(self, origin, frame)
        self.origin = origin
        self.router = router
        self.options: Options = frame[5]
        self.destination: Destination | None = None
        self.arrival = time.monotonic()
        self.deadline: float | None = None
        self.timed_out: bytes | None = None  # its failure, once its caller has given up

    def on_abandoned(self) -> None:
        self.router.withdraw(self)
        self.end([ERROR, self.call, False, CANCELLED])

    def on_request(self, frame: Frame) -> None:
        if frame[0] == ITEM and self.frame[6] is None and self.router.rate and hasattr(self, "turn"):
            self.router.rate.start_late(self.turn)  # these are its arguments
            del self.turn
        if not self.takes_as_timeout(frame):
            Relay.on_request(self, frame)

    def takes_as_timeout(self, frame: Frame) -> bool:
        """Counts it if the frame says that its caller's time is up. True if the frame says no more."""
        is_note: bool = frame[0] == NOTE and frame[2] == TIMED_OUT
        is_due = is_note or (frame[0] == CANCEL and self._is_at_deadline())
        if is_due and not (self.timed_out or self.cancelled or _TIME_LIMITS.isdisjoint(self.options)):
            self._time_out()
        return is_note

    def _is_at_deadline(self) -> bool:
        """A client of an earlier release only cancels, and so does a call whose own time is up."""
        if self.deadline is None:
            return False
        return time.monotonic() >= self.deadline - min(_DEADLINE_SLACK, (self.deadline - self.arrival) / 10)

    def _time_out(self) -> None:
        is_placed = self.downstream is not None or self.origin.calls.get(self.call) is not self  # fanned out
        is_queued = not is_placed and "resume" not in self.options
        how = "timed out in the queue, and never started" if is_queued else "did not finish in time"
        what = "the job of" if "job" in self.options else "the call to"
        self.timed_out = pack_failure(CallTimeout(f"{what} {self.router.name} {how}"))
        self.router.stats.count_failure_now(self.arrival)
        self._report(self.timed_out, None if is_queued else self.destination)
        if self.destination is not None and self.destination.side is not None:
            self.destination.side.end(self, failed=True)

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
            self.end(frame, destination)
        if self.router.waiting:
            self.router.refill_after_call(destination)

    def on_note(self, frame: Frame) -> None:
        if frame[2] == web.HEAD and "asgi" in self.options and web.is_server_error(frame[3]):
            self.error_head = frame[3]
        self.upstream.send(frame)

    def _count_on(self, side: Side, ending: Frame) -> None:
        if ending[0] == ERROR and ending[2]:
            side.forget(self)
        elif ending[0] == ERROR:
            side.end(self, failed=not self.cancelled or hasattr(self, "error_head"), cancelled=self.cancelled)
        else:
            side.end(self, failed=self._server_error(ending) is not None)

    def _server_error(self, ending: Frame) -> bytes | None:
        """The web app's response, if that has a status of 5xx."""
        if "asgi" not in self.options:
            return None
        return ending[2] if web.is_server_error(ending[2]) else getattr(self, "error_head", None)

    def tell_started(self, started: bool) -> None:
        """Its caller times `run_timeout` from this."""
        if "run_timeout" in self.options:
            self.upstream.send([NOTE, self.call, STARTED, plain.pack(started)])

    def end(self, frame: Frame, destination: Destination | None = None) -> None:
        if frame[0] == ERROR or self.timed_out or "asgi" in self.options:
            self.count_end(frame[3] if frame[0] == ERROR and not self.cancelled else None, destination)
            self._count_server_error(frame, destination)
            self.explain(frame)
        else:
            self.router.stats.count_end(self.arrival, False)
        self.upstream.finish(frame)

    def count_end(self, failure: bytes | None, destination: Destination | None = None) -> None:
        if self.timed_out:
            self.router.stats.count_late_end()
            return
        self.router.stats.count_end(self.arrival, failure is not None)
        if failure is not None:
            self._report(failure, destination)

    def _count_server_error(self, ending: Frame, destination: Destination | None) -> None:
        is_counted = self.timed_out or (ending[0] == ERROR and not self.cancelled)
        if not is_counted and (response := self._server_error(ending)) is not None:
            self.router.stats.web_errors += 1
            self.router.on_failure(
                answered_5xx(self.frame, destination.name if destination else "", response)
            )

    def _report(self, failure: bytes, destination: Destination | None) -> None:
        self.router.on_failure(raised(self.frame, destination.name if destination else "", failure))

    def explain(self, ending: Frame) -> None:
        """So that what watches its end, for an API key or a trace, does not take a timeout for a cancel."""
        if self.timed_out and ending[0] == ERROR and ending[3] == CANCELLED:
            ending[3] = self.timed_out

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

"""How many calls of one priority a client has open on a service. The rest wait here, and cost no task."""

import time
from collections import OrderedDict
from collections.abc import Callable

from aiokt._client.connection.allowance import Allowance, LimitedSession
from aiokt._client.connection.attempt import Attempt
from aiokt._client.connection.throttle import MapThrottle
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.protocol.frames import INLINE_LIMIT, Options

_PAUSE_WHEN_FULL = 0.25
_INLINE_BYTES = 16 * 1024 * 1024


class CallLimiter:
    def __init__(self, session: LimitedSession, allowance: Allowance) -> None:
        self._session = session
        self._service = allowance.service
        self._allowance = allowance
        self._inline_bytes = 0
        self.reported = 0
        self._on_end: Callable[..., None] = self._release
        self._throttle = MapThrottle(allowance, self.submit)
        self.open = 0
        self.waiting: OrderedDict[Attempt, None] = OrderedDict()
        allowance.users.append(self)

    def submit(self, attempt: Attempt) -> None:
        attempt.limiter = self
        if (
            self.open < self._allowance.limit
            and not self.waiting
            and time.time() < self._session.trusted_until
        ):
            self._send(attempt)
        else:
            self.waiting[attempt] = None
            self._report_soon()

    def submit_paced(self, attempt: Attempt) -> None:
        # Items that wait for one replica must not hold up those for the others, if the queue can take them.
        if ("affinity" in attempt.options or "replica" in attempt.options) and self._allowance.share is None:
            self.submit(attempt)
            return
        attempt.limiter = self
        self._throttle.add(attempt)
        self._report_soon()

    def withdraw(self, attempt: Attempt) -> None:
        self.waiting.pop(attempt, None)
        self._throttle.held.pop(attempt, None)
        self._report_soon()

    def slow_down(self) -> None:
        """The service's queue was too full for an item."""
        self._session.loop.call_later(_PAUSE_WHEN_FULL, self._throttle.withhold_place())

    def drain_paced(self) -> None:
        self._throttle.drain()
        self._report_soon()

    def drain(self) -> None:
        while (
            self.waiting and self.open < self._allowance.limit and time.time() < self._session.trusted_until
        ):
            attempt, _ = self.waiting.popitem(last=False)
            if not attempt.answer.done():  # a cancelled task withdraws its attempt only a tick later
                self._send(attempt)
        self._report_soon()

    def fail_waiting(self, make_error: Callable[[], Exception]) -> None:
        # The held ones first, or each that ends would let another through.
        for attempt in [*self._throttle.held, *self.waiting]:
            attempt.abort(make_error())

    def pass_waiting_to(self, other: "CallLimiter") -> None:
        for line, submit in (self.waiting, other.submit), (self._throttle.held, other.submit_paced):
            while line:
                attempt, _ = line.popitem(last=False)
                attempt.redirect(other._session.caller)
                submit(attempt)
        self._report_soon()

    def resume(self, attempt: Attempt, stamp: int) -> None:
        options = attempt.resuming(_timed(attempt), stamp)
        attempt.start(
            self._service, attempt.method, attempt.request_id, options, attempt.body, attempt.inline_bytes
        )

    @property
    def backlog(self) -> int:
        return len(self.waiting) + len(self._throttle.held)

    def _send(self, attempt: Attempt) -> None:
        body, options = attempt.body, attempt.options if attempt.deadline is None else _timed(attempt)
        inline_limit = INLINE_LIMIT if self._inline_bytes < _INLINE_BYTES else 0
        try:
            attempt.start(self._service, attempt.method, attempt.request_id, options, body, inline_limit)
        except LimitExceeded as error:
            attempt.abort(error)
            return
        attempt.inline_bytes = size = len(body) if len(body) <= inline_limit else 0
        attempt.on_end = self._on_end
        self._inline_bytes += size
        self.open += 1

    def _release(self, attempt: Attempt) -> None:
        self.open -= 1
        self._inline_bytes -= attempt.inline_bytes
        if attempt.undo:
            attempt.unwatch()
            self._report_soon()  # the throttle may have let some through
        if self.waiting:
            self.drain()

    def _report_soon(self) -> None:
        if not self._allowance.report_due and len(self.waiting) + len(self._throttle.held) != self.reported:
            self._allowance.report_soon()


def _timed(attempt: Attempt) -> Options:
    if attempt.deadline is None:
        return attempt.options
    return {**attempt.options, "timeout": max(attempt.deadline - time.monotonic(), 0.001)}

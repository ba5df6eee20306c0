"""How many calls a client has open on one service. The rest wait here, in order, and cost no task."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiokt._client.connection.throttle import MapThrottle
from aiokt._client.console import terminal
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.protocol.frames import CANCEL, INLINE_LIMIT, Options
from aiokt.wire.schema import debugging

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession

_FIRST_LIMIT = 1024
_INLINE_BYTES = 16 * 1024 * 1024


class Unsent(Failed):
    """The session ended before the call had left this process."""


class Attempt(Request):
    """A request that may have to wait for its turn."""

    __slots__ = (
        "body",
        "deadline",
        "ending",
        "inline_bytes",
        "limiter",
        "method",
        "options",
        "request_id",
        "undo",
    )

    limiter: "CallLimiter"
    method: str
    request_id: str
    options: Options
    body: Payload
    deadline: float | None
    ending: BaseException | None  # unset after a plain result
    inline_bytes: int
    undo: list[Callable[[], object]] | None  # stops whatever watches this attempt

    def cancel(self) -> None:
        super().cancel()
        self._withdraw()

    def abort(self, error: BaseException) -> None:
        """Cancel, and have whoever waits for the answer or for an item get `error`."""
        if not self.ended:
            self._end(error)  # type: ignore[arg-type]
            if self.call:
                self._caller.send([CANCEL, self.call])
        self._withdraw()

    def at_end(self, callback: Callable[[], object]) -> None:
        self.undo = [*self.undo, callback] if self.undo else [callback]

    def unwatch(self) -> None:
        while self.undo:
            self.undo.pop()()

    def _end(self, ending: Exception) -> None:
        self.ending = ending
        super()._end(ending)

    def _take_note(self, topic: str, body: bytes) -> None:
        if not topic.startswith(debugging.PREFIX):
            self.on_note(topic, plain.unpack(body))  # also after a cancel, for the callees' spans
        elif "terminal" in self.options and not self.ended:
            terminal.attend(self, topic, plain.unpack(body))

    def _withdraw(self) -> None:
        self.unwatch()
        if not self.call:
            self.limiter.withdraw(self)


class CallLimiter:
    def __init__(self, session: "ClientSession", service: str) -> None:
        self._session = session
        self._service = service
        self._limit = _FIRST_LIMIT
        self._inline_bytes = 0
        self._reported = 0
        self._report_due = False
        self._on_end: Callable[..., None] = self._release
        self._throttle = MapThrottle(session.first_room, self.submit)
        self.open = 0
        self.waiting: OrderedDict[Attempt, None] = OrderedDict()

    def submit(self, attempt: Attempt) -> None:
        attempt.limiter = self
        if self.open < self._limit and not self.waiting and time.time() < self._session.trusted_until:
            self._send(attempt)
        else:
            self.waiting[attempt] = None
            self._report_soon()

    def submit_paced(self, attempt: Attempt) -> None:
        attempt.limiter = self
        self._throttle.add(attempt)
        self._report_soon()

    def withdraw(self, attempt: Attempt) -> None:
        self.waiting.pop(attempt, None)
        self._throttle.held.pop(attempt, None)
        self._report_soon()

    def set_room(self, room: int) -> None:
        self._throttle.room = room
        self._throttle.drain()
        self._report_soon()

    def pause_paced(self) -> None:
        """Until the session ends. What is on its way as a gateway closes would be lost."""
        self._throttle.paused = True

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self.drain()

    def drain(self) -> None:
        while self.waiting and self.open < self._limit and time.time() < self._session.trusted_until:
            attempt, _ = self.waiting.popitem(last=False)
            if not attempt.answer.done():  # a cancelled task withdraws its attempt only a tick later
                self._send(attempt)
        self._report_soon()

    def fail_waiting(self, make_error: Callable[[], Exception]) -> None:
        # The held ones first, or each that ends would let another through.
        for attempt in [*self._throttle.held, *self.waiting]:
            attempt.abort(make_error())

    def _send(self, attempt: Attempt) -> None:
        body, options = attempt.body, attempt.options
        if attempt.deadline is not None:
            options = {**options, "timeout": max(attempt.deadline - time.monotonic(), 0.001)}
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
        if not self._report_due and len(self.waiting) + len(self._throttle.held) != self._reported:
            self._report_due = True
            self._session.loop.call_soon(self._report)

    def _report(self) -> None:
        self._report_due = False
        if (backlog := len(self.waiting) + len(self._throttle.held)) != self._reported:
            self._reported = backlog
            self._session.caller.note("backlog", [self._service, backlog])

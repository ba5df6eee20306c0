"""A call, as the one who answers it sees it."""

from collections.abc import Callable
from typing import Any

from aiokt.wire.calls.credit import Inflow, Outflow
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, Error
from aiokt.wire.protocol.endpoints import Callee, ignore
from aiokt.wire.protocol.frames import (
    CANCEL,
    CREDIT,
    ERROR,
    INLINE_LIMIT,
    ITEM,
    LANE,
    NOTE,
    OPEN,
    RESULT,
    WINDOW,
    Frame,
    Options,
)

CANCELLED = pack_failure(CallLost("the call was cancelled"))


class Response:
    """End it with `finish` or `fail`, also after `on_cancel`: its slot is taken until then."""

    __slots__ = (
        "_answered",
        "_callee",
        "_inflow",
        "_options",
        "_outflow",
        "body",
        "call",
        "cancelled",
        "ended",
        "on_cancel",
        "on_note",
    )

    def __init__(self, callee: Callee, frame: Frame) -> None:
        self._callee = callee
        self._inflow: Inflow | None = None
        self._outflow: Outflow | None = None
        self._answered = False
        self._options: Options = frame[5]
        self.call: int = frame[1]
        self.body: bytes | None = frame[6]  # None: the arguments must be fetched
        self.cancelled = False
        self.ended = False
        self.on_cancel: Callable[[], object] = ignore
        self.on_note: Callable[[str, Any], None] = ignore
        callee.calls[self.call] = self

    async def arguments(self) -> Payload:
        return self.body if self.body is not None else await self.receive()

    async def receive(self) -> Payload:
        """The caller's next item. Raises CallLost once the call is cancelled."""
        if self._inflow is None:
            self._inflow = Inflow(self._callee.send, self.call)
            if self.cancelled or self.ended:
                self._inflow.end(CallLost("the call was cancelled"))
            else:
                self._callee.send([CREDIT, self.call, WINDOW])
        return await self._inflow.take()

    def open(self) -> None:
        """Say that the answer is a stream. `finish()` ends it."""
        if not self.ended:
            self._callee.send([OPEN, self.call])

    async def send(self, item: Payload) -> None:
        """Send an item of the stream, and wait until there is room for another."""
        if not (self.ended or self.cancelled):
            outflow = self._outgoing()
            outflow.push(ITEM, item)
            if outflow.blocked:
                await outflow.drain()

    def note(self, topic: str, data: Any) -> None:
        self._callee.send([NOTE, self.call, topic, plain.pack(data)])

    def finish(self, result: Payload = b"") -> None:
        if self._answered or self.ended:
            return
        self._answered = True
        if self.cancelled:
            self.fail(CANCELLED)
        elif self._outflow is None and type(result) is bytes and len(result) <= INLINE_LIMIT:
            self._end([RESULT, self.call, result])
        else:
            try:
                self._outgoing().push(RESULT, result)
            except Error as error:  # it is too large
                self.fail(pack_failure(error))

    def fail(self, failure: bytes, *, unstarted: bool = False) -> None:
        if not self.ended:
            self._end([ERROR, self.call, unstarted, failure])

    def on_request(self, frame: Frame) -> None:
        kind = frame[0]
        try:
            if kind == CANCEL:
                self._cancel()
            elif kind == CREDIT:
                self._outgoing().grant(frame[2])
            elif kind == NOTE:
                self.on_note(frame[2], plain.unpack(frame[3]))
            elif kind != LANE and self._inflow is not None and not self.cancelled:
                self._inflow.accept(frame)
        except Error as error:
            self.fail(pack_failure(error))
            self._cancel()

    def _cancel(self) -> None:
        if self.cancelled:
            return
        self.cancelled = True
        self._stop_flows()
        if self._answered:  # a large result was on its way
            self.fail(CANCELLED)
        else:
            self.on_cancel()

    def _end(self, frame: Frame) -> None:
        self.ended = True
        self._stop_flows()
        self._callee.finish(frame)

    def _stop_flows(self) -> None:
        if self._outflow is not None:
            self._outflow.stop()
        if self._inflow is not None:
            self._inflow.end(CallLost("the call was cancelled" if self.cancelled else "the call has ended"))

    def _outgoing(self) -> Outflow:
        if self._outflow is None:
            self._outflow = Outflow(self._emit, self.call, WINDOW, same_host="shared" in self._options)
        return self._outflow

    def _emit(self, frame: Frame) -> None:
        if frame[0] == RESULT:
            self._end(frame)
        else:
            self._callee.send(frame)

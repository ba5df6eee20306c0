"""A call passed from one hop to the next. Its payload is never looked at."""

from aiokt.wire.errors import ProtocolError
from aiokt.wire.frames import CALL, CANCEL, CREDIT, ENDINGS, LANE, LOG, NOTE, Frame, cost
from aiokt.wire.sides import Callee, Caller
from aiokt.wire.status import dropped_lines


class Relay:
    """Subclasses override `on_end` to free a slot or to route the call again, and `on_abandoned`."""

    __slots__ = (
        "_allowance",
        "_dropped",
        "call",
        "cancelled",
        "downstream",
        "frame",
        "onward_call",
        "upstream",
    )

    def __init__(self, upstream: Callee, frame: Frame) -> None:
        self.upstream = upstream
        self.frame = frame
        self.call: int = frame[1]
        self.downstream: Caller | None = None
        self.onward_call = 0
        self.cancelled = False
        self._allowance: int | None = None  # what the caller may still send; None before any credit
        self._dropped: tuple[str, int] | None = None  # log lines: their last source, and how many
        upstream.calls[self.call] = self

    @property
    def repeatable(self) -> bool:
        """Whether this hop still holds all that the call needs: the caller has sent nothing since."""
        return self._allowance is None and not self.cancelled

    def forward(self, downstream: Caller) -> None:
        self.onward_call = call = downstream.open(self)
        self.downstream = downstream
        _, _, service, method, request_id, options, body = self.frame
        downstream.send([CALL, call, service, method, request_id, options, body])

    def on_end(self, frame: Frame) -> None:
        """The next hop has ended the call with `frame`, which already has this hop's number."""
        self.upstream.finish(frame)

    def on_abandoned(self) -> None:
        """The call was cancelled before it was forwarded."""
        raise NotImplementedError

    def on_reply(self, frame: Frame) -> None:
        frame[1] = self.call
        kind = frame[0]
        if kind in ENDINGS:
            self.downstream = None
            if self._dropped:
                self._tell_of_dropped_lines()
            self.on_end(frame)
        elif kind == CREDIT:
            self._allowance = (self._allowance or 0) + frame[2]
            self.upstream.send(frame)
        elif kind != LOG:
            self.upstream.send(frame)
        elif self.upstream.congested():
            self._dropped = frame[2], (self._dropped[1] if self._dropped else 0) + frame[3].count(b"\n") + 1
        else:
            self._tell_of_dropped_lines()
            self.upstream.send(frame)

    def _tell_of_dropped_lines(self) -> None:
        if self._dropped:
            (source, count), self._dropped = self._dropped, None
            self.upstream.send([LOG, self.call, source, dropped_lines(count).encode()])

    def on_request(self, frame: Frame) -> None:
        if self.cancelled:
            return
        if frame[0] == CANCEL:
            self.cancelled = True
            if self.downstream is None:
                self.on_abandoned()
                return
        elif not self._may_pass(frame):
            self.upstream.refuse(self.call, ProtocolError("data was sent without credit"))
            return
        if self.downstream is not None:
            frame[1] = self.onward_call
            self.downstream.send(frame)

    def _may_pass(self, frame: Frame) -> bool:
        if frame[0] == LANE:
            return bool(frame[3][0] == CREDIT)
        if frame[0] in (CREDIT, NOTE):
            return frame[0] == CREDIT or self.downstream is None or not self.downstream.congested()
        if self._allowance is None or self._allowance <= 0:
            return False
        self._allowance -= cost(frame)
        return True

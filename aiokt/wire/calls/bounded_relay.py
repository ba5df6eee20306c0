"""What keeps a hop's memory bounded while it passes a call on, to one callee or to many."""

from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import CREDIT, LANE, LOG, NOTE, Frame, cost
from aiokt.wire.schema.status import dropped_lines


class BoundedRelay:
    """Holds the caller to its credit, and drops the log lines that it has no room for."""

    __slots__ = ("_allowance", "_dropped", "call", "frame", "upstream")

    def __init__(self, upstream: Callee, frame: Frame) -> None:
        self.upstream = upstream
        self.frame = frame
        self.call: int = frame[1]
        self._allowance: int | None = None  # what the caller may still send; None before any credit
        self._dropped: tuple[str, int] | None = None  # log lines: their last source, and how many
        upstream.calls[self.call] = self

    def on_request(self, frame: Frame) -> None:
        raise NotImplementedError

    def _is_congested_onward(self) -> bool:
        raise NotImplementedError

    def _grant(self, credit: int) -> None:
        self._allowance = (self._allowance or 0) + credit
        self.upstream.send([CREDIT, self.call, credit])

    def _may_pass(self, frame: Frame) -> bool:
        if frame[0] == LANE:
            return bool(frame[3][0] == CREDIT)
        if frame[0] in (CREDIT, NOTE):
            return frame[0] == CREDIT or not self._is_congested_onward()
        if self._allowance is None or self._allowance <= 0:
            return False
        self._allowance -= cost(frame)
        return True

    def _refuse(self) -> None:
        self.upstream.refuse(self.call, ProtocolError("data was sent without credit"))

    def _pass_lines(self, frame: Frame) -> None:
        if self.upstream.congested():
            self._dropped = frame[2], (self._dropped[1] if self._dropped else 0) + frame[-1].count(b"\n") + 1
        else:
            self._tell_of_dropped_lines()
            self.upstream.send([LOG, self.call, *frame[2:]])

    def _tell_of_dropped_lines(self) -> None:
        if self._dropped:
            (source, count), self._dropped = self._dropped, None
            self.upstream.send([LOG, self.call, source, dropped_lines(count).encode()])

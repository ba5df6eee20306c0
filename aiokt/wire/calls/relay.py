"""A call passed from one hop to the next. Its payload is never looked at."""

from aiokt.wire.calls.bounded_relay import BoundedRelay
from aiokt.wire.protocol.endpoints import Callee, Caller
from aiokt.wire.protocol.frames import CALL, CANCEL, CREDIT, ENDINGS, LOG, NOTE, Frame


class Relay(BoundedRelay):
    """Subclasses override `on_end` to free a slot or to route the call again, and `on_abandoned`."""

    __slots__ = ("cancelled", "downstream", "onward_call")

    def __init__(self, upstream: Callee, frame: Frame) -> None:
        BoundedRelay.__init__(self, upstream, frame)
        self.downstream: Caller | None = None
        self.onward_call = 0
        self.cancelled = False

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

    def on_note(self, frame: Frame) -> None:
        self.upstream.send(frame)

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
            self._grant(frame[2])
        elif kind == LOG:
            self._pass_lines(frame)
        elif kind == NOTE:
            self.on_note(frame)
        else:
            self.upstream.send(frame)

    def on_request(self, frame: Frame) -> None:
        if self.cancelled:
            return
        if frame[0] == CANCEL:
            self.cancelled = True
            if self.downstream is None:
                self.on_abandoned()
                return
        elif not self._may_pass(frame):
            self._refuse()
            return
        if self.downstream is not None:
            frame[1] = self.onward_call
            self.downstream.send(frame)

    def _is_congested_onward(self) -> bool:
        return self.downstream is not None and self.downstream.congested()

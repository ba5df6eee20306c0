"""The two ends of a hop, each with a table of the calls that are open on it.

Calls start at the caller. The callee ends each with exactly one RESULT or ERROR, a cancelled call
too, so every table on a call's path empties by itself. When a session ends, each end makes up the
frame that its peer can no longer send: an ERROR for the caller, a CANCEL for the callee.
"""

from collections.abc import Callable
from typing import Any, Protocol

from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.frames import CALL, CANCEL, ENDINGS, ERROR, NOTE, REPLIES, REQUESTS, Frame, Grammar


class ReplyHandler(Protocol):
    def on_reply(self, frame: Frame) -> None: ...


class RequestHandler(Protocol):
    def on_request(self, frame: Frame) -> None: ...


def ignore(*_: object) -> None:
    """Stands in for a callback that no one has set."""


def _never() -> bool:
    return False


class Endpoint:
    accepts: Grammar | None  # None: the peer has checked its frames already
    calls: dict[int, Any]

    def __init__(self) -> None:
        self.send: Callable[[Frame], None] = ignore
        self.congested: Callable[[], bool] = _never
        self.on_note: Callable[[str, Any], None] = ignore

    def connect(self, send: Callable[[Frame], None], congested: Callable[[], bool] = _never) -> None:
        """Name what carries this endpoint's frames, once and for good: calls hold on to `send`."""
        assert self.send is ignore, "the endpoint is connected already"
        self.send, self.congested = send, congested

    def note(self, topic: str, data: Any) -> None:
        """Tell the peer something about the session as a whole."""
        self.send([NOTE, 0, topic, plain.pack(data)])

    def deliver(self, frame: Frame) -> None:
        raise NotImplementedError

    def refuse(self, call: int, error: ProtocolError) -> None:
        """End the one call that a malformed frame belonged to."""
        raise NotImplementedError

    def close(self, error: Exception) -> None:
        raise NotImplementedError

    def _stray(self, frame: Frame) -> None:
        # Frames for a call that has just ended are expected, and dropped.
        if frame[0] == NOTE and frame[1] == 0:
            self.on_note(frame[2], plain.unpack(frame[3]))


class Caller(Endpoint):
    accepts = REPLIES

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, ReplyHandler] = {}
        self.same_host = False  # whether every worker behind this hop can map our memory
        self.closed: Exception | None = None
        self._last_call = 0

    def open(self, handler: ReplyHandler) -> int:
        """Number a new call. The handler then sends its CALL frame."""
        if self.closed is not None:
            raise self.closed.with_traceback(None)
        self._last_call = call = self._last_call + 1
        self.calls[call] = handler
        return call

    def deliver(self, frame: Frame) -> None:
        handler = self.calls.pop(frame[1], None) if frame[0] in ENDINGS else self.calls.get(frame[1])
        if handler is None:
            self._stray(frame)
        else:
            handler.on_reply(frame)

    def refuse(self, call: int, error: ProtocolError) -> None:
        self.send([CANCEL, call])
        self.deliver([ERROR, call, False, pack_failure(error)])

    def close(self, error: Exception) -> None:
        self.closed = self.closed or error
        failure = pack_failure(error)
        for call in list(self.calls):
            self.deliver([ERROR, call, False, failure])


class Callee(Endpoint):
    """`on_call` must put a handler in `calls`, or end the call at once.

    Pods and workers are `trusting`: what they are sent has passed the gateway's check.
    """

    def __init__(self, on_call: Callable[["Callee", Frame], None], *, trusting: bool = False) -> None:
        super().__init__()
        self.accepts = None if trusting else REQUESTS
        self.calls: dict[int, RequestHandler] = {}
        self._on_call = on_call

    def deliver(self, frame: Frame) -> None:
        handler = self.calls.get(frame[1])
        if frame[0] == CALL:
            if handler is not None:
                raise ProtocolError(f"call {frame[1]} is already open")
            self._on_call(self, frame)
        elif handler is None:
            self._stray(frame)
        else:
            handler.on_request(frame)

    def finish(self, frame: Frame) -> None:
        """Send a call's RESULT or ERROR."""
        self.calls.pop(frame[1], None)
        self.send(frame)

    def fail(self, call: int, error: BaseException, *, unstarted: bool = False) -> None:
        self.finish([ERROR, call, unstarted, pack_failure(error)])

    def refuse(self, call: int, error: ProtocolError) -> None:
        # The caller keeps the first ending that it sees, and drops the handler's own.
        self.send([ERROR, call, False, pack_failure(error)])
        self.deliver([CANCEL, call])

    def close(self, error: Exception) -> None:
        for call in list(self.calls):
            self.deliver([CANCEL, call])


def join(caller: Caller, callee: Callee) -> None:
    """Connect two ends within one process. Frames are delivered before `send` returns."""
    caller.connect(callee.deliver)
    callee.connect(caller.deliver)

"""One try at a call, from before it is sent until it ends."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from aiokt._client.console import terminal
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.retrying import STARTED, TIMED_OUT, overran
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.protocol.frames import CANCEL, NOTE, Options
from aiokt.wire.schema import debugging


class WaitingLine(Protocol):
    def withdraw(self, attempt: "Attempt") -> None: ...

    def resume(self, attempt: "Attempt", stamp: int) -> None: ...


class Unsent(Failed):
    """The session ended before the call had left this process."""


class Attempt(Request):
    """A request that may have to wait for its turn."""

    __slots__ = (
        "_run_timer",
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

    _run_timer: asyncio.TimerHandle  # set while it runs under a `run_timeout`
    limiter: WaitingLine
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

    def time_out(self, error: BaseException) -> None:
        """As `abort`, but the gateway counts it as a failure."""
        if self.call and not self.ended:
            self._caller.send([NOTE, self.call, TIMED_OUT, plain.pack(None)])
        self.abort(error)

    def redirect(self, caller: Caller) -> None:
        """Before it is sent."""
        self._caller = caller

    def at_end(self, callback: Callable[[], object]) -> None:
        self.undo = [*self.undo, callback] if self.undo else [callback]

    def unwatch(self) -> None:
        while self.undo:
            self.undo.pop()()

    def _end(self, ending: Exception) -> None:
        self.ending = ending
        super()._end(ending)

    def _take_note(self, topic: str, body: bytes) -> None:
        if topic == STARTED:
            self._time_run(started=plain.unpack(body))
        elif not topic.startswith(debugging.PREFIX):
            self.on_note(topic, plain.unpack(body))  # also after a cancel, for the callees' spans
        elif "terminal" in self.options and not self.ended:
            terminal.attend(self, topic, plain.unpack(body))

    def _time_run(self, *, started: bool) -> None:
        """Here too, since a worker cannot answer for a thread that runs on. A next gateway repeats it."""
        timer, limit = getattr(self, "_run_timer", None), self.options.get("run_timeout")
        if timer is not None and not started:
            timer.cancel()
            del self._run_timer
        elif timer is None and started and limit is not None and not self.ended:
            self._run_timer = self.answer.get_loop().call_later(limit, self._give_up, limit)
            self.at_end(self._run_timer.cancel)

    def _give_up(self, run_timeout: float) -> None:
        self.time_out(Failed(pack_failure(overran(run_timeout)), False))

    def _withdraw(self) -> None:
        self.unwatch()
        if not self.call:
            self.limiter.withdraw(self)

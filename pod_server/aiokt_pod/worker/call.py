"""One running call, as `kt.context()`, nested calls and the debugger see it."""

import asyncio
import contextlib
from collections.abc import Callable

from aiokt._context import place
from aiokt.wire import codecs
from aiokt.wire.codecs import Payload
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.protocol.frames import Frame, Options
from aiokt_pod.worker.threads import ThreadWork


class WorkerCall:
    __slots__ = (
        "_callbacks",
        "at_end",
        "cancelled",
        "codec",
        "deadline",
        "ended",
        "frame",
        "number",
        "options",
        "runner",
    )

    def __init__(self, frame: Frame) -> None:
        self.number: int = frame[1]
        self.frame = frame
        self.options: Options = frame[5]
        self.codec: str = self.options.get("codec", "msgpack")
        self.deadline: float | None = None
        self.cancelled = self.ended = False
        self.at_end: tuple[Callable[[], object], ...] = ()
        self.runner: asyncio.Task[None] | ThreadWork | None = None  # while it may be interrupted
        self._callbacks: dict[object, Callable[[], object]] = {}

    @property
    def method(self) -> str:
        return str(self.frame[3])

    @property
    def request_id(self) -> str:
        return str(self.frame[4])

    @property
    def model_id(self) -> str | None:
        return self.options.get("model_id")

    @property
    def trace(self) -> str | None:
        return self.options.get("trace")

    @property
    def via(self) -> str:
        return ",".join(filter(None, (self.options.get("via"), place.service)))

    def on_cancel(self, callback: Callable[[], object]) -> Callable[[], object]:
        key = object()
        self._callbacks[key] = callback
        if self.cancelled:
            self._run_callback(key)
        return lambda: self._callbacks.pop(key, None)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if self.runner is not None:
                self.runner.cancel()
            for key in list(self._callbacks):
                self._run_callback(key)

    def end(self) -> None:
        self.ended, self.runner = True, None
        for callback in self.at_end:
            callback()

    def _run_callback(self, key: object) -> None:
        with contextlib.suppress(RuntimeError):  # it was for a loop that has closed
            self._callbacks.pop(key, ignore)()

    def encode(self, value: object) -> Payload:
        return codecs.encode(value, self.codec, inline="http" in self.options)

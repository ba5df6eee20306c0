"""A worker's pipe, read into lines for the pod's log and for the callers who listen."""

import asyncio
import io
import os
import time
from collections import deque

from aiokt.wire.calls.fanout import Branch
from aiokt.wire.calls.relay import Relay
from aiokt.wire.protocol.endpoints import Caller, ReplyHandler
from aiokt.wire.protocol.frames import LOG, Frame
from aiokt_pod.logs.lines import Lines, batches
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.worker.records import UNTAGGED, RecordReader

# As large as a pipe can be made, so that one read takes all that was written before it.
_buffer = memoryview(bytearray(1024 * 1024))
_LAST_LINES = 20


def call_behind(handler: ReplyHandler | None) -> Frame | None:
    """The CALL frame behind an entry in a worker's table, unless the call is the server's own."""
    return getattr(handler.fanout if isinstance(handler, Branch) else handler, "frame", None)


def awaited_call(handler: ReplyHandler | None) -> Frame | None:
    """The same, if someone still waits for its answer."""
    if isinstance(handler, Relay):
        return None if handler.cancelled else handler.frame
    if isinstance(handler, Branch):
        return None if handler.fanout.failure else handler.fanout.frame
    return None


class Output:
    def __init__(self, pipe: int, worker: Caller, logs: LogPublisher, pod_name: str) -> None:
        os.set_blocking(pipe, False)
        self._pipe = io.FileIO(pipe)
        self._worker = worker
        self._logs = logs
        self._pod_name = pod_name
        self._records = RecordReader()
        self._lines = Lines(time.monotonic)
        self.unfinished = self._lines.unfinished
        self.rank: int | None = None
        self.runs_a_command = False
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(pipe, self.drain)

    def drain(self) -> None:
        size = self._pipe.readinto(_buffer)
        if size:
            for call, data in self._records.feed(bytes(_buffer[:size])):
                # A task or a thread may outlive the call that started it.
                owner = call if call in self._worker.calls else UNTAGGED
                self._pass_on(owner, self._lines.feed(owner, data))
        elif size == 0:
            self._loop.remove_reader(self._pipe.fileno())

    def finish(self, call: int) -> None:
        """Pass on what a call that is about to end wrote with no newline."""
        self._pass_on(call, self._lines.finish(call))
        # A command writes in blocks at its own pace, so its line is over only when the command is.
        if not self.runs_a_command or ((frame := self._frame_of(call)) and frame[3] == "wait"):
            self._pass_on(UNTAGGED, self._lines.finish(UNTAGGED))

    def _frame_of(self, call: int) -> Frame | None:
        return call_behind(self._worker.calls.get(call))

    def close(self) -> None:
        self.drain()
        for call in list(self.unfinished):
            self.finish(call)
        self._loop.remove_reader(self._pipe.fileno())
        self._pipe.close()

    def _pass_on(self, owner: int, lines: list[str]) -> None:
        if not lines:
            return
        self.last_lines.extend(lines)
        call = self._frame_of(owner)
        self._logs.add(lines, self.rank, call[4] if call else None)
        if owner == UNTAGGED:
            listeners = self._one_call_per_listener()
        else:
            listeners = [owner] if call and "logs" in call[5] else []
        source = self._pod_name if self.rank is None else f"{self._pod_name} rank {self.rank}"
        for batch in batches(lines) if listeners else ():
            text = "\n".join(batch).encode()
            for listener in listeners:
                self._worker.deliver([LOG, listener, source, text])

    def _one_call_per_listener(self) -> list[int]:
        oldest: dict[int, int] = {}
        for number, handler in self._worker.calls.items():
            if (call := awaited_call(handler)) and "logs" in call[5]:
                oldest.setdefault(call[5]["logs"], number)
        return list(oldest.values())

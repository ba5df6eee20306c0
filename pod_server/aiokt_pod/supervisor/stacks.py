"""Asking a worker for its stacks. `aiokt_pod/worker/stacks.py` is the other end."""

import asyncio
import contextlib
import os
import socket

from aiokt_pod.worker.assignment import ABANDONED_STACKS, ALL_STACKS, STACK_SIGNAL

_ANSWER_TIMEOUT = 2.0
_QUIET = 0.2  # what the signal handler writes has no end mark
_TEXT_LIMIT = 256 * 1024
_WITHOUT_THE_GIL = (
    "The worker runs no Python code just now, as when C code holds the GIL. "
    "So tasks are missing here, and the innermost frame comes first.\n\n"
)


class StackReader:
    def __init__(self, end: socket.socket, pid: int) -> None:
        end.setblocking(False)
        self._end = end
        self._pid = pid
        self._listens = False
        self._text = bytearray()
        self._stirred, self._complete = asyncio.Event(), asyncio.Event()
        self._turn = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(end, self._read)

    def close(self) -> None:
        if self._end.fileno() >= 0:
            self._listens = False
            self._loop.remove_reader(self._end)
            self._end.close()
            self._complete.set()

    async def take(self, *, only_abandoned: bool = False) -> str:
        async with self._turn:
            if not self._listens:
                return "The worker's process is starting, or has ended.\n"
            self._text.clear()
            self._complete.clear()
            with contextlib.suppress(OSError):
                self._end.send(ABANDONED_STACKS if only_abandoned else ALL_STACKS)
            if not await _is_set_within(self._complete, _ANSWER_TIMEOUT):
                await self._take_by_signal()
            if not self._text:
                return "The worker does not answer: it is frozen, or has ended.\n"
            text = self._text.decode(errors="replace")
            return text if self._complete.is_set() else _WITHOUT_THE_GIL + text

    async def _take_by_signal(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, STACK_SIGNAL)
        self._stirred.clear()
        patience = _ANSWER_TIMEOUT
        while len(self._text) < _TEXT_LIMIT and await _is_set_within(self._stirred, patience):
            self._stirred.clear()
            patience = _QUIET

    def _read(self) -> None:
        try:
            data = self._end.recv(_TEXT_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        elif not self._complete.is_set():  # else it answers a request that was given up on
            text, mark, _ = data.partition(b"\0")
            self._text += text[: _TEXT_LIMIT - len(self._text)]
            self._listens = True
            self._stirred.set()
            if mark:
                self._complete.set()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()

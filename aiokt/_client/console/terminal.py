"""Lending this process's terminal to debuggers in workers, one at a time.

It is done on the background loop, so that calls from every loop and thread share one queue.
"""

import asyncio
import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from aiokt._blocking import background_loop
from aiokt._client.console.output import notice, show
from aiokt._tasks import StandaloneTask
from aiokt.wire.schema.debugging import ASK, LINE_LIMIT, RESUME

# How long a debugger keeps the terminal while its code runs. A rank that steps into a collective
# waits for the others, which may be waiting for the terminal.
_STEP_TIMEOUT = 5.0

_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = weakref.WeakKeyDictionary()
_visits: dict[tuple["DebuggedCall", str], "_Visit"] = {}


class DebuggedCall(Protocol):
    @property
    def answer(self) -> "asyncio.Future[Any]": ...
    def note(self, topic: str, data: Any, /) -> None: ...
    def at_end(self, callback: Callable[[], object]) -> None: ...


def has_terminal() -> bool:
    try:
        return sys.stdin.isatty() and sys.stdout.isatty()
    except (AttributeError, ValueError):  # None, or closed
        return False


def is_debugging() -> bool:
    return bool(_visits)


def _may_read() -> bool:
    """A job in the background of a shell would be stopped for reading."""
    if not has_terminal():
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # not our controlling terminal, so it has no job control over us
        return True


def attend(attempt: DebuggedCall, topic: str, message: Any) -> None:
    """Take a debugger's note, on the attempt's loop."""
    key = attempt, topic
    if key not in _visits:
        import bdb  # noqa: F401  (so that `quit` arrives as its own class)

        loop = attempt.answer.get_loop()

        def reply(text: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # a loop that has closed has no calls left
                loop.call_soon_threadsafe(attempt.note, topic, text)

        _visits[key] = _Visit(reply)
        attempt.at_end(lambda: _visits.pop(key).end())
    _visits[key].put(message)


class _Visit:
    """One debugger's use of the terminal."""

    def __init__(self, reply: Callable[[str | None], None]) -> None:
        self._reply = reply
        self._loop = background_loop()
        self._messages: asyncio.Queue[Any] = asyncio.Queue()  # a debugger sends one, and waits
        self._loop.call_soon_threadsafe(self._start)

    def end(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.stop())

    def _start(self) -> None:
        self._task = StandaloneTask(self._serve, self._on_end, "aiokt terminal")

    def _on_end(self, error: Exception | None) -> None:
        if error is not None:
            notice(f"the debugger cannot use this terminal: {error!r}")
            self._reply(None)  # as with no terminal, so that the call does not wait for a line
            self._task = StandaloneTask(self._refuse, lambda _: None, "aiokt terminal")

    async def _refuse(self) -> None:
        while True:
            await self._messages.get()
            self._reply(None)

    def put(self, message: Any) -> None:
        self._loop.call_soon_threadsafe(self._messages.put_nowait, message)

    async def _serve(self) -> None:
        turn = _turns.setdefault(self._loop, asyncio.Lock())
        while True:
            message = await self._messages.get()
            async with turn:
                with contextlib.suppress(TimeoutError):
                    while await self._answer(message):
                        with anyio.fail_after(_STEP_TIMEOUT):
                            message = await self._messages.get()

    async def _answer(self, message: Any) -> bool:
        """Whether the debugger still wants the terminal."""
        match message:
            case [verb, str(text)] if _may_read():
                show(text)
                self._reply(await _read_line() if verb == ASK else "")
                return bool(verb != RESUME)
        self._reply(None)
        return False


async def _read_line() -> str:
    loop, readable, line = asyncio.get_running_loop(), asyncio.Event(), b""
    descriptor = _open_terminal()
    loop.add_reader(descriptor, readable.set)
    try:
        while not line.endswith(b"\n") and len(line) < LINE_LIMIT:
            await readable.wait()
            readable.clear()
            try:
                piece = os.read(descriptor, LINE_LIMIT - len(line))
            except BlockingIOError:  # another thread took it
                continue
            except OSError:  # the terminal has hung up
                piece = b""
            if not piece:
                break
            line += piece
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
    return line.decode(sys.stdin.encoding or "utf-8", "ignore")


def _open_terminal() -> int:
    """Opened afresh, since to make stdin itself non-blocking would change it for the shell too."""
    try:
        return os.open(os.ttyname(sys.stdin.fileno()), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:  # after `su`, it belongs to another user
        return os.dup(sys.stdin.fileno())

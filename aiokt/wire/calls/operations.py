"""Calls addressed to the peer itself, such as "deploy" or "load": plain data in, plain data out."""

import asyncio
import contextlib
import errno
import inspect
import logging
import socket
from collections.abc import AsyncGenerator, Callable
from typing import Any

from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.response import CANCELLED, Response
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.codecs.parts import size_of
from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.protocol.endpoints import Callee, Caller
from aiokt.wire.protocol.frames import BEGIN, ITEM, SHARE, Frame, cost

logger = logging.getLogger(__name__)

PEER = ""  # in place of a service's name
_RUNNING_LIMIT = 4096
_ARGUMENTS_LIMIT = 32 * 1024**2  # twice the largest that is sent, a job's
_LARGE_AT_ONCE = 8


def _start(caller: Caller, name: str, arguments: dict[str, Any]) -> Request:
    request = Request(caller, asyncio.get_running_loop().create_future())
    request.start(PEER, name, "", {}, plain.pack(arguments))
    return request


async def operate(caller: Caller, name: str, arguments: dict[str, Any]) -> Any:
    request = _start(caller, name, arguments)
    try:
        answer = await request.answer
    except Failed as failed:
        failed.reraise()
    finally:
        request.cancel()
    if answer is None:
        raise ProtocolError(f"the operation {name!r} answers with a stream")
    return plain.unpack(answer)


async def follow(caller: Caller, name: str, arguments: dict[str, Any]) -> AsyncGenerator[Any, None]:
    """Perform an operation that answers with a stream. Close the generator to stop it."""
    request = _start(caller, name, arguments)
    try:
        await request.answer
        async for item in request:
            yield plain.unpack(item)
    except Failed as failed:
        failed.reraise()
    finally:
        request.cancel()


class _BoundedResponse(Response):
    """A worker may take a value of any size, but these arguments are held by a process that all share."""

    _size = 0

    def on_request(self, frame: Frame) -> None:
        if frame[0] in (BEGIN, SHARE):
            self._size += sum(frame[-1])
        elif frame[0] == ITEM:
            self._size += cost(frame)
        if self._size <= _ARGUMENTS_LIMIT:
            super().on_request(frame)
        else:
            error = LimitExceeded(f"an operation's arguments may hold at most {_ARGUMENTS_LIMIT >> 20} MiB")
            self.fail(pack_failure(error))
            self.on_cancel()


class OperationRunner:
    """Runs each operation as a task. `perform(name, arguments)` gives a coroutine or an async generator."""

    def __init__(self, perform: Callable[[str, dict[str, Any]], Any]) -> None:
        self._perform = perform
        self._tasks: set[asyncio.Task[None]] = set()
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)

    def start(self, callee: Callee, frame: Frame) -> None:
        if len(self._tasks) >= _RUNNING_LIMIT:
            callee.fail(frame[1], LimitExceeded(f"at most {_RUNNING_LIMIT} operations may run at once"))
            return
        response = _BoundedResponse(callee, frame)
        task = asyncio.create_task(self._answer(frame[3], response))
        response.on_cancel = task.cancel
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A task that is cancelled before its first step never runs, and so cannot answer.
        task.add_done_callback(lambda _: response.fail(CANCELLED) if task.cancelled() else None)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _answer(self, name: str, response: Response) -> None:
        try:
            # Large arguments stay with the caller until it is their turn.
            async with self._large if response.body is None else contextlib.nullcontext():
                work = self._perform(name, _unpacked(name, await response.arguments()))
                if not inspect.isasyncgen(work):
                    response.finish(plain.pack(await work))
                    return
            response.open()
            async with contextlib.aclosing(work):
                async for item in work:
                    await response.send(plain.pack(item))
            response.finish()
        except Exception as error:
            if not isinstance(error, Error | ValueError) and not hasattr(error, "remote_traceback"):
                logger.exception("the operation %s failed", name)
            response.fail(pack_failure(_placed(error)))


def _unpacked(name: str, payload: Payload) -> dict[str, Any]:
    arguments = plain.unpack(payload) if size_of(payload) else {}
    if not isinstance(arguments, dict):
        raise ProtocolError(f"the arguments of {name!r} must be a map")
    return arguments


def _placed(error: Exception) -> Exception:
    """A bare "No space left on device" would send the caller looking at their own disk."""
    is_ours = not hasattr(error, "remote_traceback")
    if is_ours and isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Error(f"the disk that aiokt uses on {socket.gethostname()} is full; make room and try again")
    return error

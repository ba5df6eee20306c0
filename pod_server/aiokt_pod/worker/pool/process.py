"""An ordinary worker that a pool's worker has started, and the calls that are passed to it."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import msgpack

import aiokt
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.errors import WorkerCrashed
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, ReplyHandler
from aiokt.wire.protocol.frames import ERROR, Frame
from aiokt.wire.transport.link import link_over
from aiokt_pod.children import Child, describe_exit

_WORKER = Path(__file__).parents[1]
_BOOT = (_WORKER / "boot.py", Path(aiokt.__file__).parent, _WORKER.parent, Path(msgpack.__file__).parent)
_LAST_RESULTS_TIMEOUT = 3.0


class PoolCall(Relay):
    __slots__ = ("_on_gone",)

    def __init__(self, upstream: Callee, frame: Frame, on_gone: Callable[["PoolCall"], None]) -> None:
        # The function is the process's own target, and its debugger has no way to the caller.
        options = {name: value for name, value in frame[5].items() if name not in ("terminal", "pdb")}
        super().__init__(upstream, [*frame[:3], "", frame[4], options, frame[6]])
        self._on_gone = on_gone

    def on_end(self, frame: Frame) -> None:
        super().on_end(frame)
        self._on_gone(self)

    def on_abandoned(self) -> None:
        self.fail(CANCELLED)

    def fail(self, failure: bytes) -> None:
        self.on_end([ERROR, self.call, False, failure])


class FunctionProcess(Caller):
    """It writes to our own pipe of output, so calls keep their numbers, by which lines are tagged."""

    ended: "asyncio.Task[None]"  # done once it has gone, and its calls have failed

    def open(self, handler: ReplyHandler) -> int:
        if isinstance(handler, PoolCall):  # else it is the load, whose number was that of ours
            self._last_call = handler.call - 1
        return super().open(handler)


@contextlib.asynccontextmanager
async def function_process(env: dict[str, str], replica: str) -> AsyncIterator[FunctionProcess]:
    """It ends with the block, or with this process, and so does all that it has started."""
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            end, their_end = socket.socketpair()
            lifeline, their_lifeline = socket.socketpair()
            debug, their_debug = socket.socketpair(type=socket.SOCK_DGRAM)
            passed = [
                theirs.enter_context(each).fileno() for each in (their_end, their_lifeline, their_debug)
            ]
            for each in end, lifeline, debug:
                ours.enter_context(each)
            command = [sys.executable, *map(os.fspath, _BOOT), *map(str, passed)]
            child = Child(command, env=env, cwd="/", pass_fds=passed)
        process = FunctionProcess()
        channel = Channel(process, asyncio.get_running_loop().call_soon)
        link = await link_over(end)
        channel.attach(link)
        link.deliver_to(channel.receive)

        async def report_end() -> None:
            await asyncio.wait([child.exited])
            child.kill_group()
            await asyncio.wait([link.closed], timeout=_LAST_RESULTS_TIMEOUT)
            link.abort()
            error = WorkerCrashed(
                f"The function's process in {replica} {describe_exit(child.exited.result())}"
            )
            error.pod_name = replica
            channel.close(error)

        process.ended = asyncio.create_task(report_end())
        try:
            yield process
        finally:
            if not child.exited.done():
                child.kill_group()
            await asyncio.wait([process.ended])

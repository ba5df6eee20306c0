"""A worker's own code for starting a target and running its calls, in this process.

What a worker does to its process is left out: it captures no output, hooks no breakpoint and moves nowhere.
"""

import asyncio
import concurrent.futures
import contextlib
import sys
from typing import Any, Literal

from aiokt.wire import codecs
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.calls.retrying import STARTED
from aiokt.wire.codecs import plain
from aiokt.wire.errors import Error, SerializationError
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import CANCEL, ERROR, NOTE, Frame
from aiokt.wire.schema.spec import Target
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.calls import Calls
from aiokt_pod.worker.methods import TargetMethods, offers_of
from aiokt_pod.worker.starting import start, step


class _CallInProcess:
    """A call that waits for the target to start, with what its caller has sent since."""

    def __init__(self, callee: Callee, frame: Frame) -> None:
        self._callee = callee
        self._number: int = frame[1]
        self._frames = [frame]  # few: a caller sends no items until it is given credit
        callee.calls[self._number] = self

    def on_request(self, frame: Frame) -> None:
        if frame[0] == CANCEL:
            self.cancel()
        else:
            self._frames.append(frame)

    def cancel(self) -> None:
        if self._frames:
            self._frames.clear()
            self._callee.finish([ERROR, self._number, False, CANCELLED])

    def release(self) -> None:
        if self._frames:
            del self._callee.calls[self._number]
            for frame in self._frames:
                self._callee.deliver(frame)


class InProcessReplica:
    def __init__(
        self,
        name: str,
        kind: Literal["fn", "cls"],
        title: str,
        target: Any,
        init_args: dict[str, Any],
        codec: str,
    ) -> None:
        self._assignment = Assignment(
            Target(kind, title), name, name, 1, directory="", env={}, threads=sys.maxsize, project_path=()
        )
        self._target = target
        self._init_args = codecs.encode(init_args, codec, root="init_args", inline=True)
        self._codec = codec
        self._starting: asyncio.Task[None] | None = None
        self._entered = contextlib.AsyncExitStack()
        # A handle may be used on several loops, and a worker's calls belong to one.
        self._offers = concurrent.futures.Future[dict[str, TargetMethods] | Error]()
        self._offers.set_running_or_notify_cancel()  # no waiter can cancel it now
        self._held: dict[asyncio.AbstractEventLoop, list[_CallInProcess]] = {}
        self._calls: dict[asyncio.AbstractEventLoop, Calls] = {}
        self._stopped = False

    def start(self, callee: Callee, frame: Frame) -> None:
        loop = asyncio.get_running_loop()
        if refusal := self._refusal(frame[5]):
            callee.fail(frame[1], refusal)
        elif loop in self._held:  # also just after the start, so that no call overtakes another
            self._held[loop].append(_CallInProcess(callee, frame))
        elif not self._offers.done():
            self._starting = self._starting or loop.create_task(self._start_target())
            self._held[loop] = [_CallInProcess(callee, frame)]
            asyncio.wrap_future(self._offers).add_done_callback(lambda _: self._release(loop))
        elif isinstance(offers := self._offers.result(), Error):
            callee.fail(frame[1], offers)
        else:
            if loop not in self._calls:
                self._calls[loop] = Calls(self._assignment, offers)
            if "run_timeout" in frame[5]:
                callee.send([NOTE, frame[1], STARTED, plain.pack(True)])
            self._calls[loop].start(callee, frame)

    def leave(self, loop: asyncio.AbstractEventLoop) -> None:
        """End the calls and the threads that belong to `loop`, which is the running one."""
        if calls := self._calls.pop(loop, None):
            calls.close()

    async def stop(self) -> None:
        self._stopped = True
        if self._starting is not None and not self._offers.done():
            self._starting.get_loop().call_soon_threadsafe(self._starting.cancel)
            await asyncio.wrap_future(self._offers)
        own = self._calls.pop(asyncio.get_running_loop(), None)
        for loop in list(self._calls):
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self.leave, loop)
        if own is not None:
            own.close()
            await own.wait_for_cancelled()
        await self._entered.aclose()

    def _release(self, loop: asyncio.AbstractEventLoop) -> None:
        for held in self._held.pop(loop):
            if self._stopped:
                held.cancel()
            else:
                held.release()

    def _refusal(self, options: dict[str, Any]) -> Exception | None:
        if "pdb" in options:
            return NotImplementedError("in this process, use breakpoint() for pdb=True")
        if options.get("codec") == "pickle" and self._codec != "pickle":
            message = 'The service does not allow pickle. Make it with serialization="pickle".'
            return SerializationError(message, status_code=400)
        return None

    async def _start_target(self) -> None:
        assignment, target = self._assignment, self._target
        try:
            if isinstance(target, type):
                offers = (await start(assignment, self._construct, self._entered)).offers
            elif assignment.target.kind == "fn":
                offers = (await start(assignment, target, self._entered)).offers
            else:  # an instance, which its maker enters
                with step(f"Starting {assignment.target.name}", assignment):
                    offers = offers_of(target)
        except Error as error:
            self._offers.set_result(error)
        else:
            self._offers.set_result(offers)

    def _construct(self) -> object:
        return self._target(**codecs.decode(self._init_args, self._codec))

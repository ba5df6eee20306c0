"""The calls that one worker runs: how old they are, which are abandoned, and when those cost it its life.

A call is abandoned once no one waits for it. A thread cannot be stopped, so only the worker's end frees its
slot. Nothing here is done for each call: the table is looked at on every beat, and just after a cancel.
"""

import asyncio
import math
import time
from collections.abc import Callable

from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import WorkerCrashed
from aiokt.wire.protocol.frames import ERROR, Frame
from aiokt.wire.schema.status import Interface
from aiokt_pod.logs.output import awaited_call, call_behind
from aiokt_pod.supervisor.process import WorkerProcess

_SETTLING = 0.05  # in which a cancelled task ends by itself, and so is never reported
_FORCE_AFTER = 1.0


class CallWatch:
    def __init__(
        self,
        worker: WorkerProcess,
        interface: Interface,
        threads: int,
        grace: float | None,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
        on_event: Callable[[str], None],
    ) -> None:
        self.abandoned: dict[int, float] = {}  # by number: since when
        self.overdue: list[int] = []  # those that have outlasted the grace
        self.is_blocked = False  # they hold every thread
        self._worker = worker
        self.take_interface(interface)
        self._threads = threads
        self._grace = math.inf if grace is None else grace
        self._tasks = tasks
        self._on_change = on_change
        self._on_event = on_event
        self._began: dict[int, float] = {}
        self._reviewed_at = time.monotonic()
        self._review_due = False
        self._reclaiming: asyncio.Task[None] | None = None
        self._stack = ""

    def take_interface(self, interface: Interface) -> None:
        self._sync_methods = {name for name, method in interface.methods.items() if not method.is_async}

    def frame_of(self, number: int) -> Frame | None:
        return call_behind(self._worker.calls.get(number))

    def age_of(self, number: int) -> float:
        """To within a beat."""
        return time.monotonic() - self._began.get(number, self._reviewed_at)

    def running(self) -> list[tuple[Frame, float, bool]]:
        """Each call's frame, its age, and whether it is abandoned."""
        self.review()
        return [
            (frame, self._reviewed_at - began, number in self.abandoned)
            for number, began in self._began.items()
            if (frame := self.frame_of(number))
        ]

    def take_cancel(self) -> None:
        if self._grace < math.inf:
            self._worker.withhold_until_heard()
        self.review_soon()

    def review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_later(_SETTLING, self.review)

    def review(self) -> None:
        now, calls = time.monotonic(), self._worker.calls
        before = self.abandoned.keys(), self.overdue
        meanwhile, self._reviewed_at, self._review_due = (self._reviewed_at + now) / 2, now, False
        self._began = {n: self._began.get(n, meanwhile) for n, each in calls.items() if call_behind(each)}
        self.abandoned = {n: self.abandoned.get(n, now) for n in self._began if not awaited_call(calls[n])}
        self.overdue = [number for number, since in self.abandoned.items() if now - since >= self._grace]
        self.is_blocked = sum(map(self._needs_a_thread, self.abandoned)) >= self._threads
        if (self.abandoned.keys(), self.overdue) != before:
            self._on_change()

    def beat(self) -> None:
        self.review()
        if self.overdue and self._awaited():  # they may be waiting for it, which no gateway sees
            self.reclaim()

    def reclaim(self) -> None:
        """Something waits for this worker. End it, if its grace is over and no one would lose a call."""
        if self._may_go() and (self._reclaiming is None or self._reclaiming.done()):
            self._reclaiming = self._tasks.create_task(self._reclaim())

    def _may_go(self) -> bool:
        if not (self.overdue and self._worker.connected) or self._worker.returned is not None:
            return False
        sent = (number for number in self._awaited() if not self._worker.is_withheld(number))
        return all(self.is_blocked and self._needs_a_thread(number) for number in sent)

    async def _reclaim(self) -> None:
        self._stack = await self._worker.stacks.take(only_abandoned=True)
        self.review()
        if not self._may_go():
            return
        worker, waiting = self._worker, self._awaited()
        worker.returned = []
        if not all(map(worker.is_withheld, waiting)):
            worker.note("hand_back", waiting)
            return
        failure = pack_failure(WorkerCrashed(f"{worker.title} was stuck, and never began this"))
        for number in waiting:
            worker.deliver([ERROR, number, True, failure])
        self._end_for_grace()

    def end_if_unwanted(self) -> None:
        self.review()
        if self.overdue and not self._awaited():
            self._end_for_grace()

    def _end_for_grace(self) -> None:
        self._end(f"an abandoned call outlasted cancel_grace={self._grace:g}", self._stack)

    async def tell_if_stuck(self) -> None:
        """For a worker that is about to be ended for another reason, as a gang's are."""
        if self.abandoned and self._grace < math.inf:
            self._tell(await self._worker.stacks.take(only_abandoned=True))

    async def force_out(self, job: str) -> None:
        """End the worker, with all its calls, unless this cancelled job ends by itself in a moment."""
        deadline = time.monotonic() + _FORCE_AFTER
        while self._runs(job) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_SETTLING)
        if self._runs(job):
            stack = await self._worker.stacks.take(only_abandoned=True)
            if self._runs(job):
                self._end("a job that it ran was cancelled by force", stack)
                await self._worker.wait()

    def _runs(self, job: str) -> bool:
        return any(call[5].get("job") == job for call in filter(None, map(self.frame_of, self._worker.calls)))

    def _end(self, why: str, stack: str) -> None:
        if self._worker.connected:
            self._tell(stack)
            self._worker.kill(WorkerCrashed(f"{self._worker.title} was replaced, since {why}"))

    def _tell(self, stack: str) -> None:
        self._on_event(f"{self._worker.title} is stuck\n{stack}".rstrip())

    def _awaited(self) -> list[int]:
        return [number for number, handler in self._worker.calls.items() if awaited_call(handler)]

    def _needs_a_thread(self, number: int) -> bool:
        call = self.frame_of(number)
        return call is not None and call[3] in self._sync_methods and not call[5].get("asgi")

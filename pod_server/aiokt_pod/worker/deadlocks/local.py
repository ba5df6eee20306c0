"""What this worker's calls wait for. It is read from another thread, so every table is copied first."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterator

from aiokt._context import NestedWork, RunningCall
from aiokt.wire.schema.waits import Wait, WaitingCall
from aiokt_pod.worker.call import WorkerCall
from aiokt_pod.worker.calls import Calls

# For a call that may well be going on with something else: it is asleep, or is reading a stream slowly.
DOUBT_LASTS = 10.0


class LocalWaits:
    def __init__(self, calls: Calls) -> None:
        self.worker = os.urandom(6).hex()
        self.work: dict[NestedWork, RunningCall | None] = {}
        self._calls = calls
        self._since: dict[object, float] = {}

    def id_of(self, call: WorkerCall) -> str:
        """The ranks of one call share a slot, and so a name."""
        own = call.request_id if "lanes" in call.options else f"{self.worker}/{call.number}"
        return str(call.options.get("wait", own))

    def look(self, now: float) -> list[WaitingCall]:
        """The calls that wait, for work that was just as it is at the last look, or for their threads."""
        by_call: defaultdict[RunningCall | None, list[NestedWork]] = defaultdict(list)
        for work, call in self.work.copy().items():
            by_call[call].append(work)
        earlier, self._since = self._since, {}
        waiting, queued = [], []
        for call, runner in self._calls.running().items():
            thread = self._calls.thread_of(call)
            if thread is not None and thread.work:
                queued.append(WaitingCall(self.id_of(call), call.method, thread="needs"))
            elif waits := tuple({*self._lasting(call, by_call[call], runner, earlier, now)}):
                waiting.append(WaitingCall(self.id_of(call), call.method, waits, "has" if thread else None))
        is_out_of_threads = sum(call.thread == "has" for call in waiting) >= self._calls.threads
        return waiting + queued if is_out_of_threads else waiting

    def _lasting(
        self,
        call: WorkerCall,
        nested: list[NestedWork],
        runner: object,
        earlier: dict[object, float],
        now: float,
    ) -> Iterator[Wait]:
        is_awaiting_one = isinstance(runner, asyncio.Task) and any(
            work.is_awaited_by(runner) for work in nested
        )
        is_asleep = bool(nested) and _is_asleep(runner)
        for work in nested:
            wait, progress = work.look()
            since = self._since[call, wait, progress] = earlier.get((call, wait, progress), now)
            if wait is None or since == now:
                continue
            if wait.kind != "unread" and is_awaiting_one and not work.is_awaited_by(runner):
                continue
            if now - since >= DOUBT_LASTS or not (is_asleep or wait.kind == "unread"):
                yield wait


def _is_asleep(runner: object) -> bool:
    step: object = runner.get_coro() if isinstance(runner, asyncio.Task) else None
    while step is not None and getattr(step, "cr_code", None) is not asyncio.sleep.__code__:
        step = getattr(step, "cr_await", None)
    return step is not None

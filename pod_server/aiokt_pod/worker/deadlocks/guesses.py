"""What this worker's calls may be waiting for, by routes that cannot be followed. For another thread."""

import asyncio
import contextlib

from aiokt.wire.schema.waits import Guesses, Wait, WaitingCall
from aiokt_pod.worker.call import WorkerCall
from aiokt_pod.worker.calls import Calls
from aiokt_pod.worker.deadlocks.local import LocalWaits

_COUNTS_AFTER = 5.0
_POLL_LASTS = 30.0
_MOST_WAITS = 1000


class Guesser:
    def __init__(self, calls: Calls, local: LocalWaits) -> None:
        self.polled: dict[Wait, float] = {}  # when each job was last found to be queued
        self._calls = calls
        self._local = local
        self._loop = asyncio.get_running_loop()
        self._pinged: float | None = None  # until the loop answers
        self._since: dict[object, float] = {}

    def look(self, now: float) -> Guesses:
        earlier, self._since = self._since, {}
        if not (self._local.work or self.polled):
            return Guesses()

        def has_lasted(key: object) -> bool:
            self._since[key] = earlier.get(key, now)
            return now - self._since[key] >= _COUNTS_AFTER

        running = self._calls.running()
        seen = [work.look() for work, call in self._local.work.copy().items() if call not in running]
        seen += [(wait, 0) for wait in self._polled_lately(now)]
        unowned = dict.fromkeys(wait for wait, progress in seen if wait and has_lasted((wait, progress)))
        calls = [self._describe(call) for call in running if has_lasted(call)] if seen else []
        if not (unowned and calls):
            return Guesses(is_loop_blocked=self._is_loop_blocked(now))
        return Guesses(tuple(unowned)[:_MOST_WAITS], tuple(calls), self._is_loop_blocked(now))

    def _polled_lately(self, now: float) -> list[Wait]:
        for wait, time in self.polled.copy().items():
            if now - time > _POLL_LASTS:
                self.polled.pop(wait, None)
        return list(self.polled.copy())

    def _describe(self, call: WorkerCall) -> WaitingCall:
        if (thread := self._calls.thread_of(call)) is None:
            return WaitingCall(self._local.id_of(call), call.method)
        return WaitingCall(self._local.id_of(call), call.method, thread="needs" if thread.work else "has")

    def _is_loop_blocked(self, now: float) -> bool:
        if (pinged := self._pinged) is None:
            self._pinged = pinged = now
            with contextlib.suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(setattr, self, "_pinged", None)
        return now - pinged >= _COUNTS_AFTER

"""The target's own health check."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from typing import NoReturn

from aiokt_pod.worker.methods import TargetMethods
from aiokt_pod.worker.starting import describe
from aiokt_pod.worker.threads import Threads

INTERVAL = 5.0
_TIMEOUT = 30.0


class Health:
    def __init__(self, check: TargetMethods) -> None:
        self.check = check
        self._thread = Threads(1)  # its own, so that it never waits behind calls
        self._began = math.inf

    async def check_first(self, main_thread: Threads | None) -> None:
        """A check that passes only on the thread where calls run takes turns with them from now on."""
        try:
            return await self._run()
        except Exception:
            if main_thread is None:
                raise
        self._thread.close()
        self._thread = main_thread
        await self._run()

    def _begin(self) -> object:
        self._began = time.monotonic()
        return self.check.function()

    async def _run(self) -> None:
        self._began = math.inf
        outcome = self._begin() if self.check.is_async else await self._thread.run(self._begin)
        if inspect.isawaitable(outcome):
            await outcome

    async def watch(self, report: Callable[[str | None], None]) -> NoReturn:
        """Report why each check failed, or None. One that hangs fails again at every interval."""
        while True:
            await asyncio.sleep(INTERVAL)
            verdict = asyncio.create_task(self._verdict())
            try:
                while not (await asyncio.wait([verdict], timeout=INTERVAL))[0]:
                    if time.monotonic() - self._began > _TIMEOUT - 1:  # it begins a moment after this wait
                        report(f"The health check has not returned for over {_TIMEOUT:g} seconds")
            finally:
                verdict.cancel()
            report(verdict.result())

    async def _verdict(self) -> str | None:
        try:
            await self._run()
        except BaseException as error:
            return f"The health check failed: {describe(error):.1000}"
        return None

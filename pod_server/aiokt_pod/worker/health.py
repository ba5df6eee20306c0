"""The target's own health check."""

import asyncio
import inspect
from collections.abc import Callable
from typing import NoReturn

from aiokt_pod.worker.methods import TargetMethods
from aiokt_pod.worker.starting import describe
from aiokt_pod.worker.threads import Threads

INTERVAL = 5.0
_TIMEOUT = 30.0


class Health:
    def __init__(self, check: TargetMethods) -> None:
        self._check = check
        self._thread = Threads(1)  # its own, so that it never waits behind calls

    async def check(self) -> None:
        function = self._check.function
        outcome = function() if self._check.is_async else await self._thread.run(function)
        if inspect.isawaitable(outcome):
            await outcome

    async def watch(self, report: Callable[[str | None], None]) -> NoReturn:
        """Report why each check failed, or None. One that hangs fails again at every interval."""
        while True:
            await asyncio.sleep(INTERVAL)
            verdict = asyncio.create_task(self._verdict())
            try:
                timeout = _TIMEOUT
                while not (await asyncio.wait([verdict], timeout=timeout))[0]:
                    report(f"The health check has not returned for over {_TIMEOUT:g} seconds")
                    timeout = INTERVAL
            finally:
                verdict.cancel()
            report(verdict.result())

    async def _verdict(self) -> str | None:
        try:
            await self.check()
        except BaseException as error:
            return f"The health check failed: {describe(error):.1000}"
        return None

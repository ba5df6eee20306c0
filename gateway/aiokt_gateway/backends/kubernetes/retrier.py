"""Work that needs the API server, tried in the background until it succeeds."""

import asyncio
import itertools
import logging
from contextlib import suppress

from aiokt.wire.backoff import backoff
from aiokt_gateway.backends.kubernetes.api import FAILURES
from aiokt_gateway.tasks import Tasks, Work

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0


class Retrier:
    def __init__(self, tasks: Tasks, aim: str, work: Work) -> None:
        """`aim` follows "Cannot" in the log."""
        self.error: Exception | None = None  # why the last attempt failed
        self._aim = aim
        self._work = work
        self._wanted = asyncio.Event()
        self._next_attempt = asyncio.Event()
        self.task = tasks.keep_running(
            f"the attempt to {aim}", self._run, on_end=lambda: self._next_attempt.set()
        )

    async def try_now(self) -> None:
        """Wait for success, or for the end of an attempt that begins after this call. Callers share one."""
        self._wanted.set()
        await self._next_attempt.wait()

    async def _run(self) -> None:
        for failures in itertools.count(1):
            attempt, self._next_attempt = self._next_attempt, asyncio.Event()
            self._wanted.clear()
            try:
                await self._work()
                return
            except FAILURES as error:
                if str(error) != str(self.error):
                    logger.warning("Cannot %s, and will go on trying: %s", self._aim, error)
                self.error = error
            finally:
                attempt.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE)):
                    await self._wanted.wait()

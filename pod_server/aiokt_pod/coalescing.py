"""Many requests for one action, turned into a few runs of it."""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable


class Coalescer:
    """Runs the action on this loop after each request: at once, or `interval` after its last run."""

    def __init__(self, action: Callable[[], None], interval: float) -> None:
        self._action = action
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()  # not that of whichever call asks
        self._is_due = False
        self._ran_at = -math.inf

    def request(self) -> None:
        """From any thread. It takes no lock, since two that race cause only one run more."""
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._schedule, context=self._context)

    def _schedule(self) -> None:
        if (wait := self._ran_at + self._interval - self._loop.time()) > 0:
            self._loop.call_later(wait, self._run)
        else:
            self._run()

    def _run(self) -> None:
        self._is_due, self._ran_at = False, self._loop.time()
        self._action()

"""Lending the main thread to calls, so that they run where their target was imported and constructed."""

import asyncio
import atexit
import contextlib
import os
import threading
import traceback
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from aiokt_pod.worker.threads import Threads

_RETURN_TIMEOUT = 1.0


class MainThread:
    """Runs the loop, except while it is lent: another thread then does."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lent: asyncio.Future[Threads] = loop.create_future()
        self._free: asyncio.Future[None] = loop.create_future()
        self._back: asyncio.Future[None] = loop.create_future()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        task.add_done_callback(_exit_if_a_call_runs_on)
        turns: list[asyncio.Future[Any]] = [task, self._lent]
        self._loop.run_until_complete(asyncio.wait(turns, return_when=asyncio.FIRST_COMPLETED))
        if self._lent.done():
            self._take_calls(self._lent.result())
            self._back.set_result(None)
        self._loop.run_until_complete(task)

    @contextlib.asynccontextmanager
    async def lent(self) -> AsyncIterator[Threads]:
        """After the block the loop is on the main thread again, unless an abandoned call holds that."""
        threads = Threads(0)
        self._lent.set_result(threads)
        try:
            yield threads
        finally:
            threads.close()
            await asyncio.wait([self._back], timeout=_RETURN_TIMEOUT if threads.is_busy else None)

    def _take_calls(self, threads: Threads) -> None:
        asyncio.set_event_loop(asyncio.new_event_loop())  # for a call to run, as a program may
        keeper = threading.Thread(target=self._keep_loop_running, name="aiokt-loop", daemon=True)
        keeper.start()
        threads.work()
        self._loop.call_soon_threadsafe(self._free.set_result, None)
        keeper.join()
        asyncio.set_event_loop(self._loop)

    def _keep_loop_running(self) -> None:
        try:
            asyncio.set_event_loop(self._loop)
            self._loop.run_until_complete(self._free)
        except BaseException:  # SystemExit from a task of the user's, say
            traceback.print_exc()
            os._exit(1)


def _exit_if_a_call_runs_on(_: object) -> None:
    """Python's own exit would have to wait for the main thread."""
    if threading.current_thread() is not threading.main_thread():
        atexit._run_exitfuncs()
        os._exit(0)

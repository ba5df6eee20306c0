"""Threads for sync targets. Unlike an executor's, the jobs that end together wake the loop once."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _Job:
    __slots__ = ("done", "error", "value", "waiter", "work")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        # Whoever empties this list first decides: a thread runs the job, the loop withdraws it.
        self.work = [(contextvars.copy_context(), function, arguments)]
        self.waiter: asyncio.Future[None]
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None

    def withdraw(self) -> bool:
        try:
            self.work.pop()
        except IndexError:
            return False
        return True

    def run(self) -> bool:
        try:
            context, function, arguments = self.work.pop()
        except IndexError:
            return False
        try:
            self.value = context.run(function, *arguments)
        except BaseException as error:
            self.error = error
        return True


class Threads:
    def __init__(self, limit: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._started = 0
        self._open = 0
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._finished: deque[_Job] = deque()
        self._wake_due = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """If this is cancelled, a job that has not begun never does, and one that has is waited for."""
        if self._started <= self._open and self._started < self._limit:
            threading.Thread(target=self._work, name=f"aiokt-call-{self._started}", daemon=True).start()
            self._started += 1
        job = _Job(function, arguments)
        self._open += 1
        self._queue.put(job)
        cancelled = False
        while not job.done:
            job.waiter = self._loop.create_future()
            try:
                await job.waiter
            except asyncio.CancelledError:
                cancelled = True
                if job.withdraw():
                    break
        self._open -= 1
        if cancelled:
            raise asyncio.CancelledError
        if job.error is not None:
            try:
                raise job.error
            finally:
                job.error = None  # its traceback holds this frame, and the target's variables
        value: T = job.value
        return value

    def _work(self) -> None:
        while True:
            self._run_one(self._queue.get())

    def _run_one(self, job: _Job) -> None:
        if job.run():
            self._finished.append(job)
            if not self._wake_due:
                self._wake_due = True
                self._loop.call_soon_threadsafe(self._wake_waiters)

    def _wake_waiters(self) -> None:
        self._wake_due = False
        while self._finished:
            job = self._finished.popleft()
            job.done = True
            if not job.waiter.done():
                job.waiter.set_result(None)

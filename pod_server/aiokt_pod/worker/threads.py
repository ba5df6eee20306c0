"""Threads for sync targets. Unlike an executor's, the jobs that end together wake the loop once."""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Container
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
NAME_PREFIX = "aiokt-call-"

# Called on the loop with the job's arguments, and its value or its error.
OnDone = Callable[[tuple[Any, ...], Any, BaseException | None], None]


class ThreadWork:
    __slots__ = ("_threads", "on_done", "work")

    def __init__(self, threads: "Threads", work: tuple[Any, ...], on_done: OnDone) -> None:
        self._threads = threads
        # Whoever empties this list first decides: a thread runs the job, the loop withdraws it.
        self.work = [work]
        self.on_done = on_done

    def cancel(self) -> bool:
        """A job that has not begun never does, and ends with CancelledError. One that has runs on: False."""
        try:
            _, _, arguments = self.work.pop()
        except IndexError:
            return False
        self._threads.report(self, arguments, None, asyncio.CancelledError())
        return True


class Threads:
    """With a limit of 0, it starts none, and one thread of the owner's must call `work`."""

    def __init__(self, limit: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._started = 0
        self._open = 0
        self._queue: SimpleQueue[ThreadWork | None] = SimpleQueue()
        self._finished: deque[tuple[ThreadWork, tuple[Any, ...], Any, BaseException | None]] = deque()
        self._wake_due = False
        self.awaited: dict[object, ThreadWork] = {}  # by the task that is in `run`

    @property
    def is_busy(self) -> bool:
        return self._open > 0

    def start(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        on_done: OnDone,
        context: contextvars.Context,
    ) -> ThreadWork:
        job = ThreadWork(self, (context, function, arguments), on_done)
        self._open += 1
        if self._started < self._open and self._started < self._limit:
            try:
                threading.Thread(target=self.work, name=f"{NAME_PREFIX}{self._started}", daemon=True).start()
            except RuntimeError as error:  # the system allows no more
                job.work.clear()
                self.report(job, arguments, None, error)
                return job
            self._started += 1
        self._queue.put(job)
        return job

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """If this is cancelled, a job that has not begun never does, and one that has is waited for."""
        outcome: list[Any] = []
        done = asyncio.Event()

        def on_done(_: object, value: T, error: BaseException | None) -> None:
            outcome.extend((value, error))
            done.set()

        job, cancelled = self.start(function, arguments, on_done, contextvars.copy_context()), False
        self.awaited[task := asyncio.current_task()] = job
        while not outcome:
            try:
                await done.wait()
            except asyncio.CancelledError:
                cancelled = True
                job.cancel()
        del self.awaited[task]
        if cancelled:
            raise asyncio.CancelledError
        if outcome[1] is not None:
            raise outcome.pop()  # not kept: its traceback holds this frame, and the target's variables
        value: T = outcome[0]
        return value

    def put_first(self, jobs: Container[object]) -> None:
        """Move these ahead of the others that wait for a thread."""
        queued = []
        with contextlib.suppress(Empty):
            while True:
                queued.append(self._queue.get_nowait())
        for job in sorted(queued, key=lambda job: job is None or job not in jobs):
            self._queue.put(job)

    def close(self) -> None:
        """Each thread ends once the jobs that are queued have been taken."""
        for _ in range(self._started if self._limit else 1):
            self._queue.put(None)
        self._started = 0

    def work(self) -> None:
        while self._run_one(self._queue.get()):  # in one expression, so that an idle thread holds no job
            pass

    def _run_one(self, job: ThreadWork | None) -> bool:
        """Whether the thread goes on."""
        if job is None:
            return False
        try:
            context, function, arguments = job.work.pop()
        except IndexError:
            return True
        try:
            self.report(job, arguments, context.run(function, *arguments), None)
        except BaseException as error:
            self.report(job, arguments, None, error)
        return True

    def report(
        self, job: ThreadWork, arguments: tuple[Any, ...], value: Any, error: BaseException | None
    ) -> None:
        self._finished.append((job, arguments, value, error))
        if not self._wake_due:
            self._wake_due = True
            try:
                self._loop.call_soon_threadsafe(self._deliver)
            except RuntimeError:  # the job has outlived the loop
                self._finished.clear()

    def _deliver(self) -> None:
        self._wake_due = False
        while self._finished:
            job, arguments, value, error = self._finished.popleft()
            self._open -= 1
            job.on_done(arguments, value, error)

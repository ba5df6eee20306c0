"""Background work, in anyio's task groups, with a rule for what a crash leads to.

Cancellation is level-triggered: once a task is cancelled, so is every `await` in it that is not shielded.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import Error
from aiokt.wire.protocol.endpoints import ignore

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[], Awaitable[object]]

CRASH_LIMIT = 5  # in a row, of a vital loop
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
_STEADY = 60.0  # a loop that ran this long before it crashed had recovered from the crash before


class VitalLoopFailed(Error):
    """The gateway cannot do its job. It exits, so that another is started and adopts its pods."""


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A group whose tasks last as long as the block. A lone error is raised as itself."""
    try:
        async with anyio.create_task_group() as group:
            yield group
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """The first error cancels the rest, and is raised as itself."""
    waiting = deque(items)
    errors: list[Exception] = []

    async def take_turns() -> None:
        try:
            while waiting:
                await work(waiting.popleft())
        except Exception as error:
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for _ in range(min(at_once, len(waiting))):
            group.start_soon(take_turns)
    if errors:
        raise errors[0]


class BackgroundTask:
    def __init__(self) -> None:
        self.completed = False  # neither cancelled nor crashed
        self.error: Exception | None = None
        self.scope = anyio.CancelScope()
        self.ended = asyncio.Event()

    def cancel(self) -> None:
        self.scope.cancel()

    async def wait(self) -> None:
        """Until it has ended, in whatever way. To stop waiting does not stop the task."""
        await self.ended.wait()


class Tasks:
    """One owner's share of a task group. Unlike a group, it is made and closed from any task or callback."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._running: set[BackgroundTask] = set()
        self._closed = False

    def child(self) -> "Tasks":
        """For an owner that closes its own tasks."""
        return Tasks(self._group)

    def start(self, name: str, work: Work, *, on_end: Callable[[], None] = ignore) -> BackgroundTask:
        """Do `work` once. A crash is logged and stops nothing else. `on_end` follows however it ends."""
        task = BackgroundTask()
        if self._closed:
            task.cancel()
        self._group.start_soon(self._run, task, name, work, on_end, name=name)
        self._running.add(task)
        return task

    def keep_running(
        self, name: str, loop: Work, *, vital: bool = False, on_end: Callable[[], None] = ignore
    ) -> BackgroundTask:
        """Run `loop` until it returns, and again after each crash.

        A `vital` one that keeps crashing fails the whole group. No loop of a single service is vital.
        """
        return self.start(name, partial(_restart_after_crashes, name, loop, vital), on_end=on_end)

    async def aclose(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        with anyio.CancelScope(shield=True):
            while self._running:
                await next(iter(self._running)).wait()

    async def _run(self, task: BackgroundTask, name: str, work: Work, on_end: Callable[[], None]) -> None:
        try:
            with task.scope:
                if not task.scope.cancel_called:
                    task.error = await _crash_of(name, work)
                    task.completed = task.error is None
        finally:
            self._running.discard(task)
            task.ended.set()
            try:
                on_end()
            except Exception:  # one owner's fault must not fail the group
                logger.exception("%s crashed as it ended", name)


async def _restart_after_crashes(name: str, loop: Work, vital: bool) -> None:
    crashes = 0
    while True:
        began = time.monotonic()
        if (error := await _crash_of(name, loop)) is None:
            return
        crashes = crashes + 1 if time.monotonic() - began < _STEADY else 1
        if vital and crashes >= CRASH_LIMIT:
            raise VitalLoopFailed(
                f"{name} crashed {crashes} times in a row, last with {error!r}. "
                "The pods are left running: start the gateway again, and it adopts them"
            )
        await asyncio.sleep(backoff(crashes, _FIRST_PAUSE, _LONGEST_PAUSE))


async def _crash_of(name: str, work: Work) -> Exception | None:
    try:
        await work()
    except VitalLoopFailed:
        raise
    except (Exception, asyncio.CancelledError) as error:
        # To await a future that another has cancelled is a crash too. Let through, it would cancel the group.
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
            raise
        logger.exception("%s crashed", name)
        return error if isinstance(error, Exception) else Error(f"what {name} waited for was cancelled")
    return None

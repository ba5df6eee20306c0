"""Owning tasks with anyio. It is slow to import, so a coroutine's module imports this off the loop."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
from anyio.abc import TaskGroup


def load_backend() -> None:
    """Have anyio import now what it would import on the loop, at its first use. Blocks."""
    with contextlib.suppress(RuntimeError):  # a loop runs here: at exit, Python starts no more threads
        contextvars.Context().run(anyio.run, anyio.sleep, 0)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first error as it is, since callers catch errors by their class."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        first = group.exceptions[0]
    else:
        return
    raise first


class StandaloneTask(asyncio.Task[None]):
    """For work that belongs to an object, and so has no block that a task group could span.

    `on_end` hears why it ends: its error, or None. When it is stopped, that is at once.
    """

    def __init__(
        self, work: Callable[[], Awaitable[None]], on_end: Callable[[Exception | None], None], name: str
    ) -> None:
        self._on_end: Callable[[Exception | None], None] | None = on_end
        self._scope: anyio.CancelScope | None = None  # anyio may refuse to make one outside a task
        self._is_stopped = False
        super().__init__(self._run(work), name=name, context=contextvars.Context())
        # Not in `cancel`, through which every timeout inside the work comes too.
        self.add_done_callback(lambda _: self._tell(None))

    def stop(self) -> None:
        self._tell(None)
        self._is_stopped = True
        if self._scope is not None:
            self._scope.cancel()

    def abandon(self) -> None:
        """Its loop closed without cancelling it. Let go of all that the work holds."""
        self._on_end = None
        if (coroutine := self.get_coro()) is not None:
            with contextlib.suppress(RuntimeError, ValueError):
                coroutine.close()

    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                try:
                    if not self._is_stopped:
                        await work()
                except GeneratorExit:
                    self._on_end = None  # no loop runs it any more, so leaving the scope fails
                    raise
        except Exception as error:
            self._tell(error)

    def _tell(self, error: Exception | None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(error)

    def __del__(self) -> None:
        """The user never made this task, so a loop that closes without cancelling it earns no warning."""

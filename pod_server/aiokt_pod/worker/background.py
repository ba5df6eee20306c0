"""Owners for a worker's tasks, so that none fails unnoticed."""

import asyncio
import contextlib
import os
import sys
import traceback
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, NoReturn


def end_worker(why: str, code: int = 1) -> NoReturn:
    """At once, whatever the user's code is doing. The pod server starts another."""
    try:
        print(why, file=sys.stderr, flush=True)
    finally:
        os._exit(code)


@contextlib.contextmanager
def essential(title: str, work: Coroutine[Any, Any, NoReturn]) -> Iterator[None]:
    """Run `work` for as long as the block does. If it ends sooner, so does the worker."""

    def on_end(task: asyncio.Task[NoReturn]) -> None:
        error = None if task.cancelled() else task.exception()
        end_worker(f"{title} stopped.\n{''.join(traceback.format_exception(error)) if error else ''}".strip())

    task = asyncio.create_task(work)
    task.add_done_callback(on_end)
    try:
        yield
    finally:
        task.remove_done_callback(on_end)
        task.cancel()


@contextlib.asynccontextmanager
async def beside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` until the block ends. An error in either stops both, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work)
            yield
            task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None

"""The blocking API: the same coroutines, run on one background loop while the caller's thread waits."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_END: Any = object()


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


class _Threads(ThreadPoolExecutor):
    """Works in place once Python starts no more threads, so that `atexit` handlers can make calls."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future: Future[T] = Future()
            _settle(future, functools.partial(function, *args, **kwargs))
            return future


class _Background:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_default_executor(_Threads(thread_name_prefix="aiokt"))
        self._closing: set[asyncio.Task[None]] = set()
        self.thread = threading.Thread(target=self._serve, name="aiokt", daemon=True)
        self.thread.start()

    def start_closing(self, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """On the loop, which holds tasks only weakly, and prints the error of one that no one awaits."""
        self._closing.add(task := self.loop.create_task(close()))
        task.add_done_callback(self._closing.discard)

    def _serve(self) -> None:
        while True:
            # The task that raised one of these keeps it for its own caller.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


# By process id. A forked child leaves its parent's loop alone, since the two share one poller.
_backgrounds: dict[int, _Background] = {}
_locks: dict[int, threading.Lock] = {}


def _background() -> _Background:
    if (pid := os.getpid()) not in _backgrounds:
        with _locks.setdefault(pid, threading.Lock()):
            if pid not in _backgrounds:
                _backgrounds[pid] = _Background()
    return _backgrounds[pid]


def background_loop() -> asyncio.AbstractEventLoop:
    return _background().loop


def is_background(loop: asyncio.AbstractEventLoop) -> bool:
    return any(background.loop is loop for background in _backgrounds.values())


class Waiter:
    """A thread that waits for the background loop, and meanwhile runs what must not run there."""

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        background = _background()
        if threading.current_thread() is background.thread:
            coroutine.close()
            raise RuntimeError("aiokt's own event loop cannot wait for a blocking call; pass async_=True")
        loop = background.loop
        tasks: list[asyncio.Task[T]] = []

        def start() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(lambda _: self._errands.put(None))

        try:
            loop.call_soon_threadsafe(start)
            while not (tasks and tasks[0].done()):
                if errand := self._errands.get():
                    errand()
        except BaseException:  # Ctrl-C
            loop.call_soon_threadsafe(lambda: tasks and tasks[0].cancel())
            raise
        return tasks[0].result()

    def iterate(self, items: AsyncIterable[T]) -> Generator[T, None, None]:
        iterator = aiter(items)
        try:
            while (item := self.run(_wait_for(anext(iterator, _END)))) is not _END:
                yield item
        except GeneratorExit:
            # Garbage collection may bring us here in any thread, so this must not wait.
            if close := getattr(iterator, "aclose", None):
                background = _background()
                background.loop.call_soon_threadsafe(background.start_closing, close)
            raise

    def ask(self, function: Callable[[], T]) -> Awaitable[T]:
        """From the background loop: have the waiting thread call `function`."""
        future: Future[T] = Future()
        self._errands.put(functools.partial(_settle, future, function))
        return asyncio.wrap_future(future)


async def _wait_for(awaitable: Awaitable[T]) -> T:
    return await awaitable


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` with this thread's context variables. Ctrl-C cancels it."""
    return Waiter().run(coroutine)


def iterate(items: AsyncIterable[T]) -> Generator[T, None, None]:
    return Waiter().iterate(items)

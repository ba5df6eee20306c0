"""Targets that return or raise what few do."""

import asyncio
import contextlib
import sys
import threading


class _Later:
    def __await__(self):
        return asyncio.sleep(0, 3).__await__()


class Odd:
    async def task(self):
        return asyncio.create_task(asyncio.sleep(0, 1))

    async def future(self):
        future = asyncio.get_running_loop().create_future()
        future.set_result(2)
        return future

    def awaitable(self):
        return _Later()

    def nested(self):
        return asyncio.sleep(0, asyncio.sleep(0, 4))

    def thread_state(self):
        state = threading.local()
        state.value = 5

        def items():
            yield getattr(state, "value", None)

        return items()

    def exits(self):
        sys.exit(3)

    def stops(self):
        raise StopIteration

    async def cancels(self):
        raise asyncio.CancelledError

    async def ignores_its_timeout(self):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise ValueError

    def size(self, data):
        return len(data)


class CannotEnter(contextlib.AbstractContextManager):
    def __enter__(self):
        sys.exit(3)

    def __exit__(self, *_): ...

    def work(self): ...

"""What a call to a generator gives: its items as they come, to iterate or to enter."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Protocol, Self, TypeVar

from aiokt._blocking import run

T = TypeVar("T", covariant=True)


class ItemSource(Protocol):
    async def take(self) -> Any: ...
    def close(self) -> None: ...
    def close_soon(self) -> None: ...


class Stream(Generic[T]):
    """The call is made when this is first iterated, entered or awaited. Dropping it closes it."""

    def __init__(self, call: Callable[[], Awaitable[Any]] | None) -> None:
        self._call = call
        self._items: ItemSource | None = None
        self._closed = False
        self._admitting = asyncio.Lock()

    @classmethod
    def of(cls, items: ItemSource) -> "Stream[Any]":
        stream = cls(None)
        stream._items = items
        return stream

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        async with self._admitting:
            call, self._call = self._call, None
            if call is not None and not self._closed:
                answer = await call()
                if not isinstance(answer, Stream):
                    raise TypeError(
                        "the target was redeployed and is no longer a generator; look it up again"
                    )
                self._items, answer._items = answer._items, None
                if self._closed:
                    self._close()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._items is None:
            await self.__aenter__()
        if self._items is None:
            raise StopAsyncIteration
        try:
            item: T = await self._items.take()
        except BaseException:
            self._close()
            raise
        return item

    def __iter__(self) -> None:
        raise TypeError("this handle is an awaitable one: use `async for`, or pass async_=False")

    async def aclose(self) -> None:
        self._close()

    def _close(self) -> None:
        items, self._items, self._closed = self._items, None, True
        if items is not None:
            items.close()

    def __del__(self) -> None:
        if self._items is not None:
            self._items.close_soon()


class BlockingStream(Generic[T]):
    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    def __enter__(self) -> Self:
        run(self._stream.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        run(self._stream.aclose())

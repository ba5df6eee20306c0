"""A map's inputs, read lazily from sync and async iterables side by side, until the shortest ends."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sized
from typing import Any

Row = tuple[Any, ...]
Ask = Callable[[Callable[[], Any]], Awaitable[Any]]  # calls a function in the thread that may block

_SLICE = 0.005  # seconds spent reading before the calls that are ready get their turn
_END = object()


class Inputs:
    def __init__(self, iterables: tuple[Iterable[Any] | AsyncIterable[Any], ...]) -> None:
        if not iterables:
            raise TypeError("map needs at least one iterable of inputs")
        self.total: int | None = None
        with contextlib.suppress(TypeError, OverflowError):
            if len(sized := [each for each in iterables if isinstance(each, Sized)]) == len(iterables):
                self.total = min(map(len, sized))
        self._iterators = [
            aiter(each) if isinstance(each, AsyncIterable) else iter(each) for each in iterables
        ]
        plain = [each for each in self._iterators if not isinstance(each, AsyncIterator)]
        self._rows = zip(*plain, strict=False) if len(plain) == len(iterables) else None
        self._error: Exception | None = None

    async def read(self, most: int, ask: Ask | None) -> list[Row]:
        """Up to `most` rows, and none only at the end."""
        if self._error is not None:
            raise self._error
        if self._rows is None:
            return await self._read_one(ask or _in_place)
        rows: list[Row] = await (ask or _in_place)(functools.partial(self._read_slice, self._rows, most))
        return rows

    def _read_slice(self, source: Iterator[Row], most: int) -> list[Row]:
        rows, until = [], time.monotonic() + _SLICE
        try:
            for row in source:
                rows.append(row)
                if len(rows) == most or time.monotonic() > until:
                    break
        except Exception as error:
            if not rows:
                raise
            self._error = error  # the rows before it still count
        return rows

    async def _read_one(self, ask: Ask) -> list[Row]:
        row = []
        for iterator in self._iterators:
            if isinstance(iterator, AsyncIterator):
                row.append(await anext(iterator, _END))
            else:
                row.append(await ask(functools.partial(next, iterator, _END)))
            if row[-1] is _END:
                return []
        return [tuple(row)]


async def _in_place(function: Callable[[], Any]) -> Any:
    await asyncio.sleep(0)
    return function()

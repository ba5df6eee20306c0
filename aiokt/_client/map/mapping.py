"""`map` and `starmap`: many calls over lazy inputs, in memory that does not grow with their number."""

import asyncio
import contextlib
import functools
import importlib
import reprlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

from aiokt._blocking import Waiter
from aiokt._client.map.inputs import Ask, Inputs, Row
from aiokt._client.options import whole_number
from aiokt.wire.codecs.parts import size_of

if TYPE_CHECKING:
    from aiokt._client.calls.call import Sent

T = TypeVar("T", covariant=True)
Send = Callable[[Row], "Sent"]
Outcome = tuple[int, Row, Any, BaseException | None]  # index, inputs, result, error

# How far, in multiples of `concurrency`, the inputs may run ahead of the reader of the results.
_WINDOW = 4
_WINDOW_BYTES = 128 * 1024**2  # of inputs and results that the reader is not done with
_LEAST_WINDOW = 16  # inputs, however large they are


class MapOptions(TypedDict, total=False):
    concurrency: int
    ordered: bool
    return_exceptions: bool
    with_inputs: bool
    progress: bool
    retries: int | None


@dataclass(frozen=True)
class MapSettings:
    concurrency: int = 1000
    least_window: int = _LEAST_WINDOW
    ordered: bool = True
    return_exceptions: bool = False
    with_inputs: bool = False
    progress: bool = False
    retries: int | None = None

    def __post_init__(self) -> None:
        whole_number("concurrency", self.concurrency, least=1)

    @classmethod
    def of(cls, options: MapOptions) -> "MapSettings":
        """Whoever says how many calls are to be open gets as many, whatever they hold."""
        settings = cls(**options)
        return (
            replace(settings, least_window=_WINDOW * settings.concurrency)
            if "concurrency" in options
            else settings
        )


class Map(Generic[T]):
    """Iterate for the results as they come, or await for a list. Nothing runs until then."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[Send]],
        iterables: tuple[Iterable[Any] | AsyncIterable[Any], ...],
        spread: bool,
        settings: MapSettings,
        title: str,
    ) -> None:
        self._prepare = prepare
        self._inputs = Inputs(iterables)
        self._spread = spread
        self._settings = settings
        self._title = title
        self._used = False

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._collect().__await__()

    async def __aiter__(self) -> AsyncGenerator[T, None]:
        async with contextlib.aclosing(self._batches(self._settings.ordered)) as batches:
            async for batch in batches:
                for outcome in batch:
                    yield self._result(outcome)

    def __iter__(self) -> None:
        raise TypeError("this handle is an awaitable one: use `async for` or `await` on its map")

    def _blocking(self) -> Generator[T, None, None]:
        # The caller's own thread reads the inputs: they may block, be bound to it, or make calls.
        waiter = Waiter()
        with contextlib.closing(waiter.iterate(self._batches(self._settings.ordered, waiter.ask))) as batches:
            for batch in batches:
                yield from map(self._result, batch)

    async def _collect(self) -> list[T]:
        # Every result is kept anyway, so none has to wait for a slow one before it.
        results: dict[int, T] = {}
        async with contextlib.aclosing(self._batches(False)) as batches:
            async for batch in batches:
                for outcome in batch:
                    results[outcome[0]] = self._result(outcome)
        return [results[index] for index in (range(len(results)) if self._settings.ordered else results)]

    def _result(self, outcome: Outcome) -> Any:
        index, row, result, error = outcome
        given = row[0] if len(row) == 1 else row
        if error is not None:
            with contextlib.suppress(AttributeError, TypeError):  # its class may be frozen
                error.add_note(f"This was input {index} of the map: {reprlib.repr(given)}")
            if not self._settings.return_exceptions or not isinstance(error, Exception):
                raise error
            result = error
        return (given, result) if self._settings.with_inputs else result

    async def _batches(self, ordered: bool, ask: Ask | None = None) -> AsyncGenerator[list[Outcome], None]:
        if self._used:
            raise RuntimeError("this map has run already; call map() again")
        self._used = True
        send = await self._prepare()
        run = _Run(functools.partial(_spread, send) if self._spread else send, self._settings, ordered)
        with contextlib.ExitStack() as stack:
            if self._settings.progress:
                module = await asyncio.to_thread(importlib.import_module, "aiokt._client.console.progress")
                stack.enter_context(module.showing(self._title, lambda: (*run.counts(), self._inputs.total)))
            run.start(self._inputs, ask)
            try:
                while batch := await run.take():
                    yield batch
            finally:
                run.cancel()


def _spread(send: Send, row: Row) -> "Sent":
    if not isinstance(row[0], Iterable):
        raise TypeError(f"each input of starmap must be a tuple of arguments, not {type(row[0]).__name__}")
    return send(tuple(row[0]))


class _Run:
    def __init__(self, send: Send, settings: MapSettings, ordered: bool) -> None:
        self._send = send
        self._settings = settings
        self._ordered = ordered
        self._started = self._finished = self._failed = 0
        self._released = 0  # outcomes that are ready for the reader, or with it
        self._read = 0
        self._lent: list[int] = []  # the indexes of the outcomes that are with the reader
        self._sizes: dict[int, int] = {}  # by index, until the reader is done with it
        self._bytes = 0  # their sum
        self._last_size = _WINDOW_BYTES  # of an input: the best guess at the next one's
        self._early: dict[int, Outcome] = {}
        self._ready: deque[Outcome] = deque()
        self._fed = False
        self._input_error: BaseException | None = None
        self._room = asyncio.Event()
        self._news = asyncio.Event()
        self._open: dict[asyncio.Future[Any], tuple[int, Row, Sent]] = {}  # by answer, or else by task

    def start(self, inputs: Inputs, ask: Ask | None) -> None:
        # Not in a cancel scope: none can span the reader's `yield`, and one would also cancel
        # whatever the user's generator awaits as it cleans up.
        self._feeder = asyncio.create_task(self._feed(inputs, ask), name="aiokt map")

    def cancel(self) -> None:
        self._feeder.cancel()
        abandoned, self._open = self._open, {}
        for waited_on, (_, _, sent) in abandoned.items():
            waited_on.cancel()
            sent.cancel()

    def counts(self) -> tuple[int, int]:
        return self._finished, self._failed

    async def _feed(self, inputs: Inputs, ask: Ask | None) -> None:
        try:
            while self._settings.return_exceptions or not self._failed:
                if (room := self._count_room()) <= 0:
                    self._room.clear()
                    await self._room.wait()
                elif rows := await inputs.read(room, ask):
                    for row in rows:
                        self._start(row)
                else:
                    break
        except (Exception, asyncio.CancelledError) as error:  # inputs that are cancelled have not ended
            self._input_error = error
        finally:
            self._fed = True
            self._news.set()

    def _count_room(self) -> int:
        concurrency, unread = self._settings.concurrency, self._started - self._read
        by_size = max((_WINDOW_BYTES - self._bytes) // self._last_size, self._settings.least_window - unread)
        return min(concurrency + self._finished - self._started, _WINDOW * concurrency - unread, by_size)

    def _start(self, row: Row) -> None:
        index, self._started = self._started, self._started + 1
        try:
            sent = self._send(row)
        except Exception as error:
            self._settle((index, row, None, error))
        else:
            self._open[sent.answer] = index, row, sent
            self._sizes[index] = self._last_size = size = size_of(sent.body)
            self._bytes += size
            sent.answer.add_done_callback(self._on_done)

    def _on_done(self, done: "asyncio.Future[Any]") -> None:
        if (item := self._open.pop(done, None)) is None:
            if not done.cancelled():
                done.exception()  # no one is left to hear of it
            return
        index, row, sent = item
        if done is sent.answer and not sent.is_plain():
            task = asyncio.create_task(sent.carry_on())
            self._open[task] = item
            task.add_done_callback(self._on_done)
            return
        if done is sent.answer:
            self._sizes[index] += (size := size_of(done.result()))
            self._bytes += size
        try:
            self._settle((index, row, sent.result() if done is sent.answer else done.result(), None))
        except (Exception, asyncio.CancelledError) as error:
            self._settle((index, row, None, error))

    def _settle(self, outcome: Outcome) -> None:
        self._finished += 1
        self._failed += outcome[3] is not None
        self._early[outcome[0] if self._ordered else self._released] = outcome
        while self._released in self._early:
            self._ready.append(self._early.pop(self._released))
            self._released += 1
            self._news.set()
        self._room.set()

    async def take(self) -> list[Outcome]:
        """The next outcomes, or none at the end. Asking says that the last ones have been read."""
        self._read += len(self._lent)
        self._bytes -= sum(self._sizes.pop(index, 0) for index in self._lent)
        self._room.set()
        while not self._ready and not (self._fed and self._released == self._started):
            self._news.clear()
            await self._news.wait()
        if not self._ready and self._input_error is not None:
            raise self._input_error
        batch = [self._ready.popleft() for _ in range(min(len(self._ready), self._settings.concurrency))]
        self._lent = [outcome[0] for outcome in batch]
        return batch

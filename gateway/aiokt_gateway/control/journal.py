"""A service's recent log lines and events, and those who follow them."""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from aiokt.wire.status import Event, LogLine

T = TypeVar("T")

_LINES_PER_REPLICA = 5000
_CHARACTERS_PER_REPLICA = 1024 * 1024
_DEAD_REPLICAS = 20
_EVENTS = 50
_FEED_LIMIT = 20_000
_BATCH = 200


class Feed(Generic[T]):
    """What one follower has not read yet. One that falls far behind loses the oldest."""

    def __init__(self) -> None:
        self._items: deque[T] = deque(maxlen=_FEED_LIMIT)
        self._changed = asyncio.Event()
        self._ended = False

    def add(self, items: list[T]) -> None:
        self._items.extend(items)
        self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    def __aiter__(self) -> "Feed[T]":
        return self

    @property
    def pending(self) -> bool:
        return bool(self._items)

    async def wait(self) -> None:
        while not (self._items or self._ended):
            self._changed.clear()
            await self._changed.wait()

    async def __anext__(self) -> list[T]:
        await self.wait()
        if not self._items:
            raise StopAsyncIteration
        return [self._items.popleft() for _ in range(min(_BATCH, len(self._items)))]


class _Tail:
    def __init__(self) -> None:
        self.lines: deque[LogLine] = deque()
        self._characters = 0

    def extend(self, lines: list[LogLine]) -> None:
        self.lines.extend(lines)
        self._characters += sum(len(line.text) for line in lines)
        while len(self.lines) > _LINES_PER_REPLICA or self._characters > _CHARACTERS_PER_REPLICA:
            self._characters -= len(self.lines.popleft().text)


class Journal:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS)
        self._tails: dict[str, _Tail] = {}
        self._dead: deque[str] = deque()
        self._feeds: set[Feed[LogLine]] = set()

    def event(self, text: str) -> None:
        if not self.events or self.events[-1].text != text:
            self.events.append(Event(time.time(), text[:500]))

    def write(self, replica: str, lines: list[LogLine]) -> None:
        self._tails.setdefault(replica, _Tail()).extend(lines)
        if replica in self._dead:  # a gang's pod comes back under its old name
            self._dead.remove(replica)
        for feed in self._feeds:
            feed.add(lines)

    def bury(self, replica: str) -> None:
        """Keep a replica's last lines only until enough others have died."""
        self._dead.append(replica)
        if len(self._dead) > _DEAD_REPLICAS:
            self._tails.pop(self._dead.popleft(), None)

    def tail(self, count: int | None, replica: str | None) -> list[LogLine]:
        tails = [tail.lines for name, tail in self._tails.items() if replica in (None, name)]
        recent = [
            list(lines)[max(0, len(lines) - count) :] if count is not None else lines for lines in tails
        ]
        lines = list(heapq.merge(*recent, key=lambda line: line.time))
        return lines if count is None else lines[max(0, len(lines) - count) :]

    def knows(self, replica: str) -> bool:
        return replica in self._tails

    @contextlib.contextmanager
    def following(self) -> Iterator[Feed[LogLine]]:
        feed: Feed[LogLine] = Feed()
        self._feeds.add(feed)
        try:
            yield feed
        finally:
            self._feeds.discard(feed)

    def close(self) -> None:
        for feed in self._feeds:
            feed.end()


class JournalHandler(logging.Handler):
    """Keeps the gateway's own log, for `kt logs`."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        lines = [LogLine(text, "gateway", record.created) for text in self.format(record).splitlines()]
        self._loop.call_soon_threadsafe(self._journal.write, "gateway", lines)

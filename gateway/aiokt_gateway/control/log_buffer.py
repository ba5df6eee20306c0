"""A service's recent log lines and events, and those who follow them."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

from aiokt.wire.schema.status import Event, LogLine, dropped_lines

_LINES_PER_REPLICA = 5000
_CHARACTERS_PER_REPLICA = 1024 * 1024
_DEAD_REPLICAS = 20
_EVENTS = 50
_FEED_BYTES = 32 * 1024 * 1024
_LINE_COST = 128  # on top of its text
_BATCH = 200


class Feed:
    """What one follower has not read yet. One that falls far behind loses the oldest, and is told so."""

    def __init__(self, replica: str | None = None) -> None:
        self._replica = replica
        self._lines: deque[LogLine] = deque()
        self._size = 0
        self._dropped = 0
        self._changed = asyncio.Event()
        self._ended = False

    def add(self, replica: str, lines: list[LogLine]) -> None:
        if self._replica in (None, replica):
            self._lines.extend(lines)
            self._size += sum(len(line.text) + _LINE_COST for line in lines)
            while self._size > _FEED_BYTES:
                self._pop()
                self._dropped += 1
            self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    def __aiter__(self) -> "Feed":
        return self

    @property
    def pending(self) -> bool:
        return bool(self._lines)

    async def wait(self) -> None:
        while not (self._lines or self._ended):
            self._changed.clear()
            await self._changed.wait()

    async def __anext__(self) -> list[LogLine]:
        await self.wait()
        if not self._lines:
            raise StopAsyncIteration
        return self._take_batch()

    def take_all(self) -> list[list[LogLine]]:
        """The batches that are here now."""
        return [self._take_batch() for _ in range(0, len(self._lines), _BATCH)]

    def _take_batch(self) -> list[LogLine]:
        batch = [self._pop() for _ in range(min(_BATCH, len(self._lines)))]
        if dropped := self._dropped:
            self._dropped = 0
            batch.insert(0, LogLine(dropped_lines(dropped), batch[0].replica, batch[0].time))
        return batch

    def _pop(self) -> LogLine:
        line = self._lines.popleft()
        self._size -= len(line.text) + _LINE_COST
        return line


class _Tail:
    def __init__(self) -> None:
        self.lines: deque[LogLine] = deque()
        self._characters = 0

    def extend(self, lines: list[LogLine]) -> None:
        self.lines.extend(lines)
        self._characters += sum(len(line.text) for line in lines)
        while len(self.lines) > _LINES_PER_REPLICA or self._characters > _CHARACTERS_PER_REPLICA:
            self._characters -= len(self.lines.popleft().text)


async def _merged(tails: list[list[LogLine]], count: int | None) -> AsyncIterator[list[LogLine]]:
    """Many replicas have millions of lines between them, so the loop gets a turn after each batch."""
    if count is not None:
        tails = [lines[max(0, len(lines) - count) :] for lines in tails]
    surplus = 0 if count is None else max(0, sum(map(len, tails)) - count)
    lines = heapq.merge(*tails, key=lambda line: line.time)
    while batch := list(itertools.islice(lines, _BATCH)):
        if wanted := batch[surplus:]:
            yield wanted
        surplus = max(0, surplus - len(batch))
        await asyncio.sleep(0)


class LogBuffer:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS)
        self._tails: dict[str, _Tail] = {}
        self._dead: deque[str] = deque()
        self._feeds: set[Feed] = set()
        self._closed = False

    def event(self, text: str) -> None:
        if not self.events or self.events[-1].text != text:
            self.events.append(Event(time.time(), text[:500]))

    def write(self, replica: str, lines: list[LogLine]) -> None:
        self._tails.setdefault(replica, _Tail()).extend(lines)
        if replica in self._dead:  # a gang's pod comes back under its old name
            self._dead.remove(replica)
        for feed in self._feeds:
            feed.add(replica, lines)

    def bury(self, replica: str) -> None:
        """Keep a replica's last lines only until enough others have died."""
        if replica not in self._dead:
            self._dead.append(replica)
        if len(self._dead) > _DEAD_REPLICAS:
            self._tails.pop(self._dead.popleft(), None)

    def tail(self, count: int | None, replica: str | None) -> AsyncIterator[list[LogLine]]:
        """The last `count` of the lines that are here now, oldest first, in batches."""
        tails = [tail.lines for name, tail in self._tails.items() if replica in (None, name)]
        return _merged([list(lines) for lines in tails], count)

    def knows(self, replica: str) -> bool:
        return replica in self._tails

    @contextlib.contextmanager
    def following(self, replica: str | None = None) -> Iterator[Feed]:
        feed = Feed(replica)
        if self._closed:
            feed.end()
        self._feeds.add(feed)
        try:
            yield feed
        finally:
            self._feeds.discard(feed)

    def close(self) -> None:
        self._closed = True
        for feed in self._feeds:
            feed.end()


class LogBufferHandler(logging.Handler):
    """Keeps the gateway's own log, for `kt logs`."""

    def __init__(self, log_buffer: LogBuffer) -> None:
        super().__init__()
        self._log_buffer = log_buffer
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        lines = [LogLine(text, "gateway", record.created) for text in self.format(record).splitlines()]
        self._loop.call_soon_threadsafe(self._log_buffer.write, "gateway", lines)

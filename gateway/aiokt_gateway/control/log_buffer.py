"""A service's recent log lines and events, and those who follow them."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass

from aiokt.wire.schema.status import Event, LogLine, dropped_lines

_LINES_PER_REPLICA = 5000
_CHARACTERS_PER_REPLICA = 1024 * 1024
_DEAD_REPLICAS = 20
_SOURCES_PER_REPLICA = 20
_EVENTS = 50
_FEED_BYTES = 32 * 1024 * 1024
_LINE_COST = 128  # on top of its text
_BATCH = 200

Position = dict[str, int]  # by source: the number of the last line that a follower has


@dataclass(frozen=True)
class NumberedLine(LogLine):
    """A source is one run of one pod. Its lines have the same numbers under every gateway."""

    source: str = ""
    number: int = 0


def _gap_before(line: NumberedLine, missed: int) -> NumberedLine:
    text = dropped_lines(missed)
    return NumberedLine(text, line.replica, line.time, source=line.source, number=line.number - 1)


class Feed:
    """What one follower has not read yet. One that falls far behind loses the oldest, and is told so."""

    def __init__(self, replica: str | None = None, after: Position | None = None) -> None:
        self._replica = replica
        self._after = after
        self._caught_up: set[str] = set()  # the sources that have passed `after`
        self._lines: deque[NumberedLine] = deque()
        self._size = 0
        self._dropped = 0
        self._changed = asyncio.Event()
        self._ended = False

    def add(self, replica: str, lines: list[NumberedLine]) -> None:
        if self._replica in (None, replica):
            lines = lines if self._after is None else list(self._unread(lines, self._after))
            self._lines.extend(lines)
            self._size += sum(len(line.text) + _LINE_COST for line in lines)
            while self._size > _FEED_BYTES:
                self._pop()
                self._dropped += 1
            self._changed.set()

    def _unread(self, lines: list[NumberedLine], after: Position) -> Iterator[NumberedLine]:
        for line in lines:
            if line.source not in self._caught_up:
                if (missed := line.number - after.get(line.source, 0) - 1) < 0:
                    continue
                self._caught_up.add(line.source)
                if missed:
                    yield _gap_before(line, missed)
            yield line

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

    async def __anext__(self) -> list[NumberedLine]:
        await self.wait()
        if not self._lines:
            raise StopAsyncIteration
        return self._take_batch()

    def take_all(self) -> list[list[NumberedLine]]:
        """The batches that are here now."""
        return [self._take_batch() for _ in range(0, len(self._lines), _BATCH)]

    def _take_batch(self) -> list[NumberedLine]:
        batch = [self._pop() for _ in range(min(_BATCH, len(self._lines)))]
        if dropped := self._dropped:
            self._dropped = 0
            batch.insert(0, _gap_before(batch[0], dropped))
        return batch

    def _pop(self) -> NumberedLine:
        line = self._lines.popleft()
        self._size -= len(line.text) + _LINE_COST
        return line


class _Tail:
    def __init__(self) -> None:
        self.lines: deque[NumberedLine] = deque()
        self.position: Position = {}
        self._characters = 0
        self._source, self._next = secrets.token_hex(6), 1  # for what does not number its own lines

    def number_from(self, source: str, first: int) -> None:
        self._source, self._next = source, first

    def extend(self, lines: list[LogLine]) -> list[NumberedLine]:
        """Gives those that were not here yet."""
        source, known = self._source, self.position.get(self._source, 0)
        fresh = [
            NumberedLine(line.text, line.replica, line.time, line.rank, line.request_id, source, number)
            for number, line in enumerate(lines, self._next)
            if number > known
        ]
        self._next += len(lines)
        self.position[source] = max(known, self._next - 1)
        if len(self.position) > _SOURCES_PER_REPLICA:
            del self.position[next(iter(self.position))]
        self.lines.extend(fresh)
        self._characters += sum(len(line.text) for line in fresh)
        while len(self.lines) > _LINES_PER_REPLICA or self._characters > _CHARACTERS_PER_REPLICA:
            self._characters -= len(self.lines.popleft().text)
        return fresh


def rewind(position: Position, lines: Iterable[NumberedLine]) -> None:
    """Move `position` to before these lines."""
    for line in lines:
        position[line.source] = min(position.get(line.source, line.number), line.number - 1)


async def _merged(tails: list[list[NumberedLine]], count: int | None) -> AsyncIterator[list[NumberedLine]]:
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

    def number_from(self, replica: str, source: str, first: int) -> None:
        """Say what the replica's next line is. It may be here already."""
        self._tail_of(replica).number_from(source, first)

    def write(self, replica: str, lines: list[LogLine]) -> None:
        fresh = self._tail_of(replica).extend(lines)
        for feed in self._feeds:
            feed.add(replica, fresh)

    def _tail_of(self, replica: str) -> _Tail:
        if replica in self._dead:  # a gang's pod comes back under its old name
            self._dead.remove(replica)
        if replica not in self._tails:
            self._tails[replica] = _Tail()
        return self._tails[replica]

    def bury(self, replica: str) -> None:
        """Keep a replica's last lines only until enough others have died."""
        if replica not in self._dead:
            self._dead.append(replica)
        if len(self._dead) > _DEAD_REPLICAS:
            self._tails.pop(self._dead.popleft(), None)

    def tail(self, count: int | None, replica: str | None) -> AsyncIterator[list[NumberedLine]]:
        """The last `count` of the lines that are here now, oldest first, in batches."""
        tails = [tail.lines for name, tail in self._tails.items() if replica in (None, name)]
        return _merged([list(lines) for lines in tails], count)

    def position(self) -> Position:
        """That of a follower who has all the lines until now."""
        return {source: last for tail in self._tails.values() for source, last in tail.position.items()}

    def knows(self, replica: str) -> bool:
        return replica in self._tails

    @contextlib.contextmanager
    def following(self, replica: str | None = None, after: Position | None = None) -> Iterator[Feed]:
        """The lines from now on, or from `after`."""
        feed = Feed(replica, after)
        for name, tail in () if after is None else self._tails.items():
            feed.add(name, list(tail.lines))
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

"""Reading a log: what is kept of it, and then what comes. Both go on from a position, with each line once."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from aiokt.wire.codecs import plain
from aiokt.wire.schema.status import dropped_lines
from aiokt_gateway.store.log_runs import LineRun, LogQuery, LogSnapshot, Position
from aiokt_gateway.store.logs import LogStore

_FEED_BYTES = 32 * 1024 * 1024
_BATCH_BYTES = 64 * 1024  # and the rest of the last run
_POLL_EVERY = 0.5

Line = dict[str, Any]  # a dumped `LogLine`, with its `source` and `number`


def _matching(run: LineRun, query: LogQuery, after: int) -> list[Line]:
    if run.last <= after or not query.may_match(run):
        return []
    lines = []
    for number, (at, rank, request_id, text) in enumerate(plain.unpack(run.entries), run.first):
        if number > after and query.request_id in (None, request_id) and at >= (query.since or at):
            line = {"text": text, "replica": run.replica, "time": at, "source": run.source, "number": number}
            if rank is not None:
                line["rank"] = rank
            if request_id is not None:
                line["request_id"] = request_id
            lines.append(line)
    return lines


class _Place:
    """How far one reader has got. It is told of lines that it has missed, unless it wants one call's."""

    def __init__(self, query: LogQuery, position: Position) -> None:
        self._query = query
        self._position = dict(position)
        self._missed = 0

    def skip(self, run: LineRun) -> None:
        self._missed += max(0, run.last - self._last_before(run))
        self._pass(run)

    def read(self, run: LineRun) -> list[Line]:
        last = self._last_before(run)
        self._pass(run)
        if not (lines := _matching(run, self._query, last)):
            return []
        missed, self._missed = self._missed + max(0, run.first - last - 1), 0
        if missed and self._query.request_id is None:
            gap = {"text": dropped_lines(missed), "number": lines[0]["number"] - 1}
            lines.insert(0, {"replica": run.replica, "time": lines[0]["time"], "source": run.source} | gap)
        return lines

    def _last_before(self, run: LineRun) -> int:
        return self._position.get(run.source, 0 if self._query.since is None else run.first - 1)

    def _pass(self, run: LineRun) -> None:
        self._position[run.source] = max(run.last, self._position.get(run.source, 0))


class Feed:
    """What one follower has not read yet. One that falls far behind loses the oldest."""

    def __init__(self, query: LogQuery, position: Position) -> None:
        self._query = query
        self._place = _Place(query, position)
        self._runs: deque[LineRun] = deque()
        self._size = 0
        self._changed = asyncio.Event()
        self._ended = False

    def add(self, run: LineRun) -> None:
        if self._query.may_match(run):
            self._runs.append(run)
            self._size += run.cost
            while self._size > _FEED_BYTES:
                self._place.skip(self._pop())
            self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    @property
    def pending(self) -> bool:
        return bool(self._runs)

    async def wait(self) -> None:
        while not (self._runs or self._ended):
            self._changed.clear()
            await self._changed.wait()

    async def __aiter__(self) -> AsyncIterator[list[Line]]:
        while self._runs or not self._ended:
            await self.wait()
            if lines := self.take():
                yield lines

    def take(self) -> list[Line]:
        lines: list[Line] = []
        rest = max(0, self._size - _BATCH_BYTES)
        while self._size > rest:
            lines += self._place.read(self._pop())
        return lines

    def take_all(self) -> Iterator[list[Line]]:
        """The batches that are here now, however many come meanwhile."""
        left = self._size
        while self._runs and left > 0:
            before, lines = self._size, self.take()
            left -= before - self._size
            yield lines

    def _pop(self) -> LineRun:
        run = self._runs.popleft()
        self._size -= run.cost
        return run


class History:
    """The lines that a log had at one moment, in the order in which they came."""

    def __init__(self, store: LogStore, snapshot: LogSnapshot) -> None:
        self.snapshot = snapshot
        self.position: Position = {}  # before the first line that `batches` gives
        self._store = store
        self._start = 0

    async def keep_last(self, count: int) -> None:
        self.position = dict(self.snapshot.position)
        async with contextlib.aclosing(self._last(count, {})) as lines:
            async for line in lines:
                self.position[line["source"]] = line["number"] - 1

    async def keep_after(self, position: Position) -> None:
        self.position = position
        count = sum(max(0, last - position.get(source, 0)) for source, last in self.snapshot.position.items())
        async for _ in self._last(count, position):
            pass

    async def latest(self, count: int, after: Position, size: int) -> list[Line]:
        """The lines that follow a position, up to a count and a size. Their numbers show any gap."""
        new = sum(max(0, last - after.get(source, 0)) for source, last in self.snapshot.position.items())
        found = []
        async with contextlib.aclosing(self._last(min(count, new), after)) as lines:
            async for line in lines:
                found.append(line)
                if (size := size - len(line["text"])) < 0:
                    break
        return found[::-1]

    async def _last(self, count: int, after: Position) -> AsyncGenerator[Line, None]:
        """Walk back over `count` lines, so that `batches` need not start from the beginning."""
        self._start = 2**63 - 1
        if not count:
            return
        async with contextlib.aclosing(self._store.read(self.snapshot, backward=True)) as chunks:
            async for place, runs in chunks:
                for run in reversed(runs):
                    for line in reversed(_matching(run, self.snapshot.query, after.get(run.source, 0))):
                        self._start = place
                        yield line
                        if not (count := count - 1):
                            return
                await asyncio.sleep(0)

    async def batches(self) -> AsyncGenerator[list[Line], None]:
        place, lines, size = _Place(self.snapshot.query, self.position), list[Line](), 0
        async with contextlib.aclosing(self._store.read(self.snapshot, self._start)) as chunks:
            async for _, runs in chunks:
                for run in runs:
                    lines += place.read(run)
                    if lines and (size := size + run.cost) >= _BATCH_BYTES:
                        yield lines
                        lines, size = [], 0
                await asyncio.sleep(0)
        if self.snapshot.trouble:
            text = f"[aiokt may have left out earlier lines: {self.snapshot.trouble}]"
            lines.append({"text": text, "replica": "gateway", "time": time.time(), "source": "", "number": 0})
        if lines:
            yield lines


async def polled(store: LogStore, query: LogQuery, position: Position) -> AsyncGenerator[list[Line], None]:
    """The lines that follow `position`, of a log that other gateways write too."""
    while True:
        await asyncio.sleep(_POLL_EVERY)
        history = History(store, await store.snapshot(query))
        if not history.snapshot.trouble:
            await history.keep_after(position)
            async with contextlib.aclosing(history.batches()) as batches:
                async for lines in batches:
                    yield lines
            position = history.snapshot.position

"""The logs that are being written now: each service's output, events and failures, and the gateway's own."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import anyio

from aiokt.wire.codecs import plain
from aiokt.wire.schema.status import Event
from aiokt_gateway.control.failure_log import FailureLog
from aiokt_gateway.control.log_readers import Feed, History, Line
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.log_runs import LineRun, LogKey, LogQuery, Position
from aiokt_gateway.store.log_tables import KEPT_SOURCES
from aiokt_gateway.store.logs import LogStore

_EVENTS = 50  # in a status
_RECALLED_FAILURES = 200
_RECALL_TIMEOUT = 5.0


class LiveLog:
    """Passes each new line to the store and to the followers."""

    def __init__(self, store: LogStore, key: LogKey, created: float) -> None:
        self.everything = LogQuery(key, created)
        self.position: Position = {}  # that of a follower who has all the lines until now
        self._store = store
        self._created = created
        self._feeds: set[Feed] = set()
        self._closed = False

    def append(self, run: LineRun) -> None:
        if run.last <= self.position.get(run.source, 0):
            return
        self.position.pop(run.source, None)
        self.position[run.source] = run.last
        if len(self.position) > 2 * KEPT_SOURCES:
            del self.position[next(iter(self.position))]
        self._store.append(self.everything.key, self._created, run)
        for feed in self._feeds:
            feed.add(run)

    async def history(self) -> History:
        return History(self._store, await self._store.snapshot(self.everything))

    async def last_of_others(self, count: int, own_source: str) -> list[Line]:
        await (history := await self.history()).keep_last(count)
        return [
            line
            async for lines in history.batches()
            for line in lines
            if line["source"] not in ("", own_source)
        ]

    @contextlib.contextmanager
    def following(self, query: LogQuery | None = None, after: Position | None = None) -> Iterator[Feed]:
        """The lines from now on. A follower of the last gateway may have some already, up to `after`."""
        feed = Feed(query or self.everything, _furthest(self.position, after or {}))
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


def _furthest(one: Position, other: Position) -> Position:
    return one | {source: max(last, one.get(source, 0)) for source, last in other.items()}


class LogSource:
    """One writer of a log. Its lines are numbered here, unless it says what their numbers are."""

    def __init__(self, log: LiveLog, replica: str) -> None:
        self.name, self._next = secrets.token_hex(6), 1
        self._log = log
        self._replica = replica

    def number_from(self, name: str, first: int) -> None:
        """Say what the next line is. It may be in the log already."""
        if not (name.isalnum() and len(name) <= 64 and 0 < first < 2**53):
            raise ValueError(f"{name!r:.80} is no source, or {first} no line's number")
        self.name, self._next = name, first

    def write(self, entries: list[tuple[float, Any, Any, str]]) -> None:
        """Each is a time, a rank, a request id and a text."""
        if entries:
            first, self._next = self._next, self._next + len(entries)
            self._log.append(LineRun(self._replica, self.name, first, self._next - 1, plain.pack(entries)))


class LogBuffer:
    """One service's three logs. They are kept apart, so that no flood of output pushes its events out."""

    def __init__(self, store: LogStore, key: ServiceKey, created: float) -> None:
        self.output = LiveLog(store, LogKey(*key, "output"), created)
        self.event_log = LiveLog(store, LogKey(*key, "events"), created)
        self.events: deque[Event] = deque(maxlen=_EVENTS)
        self._events_source = LogSource(self.event_log, "gateway")
        self._failure_log = LiveLog(store, LogKey(*key, "failures"), created)
        self._failures_source = LogSource(self._failure_log, "gateway")
        self.failures = FailureLog(self._failures_source.write)

    def event(self, text: str, *, limit: int = 500) -> None:
        if not self.events or self.events[-1].text != text[:limit]:
            self.events.append(event := Event(time.time(), text[:limit]))
            self._events_source.write([(event.time, None, None, event.text)])

    async def recall(self) -> None:
        """Take up what earlier gateways stored. Statuses and deploys wait for this, so it has a limit."""
        with anyio.move_on_after(_RECALL_TIMEOUT):
            output = await self.output.history()
            self.output.position = _furthest(output.snapshot.position, self.output.position)
            lines = await self.event_log.last_of_others(_EVENTS, self._events_source.name)
            earlier = [Event(line["time"], line["text"]) for line in lines]
            self.events = deque([*earlier, *self.events], maxlen=_EVENTS)
            lines = await self._failure_log.last_of_others(_RECALLED_FAILURES, self._failures_source.name)
            self.failures.recall(lines)

    def close(self) -> None:
        self.output.close()
        self.event_log.close()


class LogBufferHandler(logging.Handler):
    """Keeps the gateway's own log, for `kt logs`."""

    def __init__(self, log: LiveLog, name: str) -> None:
        super().__init__()
        self._source = LogSource(log, name)
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        entries = [(record.created, None, None, text) for text in self.format(record).splitlines()]
        self._loop.call_soon_threadsafe(self._source.write, entries)

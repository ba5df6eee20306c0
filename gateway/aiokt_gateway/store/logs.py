"""Log lines and events in a database, for a limited time and size, and those that wait to be written.

No one waits for a write. Lines that wait can be read too, so the latest are there even on a full disk.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from functools import partial
from typing import TypeVar

import anyio

from aiokt.wire.backoff import backoff
from aiokt.wire.codecs import plain
from aiokt.wire.errors import CallLost
from aiokt_gateway.clock import SteadyClock
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import log_tables
from aiokt_gateway.store.database import WRITING_LOGS, Database, StoreError, Transaction
from aiokt_gateway.store.log_runs import (
    LineRun,
    LogKey,
    LogQuery,
    LogSnapshot,
    RunsByLog,
    in_chunks,
    in_portions,
    size_of,
    unseen,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

WAITING_BYTES = 32 * 1024**2
_PAUSE = 0.2
_HURRY_BYTES = 512 * 1024  # half of what a pod sends again if we are killed
_TIDY_EVERY = 60.0


class _Waiting:
    def __init__(self) -> None:
        self.runs: deque[LineRun] = deque()
        self.size = 0


class LogStore:
    def __init__(
        self,
        database: Database,
        space: Callable[[], log_tables.Space],
        clock: SteadyClock,
    ) -> None:
        self._database = database
        self._space = space
        self._clock = clock
        self._waiting: dict[tuple[LogKey, float], _Waiting] = {}
        self._size = self._fresh = 0
        self._due, self._urgent = asyncio.Event(), asyncio.Event()
        self._tidied = 0.0
        self._failures = 0
        self._closed = False

    def append(self, key: LogKey, created: float, run: LineRun) -> None:
        """If too much waits, the log with most loses its oldest. Readers count them by their numbers."""
        waiting = self._waiting.get((key, created)) or self._waiting.setdefault((key, created), _Waiting())
        waiting.runs.append(run)
        waiting.size += size_of(run)
        self._size += size_of(run)
        while self._size > WAITING_BYTES:
            self._pop(max(self._waiting, key=lambda log: self._waiting[log].size))
        self._fresh += run.cost
        self._due.set()
        if key.kind in ("events", "audit") or self._fresh > _HURRY_BYTES:  # no pod would send these again
            self._urgent.set()

    def _pop(self, log: tuple[LogKey, float]) -> None:
        waiting = self._waiting[log]
        size = size_of(waiting.runs.popleft())
        waiting.size -= size
        self._size -= size
        if not waiting.runs:
            del self._waiting[log]

    async def keep_writing(self) -> None:
        while True:
            await self.write()
            if self._failures:
                await asyncio.sleep(backoff(self._failures, _PAUSE, 5.0))
                continue
            with anyio.move_on_after(_TIDY_EVERY):
                await self._due.wait()
            with anyio.move_on_after(_PAUSE):
                await self._urgent.wait()

    async def write(self) -> None:
        """Store what waits, as far as there is room, and forget what is past a limit."""
        self._due.clear()
        self._urgent.clear()
        self._fresh, now = 0, self._clock.latest()
        batch = {log: list(waiting.runs) for log, waiting in self._waiting.items()}
        trouble = None
        try:
            for portion in in_portions(batch):
                if not await self._write(portion, now):
                    trouble = "the disk of the gateway's data directory is nearly full"
                    break
            if abs(now - self._tidied) >= _TIDY_EVERY:
                self._tidied = now
                tidy = partial(log_tables.tidy, now=self._clock.for_deleting())
                while await self._ask(tidy, [WRITING_LOGS]):
                    pass
        except StoreError as error:
            trouble = str(error)
        if trouble and not self._failures:
            logger.warning("only the latest logs are kept, in memory, until they can be written: %s", trouble)
        self._failures = self._failures + 1 if trouble else 0

    async def _write(self, portion: RunsByLog, now: float) -> bool:
        """False if there was no room for some."""
        written = await self._ask(
            lambda db: log_tables.write(db, self._space(), portion, now), [WRITING_LOGS]
        )
        for log, runs in written.items():
            done = set(map(id, runs))  # some may have been dropped meanwhile
            while log in self._waiting and id(self._waiting[log].runs[0]) in done:
                self._pop(log)
        return len(written) == len(portion)

    async def aclose(self) -> None:
        if not self._closed:
            try:
                await self.write()
            finally:
                self._closed = True
                await self._database.aclose()

    async def latest(self, service: ServiceKey) -> float | None:
        """When the last service of this name was created, if anything of it is kept."""
        found = [created for key, created in self._waiting if key[:2] == service]
        with contextlib.suppress(StoreError):
            found += await self._ask(lambda db: log_tables.creation_times(db, *service))
        return max(found, default=None)

    async def snapshot(self, query: LogQuery) -> LogSnapshot:
        """Of exactly what was appended before this call."""
        waiting = [
            run
            for (key, created), each in self._waiting.items()
            if key == query.key and query.created in (None, created)
            for run in each.runs
        ]
        try:
            snapshot = await self._ask(lambda db: log_tables.snapshot(db, query))
        except StoreError as error:
            snapshot = LogSnapshot(query, trouble=str(error))
        snapshot.waiting = unseen(waiting, snapshot.position)
        snapshot.replicas.update(run.replica for run in waiting)
        return snapshot

    async def read(
        self, snapshot: LogSnapshot, start: int = 0, *, backward: bool = False
    ) -> AsyncGenerator[tuple[int, list[LineRun]], None]:
        """The runs that may match, a chunk at a time, each with the place that a read can `start` from."""
        waiting = list(enumerate(in_chunks(snapshot.waiting), snapshot.last_chunk + 1))
        low, high = start, snapshot.last_chunk
        for chunk in reversed(waiting) if backward else ():
            yield chunk
        try:
            while rows := await self._page(snapshot.query, low, high, backward):
                for place, data in rows:
                    if data is not None:
                        yield place, list(map(LineRun._make, plain.unpack(data)))
                low, high = (low, rows[-1][0] - 1) if backward else (rows[-1][0] + 1, high)
        except StoreError as error:
            snapshot.trouble = str(error)
        for chunk in () if backward else waiting:
            if chunk[0] >= start:
                yield chunk

    async def _page(
        self, query: LogQuery, low: int, high: int, backward: bool
    ) -> list[tuple[int, bytes | None]]:
        return (
            [] if low > high else await self._ask(lambda db: log_tables.page(db, query, low, high, backward))
        )

    async def _ask(self, work: Callable[[Transaction], Awaitable[T]], locks: Collection[int] = ()) -> T:
        if self._closed:
            raise CallLost("the gateway stopped before this had ended; try again once it is back")
        return await self._database.run(work, locks)

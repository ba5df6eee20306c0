"""Copies the jobs and logs of a lone gateway's data directory into PostgreSQL, row for row.

Each batch is committed together with a note of how far the copy has got, so a move can go on from any point.
If the directory has changed since, as when its gateway ran again, the copy begins anew. Once gateways have
used the database it is never written to.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import asyncpg

from aiokt_gateway.settings import SharedState
from aiokt_gateway.store import postgres
from aiokt_gateway.store.database import MIGRATING, StoreError
from aiokt_gateway.store.epoch import unused_epoch
from aiokt_gateway.store.move_source import TABLES, Contents, MoveSource, TableRows
from aiokt_gateway.store.postgres_database import escaped

_STEP_TIMEOUT = 20.0
_REPORT_EVERY = 5.0
_WAY_OUT = "Name an empty database or, to discard what this one holds, run DROP SCHEMA aiokt CASCADE in it"


@dataclass(frozen=True)
class _Note:
    """The row `move` of `installation`."""

    contents: Contents
    epoch: int  # of every shard, until a gateway takes one
    tables_done: int = 0
    last_key: list[Any] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> "_Note":
        fields = json.loads(text)
        return cls(Contents(*fields.pop("contents")), **fields)

    @property
    def finished(self) -> bool:
        return self.tables_done == len(TABLES)


async def move_rows(data: Path, shared: SharedState, say: Callable[[str], None]) -> None:
    """No gateway may be running, on either. Raises a `StoreError`; safe to interrupt and to repeat."""
    url = shared.database_url
    async with contextlib.aclosing(MoveSource(data)) as source:
        if (damage := await source.open()) is not None:
            say(f"The logs are left out, since their file is damaged: {damage}")
        connection = await postgres.connect(url)
        try:
            with postgres.translating(url):
                await _Move(source, connection, url).run(say)
        finally:
            connection.terminate()


class _Move:
    def __init__(self, source: MoveSource, connection: asyncpg.Connection, url: str) -> None:
        self._source = source
        self._db = connection
        self._url = url

    async def run(self, say: Callable[[str], None]) -> None:
        note = await self._begin()
        if note.finished:
            say("The jobs and logs have been moved already")
            return
        copied, reported = 0, time.monotonic()
        while not note.finished:
            batch = await self._source.batch(TABLES[note.tables_done], note.last_key)
            note = await self._copy(note, batch)
            copied += len(batch.rows) if batch else 0
            if time.monotonic() >= reported + _REPORT_EVERY:
                reported = time.monotonic()
                say(f"Moving jobs and logs: {copied:,} rows so far")
        say(f"Moved {note.contents.jobs:,} jobs, and the logs")

    async def _begin(self) -> _Note:
        contents = await self._source.contents()
        epoch = await asyncio.to_thread(unused_epoch, self._source.data)
        async with self._transaction() as (note, used):
            unchanged = note is not None and note.contents == contents
            if note is not None and unchanged and note.finished and used:
                return note
            await self._check_unused(note, used, unchanged)
            if note is None or not unchanged:
                note = _Note(contents, epoch)
                await self._clear(contents)
            note = replace(note, epoch=max(epoch, note.epoch))
            await self._db.execute("UPDATE shards SET epoch = $1", note.epoch)
            return await self._save(note)

    async def _check_unused(self, note: _Note | None, used: bool, unchanged: bool) -> None:
        if note is None:
            foreign = used or await self._db.fetchval(
                "SELECT 1 FROM jobs UNION ALL SELECT 1 FROM batches UNION ALL SELECT 1 FROM logs LIMIT 1"
            )
        elif unchanged or await self._source.has_any(note.contents.landmarks):
            foreign = False
        else:
            foreign = used or bool(note.contents.landmarks)
        if foreign:
            raise self._refusal("it holds the jobs and logs of another installation")
        if used:
            lack = f"it lacks some of what {self._source.data} holds"
            raise self._refusal(f"gateways have used it since an earlier move, and {lack}")

    async def _clear(self, contents: Contents) -> None:
        await self._db.execute(f"TRUNCATE queues, {', '.join(table.name for table in TABLES)}")
        for table in TABLES:
            if (last := contents.last_numbers.get(table.name, 0)) > 0:
                query = "SELECT setval(pg_get_serial_sequence($1, $2), $3)"
                await self._db.execute(query, table.name, table.key, last)

    async def _copy(self, note: _Note, batch: TableRows | None) -> _Note:
        async with self._transaction() as (found, used):
            if used or found != note:
                raise postgres.failure(
                    self._url, "a gateway or another move began to use it during this move"
                )
            if batch is None:
                return await self._save(replace(note, tables_done=note.tables_done + 1, last_key=[]))
            rows = [[escaped(v) if isinstance(v, str) else v for v in row] for row in batch.rows]
            await self._db.copy_records_to_table(
                TABLES[note.tables_done].name, records=rows, columns=batch.columns
            )
            return await self._save(replace(note, last_key=batch.last_key))

    @contextlib.asynccontextmanager
    async def _transaction(self) -> AsyncIterator[tuple[_Note | None, bool]]:
        """Gives the note, and whether gateways have used the database. A failure ends the connection."""
        async with asyncio.timeout(_STEP_TIMEOUT):
            await self._db.execute(f"BEGIN; SELECT {postgres.lock_call(MIGRATING)}")
            saved = await self._db.fetchval("SELECT value FROM installation WHERE name = 'move'")
            note = None if saved is None else _Note.parse(saved)
            query = "SELECT 1 FROM shards WHERE epoch <> $1 UNION ALL SELECT 1 FROM gateways"
            yield note, bool(await self._db.fetchval(query, note.epoch if note else 0))
            await self._db.execute("COMMIT")

    async def _save(self, note: _Note) -> _Note:
        await self._db.execute(
            "INSERT INTO installation VALUES ('move', $1) ON CONFLICT (name) DO UPDATE SET value = $1",
            json.dumps(asdict(note)),
        )
        return note

    def _refusal(self, cause: str) -> StoreError:
        return postgres.failure(self._url, f"{cause}. {_WAY_OUT}")

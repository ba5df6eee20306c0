"""Reads the jobs and logs of a data directory that no gateway is using, and changes nothing there."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.sqlite import check_format, is_damage
from aiokt_gateway.store.sqlite_schema import DATA_STEPS, JOB_STEPS, LOG_STEPS
from aiokt_gateway.store.stores import DATA_FILE, JOBS_FILE, LOGS_FILE

T = TypeVar("T")

_BATCH_ROWS, _BATCH_BYTES = 2000, 4 * 1024**2


class Table(NamedTuple):
    file: str
    name: str
    key: str
    more: str = ""  # columns that only PostgreSQL has


_SIZE = "coalesce((SELECT length(data) FROM {} WHERE job = number), 0)"
TABLES = (  # each after those that it refers to
    Table(
        JOBS_FILE,
        "jobs",
        "number",
        f", {_SIZE.format('payloads')} + {_SIZE.format('arguments')} AS outcome_bytes",
    ),
    Table(JOBS_FILE, "payloads", "job"),
    Table(JOBS_FILE, "arguments", "job"),
    Table(JOBS_FILE, "output", "number"),
    Table(JOBS_FILE, "schedules", "namespace, service, name"),
    Table(DATA_FILE, "data_objects", "namespace, id"),
    Table(DATA_FILE, "data_holds", "namespace, id, kind, holder"),
    Table(DATA_FILE, "data_copies", "namespace, id, replica"),
    Table(DATA_FILE, "data_usage", "namespace"),
    Table(DATA_FILE, "data_keys", "namespace, id"),
    Table(DATA_FILE, "data_windows", "namespace, owner"),
    Table(LOGS_FILE, "logs", "id"),
    Table(LOGS_FILE, "chunks", "id"),
    Table(LOGS_FILE, "sources", "log, source"),
    Table(JOBS_FILE, "batches", "number"),
    Table(JOBS_FILE, "batch_inputs", "batch, first"),
    Table(JOBS_FILE, "batch_outcomes", "batch, step"),
)
# A directory has no name, but no other installation has the same job or the same lines at the same time.
_LANDMARKS = {
    JOBS_FILE: "SELECT number, id, created FROM jobs",
    LOGS_FILE: "SELECT id AS number, checksum, written FROM chunks",
}


class TableRows(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]
    last_key: list[Any]


class Contents(NamedTuple):
    """It differs once a gateway has added anything, or started or ended a job."""

    landmarks: dict[str, list[Any]]  # the newest row of each file
    last_numbers: dict[str, int]  # by table: the highest ever given out, which a client may hold as a place
    jobs: int
    progress: list[Any]


class MoveSource:
    def __init__(self, data: Path) -> None:
        self.data = data
        self._files: dict[str, sqlite3.Connection] = {}
        self._thread = ThreadPoolExecutor(1, "aiokt move")

    async def open(self) -> str | None:
        """Says what is wrong with the logs' file if it is damaged. It is then left out, as by a gateway."""
        return await self._read(self._open_files)

    async def aclose(self) -> None:
        await self._read(self._close_files)
        self._thread.shutdown(wait=False)

    async def contents(self) -> Contents:
        return await self._read(self._contents)

    async def has_any(self, landmarks: dict[str, list[Any]]) -> bool:
        def has(name: str) -> bool:
            return (
                self._row(name, f"{_LANDMARKS[name]} WHERE number = ?", landmarks[name][0]) == landmarks[name]
            )

        return await self._read(lambda: any(map(has, landmarks)))

    async def batch(self, table: Table, after: Sequence[Any]) -> TableRows | None:
        return await self._read(lambda: self._batch(table, after))

    async def _read(self, read: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(read))
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"the jobs and logs in {self.data} cannot be read: {error}") from None

    def _close_files(self) -> None:
        for file in self._files.values():
            file.close()

    def _open_files(self) -> str | None:
        if not self.data.is_dir():
            raise NotADirectoryError("it is no directory")
        self._open(self.data / JOBS_FILE, len(JOB_STEPS))
        self._open(self.data / DATA_FILE, len(DATA_STEPS))
        try:
            self._open(self.data / LOGS_FILE, len(LOG_STEPS))
            (damage,) = self._row(LOGS_FILE, "PRAGMA quick_check(1)") or ["ok"]
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            damage = error
        if damage == "ok":
            return None
        self._files.pop(LOGS_FILE).close()
        return str(damage)

    def _open(self, path: Path, newest: int) -> None:
        if not path.exists():
            return
        # Unless it is immutable, even a reader creates files. If it is, commits in a journal are not seen.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        uri = f"{path.absolute().as_uri()}?{mode}"
        file = self._files[path.name] = sqlite3.connect(uri, uri=True, isolation_level=None)
        file.execute("PRAGMA temp_store = MEMORY")
        file.execute("BEGIN")
        if not (version := check_format(file, newest)):
            self._files.pop(path.name).close()
        elif version == 1:
            file.execute("CREATE TEMP TABLE arguments (job, data)")  # which a job's size counts

    def _contents(self) -> Contents:
        newest = {
            name: self._row(name, f"{query} ORDER BY 1 DESC LIMIT 1") for name, query in _LANDMARKS.items()
        }
        query = "SELECT name, seq FROM sqlite_sequence"
        counting = [file for name, file in self._files.items() if name != DATA_FILE]
        numbers = {name: last for file in counting for name, last in file.execute(query)}
        (numbers["logs"],) = self._row(LOGS_FILE, "SELECT coalesce(max(id), 0) FROM logs") or [0]
        query = "SELECT count(*), count(started), count(ended), total(attempts), max(started) FROM jobs"
        jobs, *progress = self._row(JOBS_FILE, query) or [0]
        if "batches" in numbers:
            query = "SELECT count(name), total(total + sealed + stops + retried + commits), count(stopped)"
            progress += self._row(JOBS_FILE, f"{query} FROM batches")
        progress += self._row(DATA_FILE, "SELECT count(*), max(until), min(id), max(id) FROM data_holds")
        if self._row(JOBS_FILE, "SELECT 1 FROM sqlite_master WHERE name = 'schedules'"):
            progress += self._row(
                JOBS_FILE, "SELECT count(*), total(planned), total(length(spec)) FROM schedules"
            )
        return Contents({name: row for name, row in newest.items() if row}, numbers, jobs, progress)

    def _batch(self, table: Table, after: Sequence[Any]) -> TableRows | None:
        if not self._row(table.file, "SELECT 1 FROM sqlite_master WHERE name = ?", table.name):
            return None  # an earlier format lacks it
        where = f"WHERE ({table.key}) > ({', '.join('?' * len(after))})" if after else ""
        query = f"SELECT *{table.more} FROM {table.name} {where} ORDER BY {table.key} LIMIT {_BATCH_ROWS}"
        rows, size = [], 0
        with contextlib.closing(self._files[table.file].execute(query, after)) as found:
            columns = [column[0] for column in found.description]
            for row in found:
                rows.append(row)
                if (size := size + sum(len(v) for v in row if isinstance(v, bytes | str))) >= _BATCH_BYTES:
                    break
        return (
            TableRows(columns, rows, [rows[-1][columns.index(k)] for k in table.key.split(", ")])
            if rows
            else None
        )

    def _row(self, name: str, query: str, *values: object) -> list[Any]:
        return list(self._files[name].execute(query, values).fetchone() or ()) if name in self._files else []

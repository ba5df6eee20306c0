"""The embedded database: a SQLite file, on a thread of its own. With one gateway, it needs no locks."""

import asyncio
import contextlib
import logging
import queue
import sqlite3
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from aiokt_gateway.store.database import GROUP_LIMIT, Database, QueuedWork, Row, StoreError, perform, settle

logger = logging.getLogger(__name__)

T = TypeVar("T")
_DURABLE = "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"
_DISPOSABLE = (
    *("auto_vacuum = FULL", "journal_mode = WAL", "synchronous = NORMAL", "secure_delete = FAST"),
    "journal_size_limit = 4194304",
)


class _SqliteTransaction:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    async def fetch(self, sql: str, /, *values: object) -> Sequence[Row]:
        return self._fetch(sql, values)

    async def fetch_each(self, sql: str, values: Sequence[Sequence[object]], /) -> Sequence[Row]:
        if not sql.startswith("SELECT") and "IN ?" not in sql and "RETURNING" not in sql:
            return self._connection.executemany(sql, values).fetchall()
        return [row for each in values for row in self._fetch(sql, each)]

    async def try_lock(self, lock: int, /) -> bool:
        return True

    def _fetch(self, sql: str, values: Sequence[object]) -> list[Row]:
        if "IN ?" in sql:
            place = sql.count("?", 0, sql.index("IN ?"))
            numbers, values = cast(list[int], values[place]), list(values)
            if len(numbers) == 1:  # the usual case, and much faster
                sql, values[place] = sql.replace("IN ?", "= ?"), numbers[0]
            else:
                sql, values[place] = sql.replace("IN ?", "IN (SELECT value FROM json_each(?))"), str(numbers)
        return self._connection.execute(sql, values).fetchall()


class SqliteDatabase(Database):
    def __init__(
        self, path: Path, steps: Sequence[str], *, temporary: str = "", disposable: bool = False
    ) -> None:
        """`temporary` makes what lives in memory, and is no part of the format, each time the file opens.

        A `disposable` file shrinks as rows go, may lose its last commits to a power cut, and is begun anew
        if it is damaged.
        """
        self._path = path
        self._steps = steps
        self._temporary = temporary
        self._disposable = disposable
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[QueuedWork | None] = queue.SimpleQueue()
        self._connection: sqlite3.Connection | None = None
        self._thread = threading.Thread(target=self._serve, name="aiokt store", daemon=True)
        self._thread.start()

    def _submit(self, request: QueuedWork) -> None:
        self._queue.put(request)

    async def aclose(self) -> None:
        self._queue.put(None)
        await asyncio.to_thread(self._thread.join)

    def _serve(self) -> None:
        closing = False
        while not closing:
            taken = [self._queue.get()]
            while len(taken) < GROUP_LIMIT and not self._queue.empty():
                taken.append(self._queue.get())
            closing = None in taken
            if group := [each for each in taken if each is not None]:
                self._loop.call_soon_threadsafe(settle, group, self._commit(group))
        if self._connection is not None:
            self._connection.close()

    def _commit(self, group: list[QueuedWork]) -> list[Any]:
        try:
            connection = self._connection = self._connection or self._open()
            with connection:
                connection.execute("BEGIN")
                return _run_to_end(perform(_SqliteTransaction(connection), group))
        except Exception as error:  # all of it was rolled back, and only the one at fault should fail
            if len(group) > 1:
                return [self._commit([each])[0] for each in group]
            if self._disposable and is_damage(error):
                self._discard(error)
            if isinstance(error, sqlite3.Error | OSError):
                return [StoreError(f"the gateway cannot use {self._path}: {error}")]
            return [error]

    def _discard(self, damage: Exception) -> None:
        logger.error("%s is damaged (%s), and is begun anew", self._path, damage)
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        with contextlib.suppress(OSError):
            for suffix in "-wal", "-shm", "":
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        connection = sqlite3.connect(self._path, isolation_level=None)
        try:
            found = check_format(connection, len(self._steps))
            for pragma in _DISPOSABLE if self._disposable else _DURABLE:
                connection.execute(f"PRAGMA {pragma}")
            for version, step in enumerate(self._steps[found:], found + 1):
                connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {version}; COMMIT")
            connection.executescript(f"PRAGMA temp_store = MEMORY; {self._temporary}")
        except sqlite3.Error:
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        return connection


def check_format(connection: sqlite3.Connection, newest: int) -> int:
    """Gives the file's version, which is 0 if it has no tables yet."""
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > newest:
        raise sqlite3.DatabaseError(f"a later release wrote it (format {found}); upgrade aiokt")
    return int(found)


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the rest says which kind of damage
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """No statement suspends, so this thread needs no event loop."""
    with contextlib.closing(work):
        try:
            work.send(None)
        except StopIteration as end:
            return cast(T, end.value)
    raise RuntimeError("work on a database awaited something other than its transaction")

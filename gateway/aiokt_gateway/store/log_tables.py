"""The log store's file: its format, and how it keeps within its limits. It runs on the file's thread."""

import contextlib
import shutil
import zlib
from pathlib import Path
from sqlite3 import Connection

from aiokt.wire.codecs import plain
from aiokt_gateway.store.log_runs import (
    CHUNK_BYTES,
    OVERHEAD,
    LineRun,
    LogKey,
    LogQuery,
    LogSnapshot,
    RunsByLog,
    in_chunks,
    size_of,
    unseen,
)

KEPT_FOR = 7 * 24 * 3600.0
KEPT_BYTES = 1024**3  # of all logs, or a tenth of the disk if that is less. As much again is left free
LOG_BYTES = 128 * 1024**2
KEPT_SOURCES = 5000  # of one log, since each is part of a follower's position
_STEPS = 100  # of making room, in one commit

VERSION = 1
SCHEMA = """
-- Services that had the same name share a log. `created` tells them apart; here it is the latest one's.
CREATE TABLE logs (
    id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, service TEXT NOT NULL, kind TEXT NOT NULL,
    created REAL NOT NULL, bytes INTEGER NOT NULL DEFAULT 0, UNIQUE (namespace, service, kind)
);
-- `data` is msgpack: [[replica, source, first, last, entries], ...]. `checksum` is its CRC-32.
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, log INTEGER NOT NULL, created REAL NOT NULL,
    written REAL NOT NULL, bytes INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX by_log ON chunks (log);
CREATE INDEX by_age ON chunks (written);
-- Each source's last line, and the chunk that has it.
CREATE TABLE sources (
    log INTEGER, source TEXT, created REAL NOT NULL, replica TEXT NOT NULL, last INTEGER NOT NULL,
    chunk INTEGER NOT NULL, PRIMARY KEY (log, source)
) WITHOUT ROWID
"""
_OF_LOG = "log = (SELECT id FROM logs WHERE namespace = ? AND service = ? AND kind = ?)"


def creation_times(db: Connection, namespace: str, service: str) -> list[float]:
    select = "SELECT created FROM logs WHERE namespace = ? AND service = ?"
    return [row[0] for row in db.execute(select, (namespace, service))]


def page(
    db: Connection, query: LogQuery, low: int, high: int, backward: bool
) -> list[tuple[int, bytes | None]]:
    """The next few chunks that may match, by their ids. A damaged one is None."""
    select = (
        f"SELECT id, checksum, data FROM chunks WHERE {_OF_LOG} AND id BETWEEN ? AND ? "
        "AND created = coalesce(?, created) AND +written >= ? AND instr(data, ?) "
        f"ORDER BY id {'DESC' if backward else 'ASC'} LIMIT 200"
    )
    values = (*query.key, low, high, query.created, query.since or 0, query.needle)
    rows, size = [], 0
    with contextlib.closing(db.execute(select, values)) as found:
        for chunk, checksum, data in found:
            rows.append((chunk, data if zlib.crc32(data) == checksum else None))
            if (size := size + len(data)) >= CHUNK_BYTES:
                break
    return rows


def snapshot(db: Connection, query: LogQuery) -> LogSnapshot:
    select = (
        f"SELECT source, last, replica, chunk FROM sources WHERE {_OF_LOG} AND created = coalesce(?, created)"
    )
    rows = db.execute(f"{select} ORDER BY chunk", (*query.key, query.created)).fetchall()
    position = {row["source"]: row["last"] for row in rows}
    return LogSnapshot(query, position, {row["replica"] for row in rows}, rows[-1]["chunk"] if rows else 0)


def write(db: Connection, path: Path, batch: RunsByLog, now: float, tidy: bool) -> RunsByLog:
    """Gives the part of `batch` that there was room for."""
    disk = shutil.disk_usage(path.parent)
    share = min(KEPT_BYTES, disk.total // 10)
    # As others fill the disk, logs give way, down to a little. They never take the last of it.
    limit = max(share // 64, min(share, path.stat().st_size + disk.free - share))
    room, written = disk.free - share // 2, {}
    for (key, created), runs in batch.items():
        if (size := sum(map(size_of, runs))) < room:
            _insert(db, key, created, runs, now)
            room, written[key, created] = room - size, runs
    if tidy:
        _tidy(db, now)
    _make_room(db, limit)
    return written


def _insert(db: Connection, key: LogKey, created: float, runs: list[LineRun], now: float) -> None:
    select = f"SELECT coalesce(max(last), 0) FROM sources WHERE {_OF_LOG} AND source = ?"
    sources = {run.source for run in runs}
    position = {source: db.execute(select, (*key, source)).fetchone()[0] for source in sources}
    for chunk in in_chunks(unseen(runs, position)):
        data = plain.pack(chunk)
        size = len(data) + OVERHEAD
        db.execute(
            "INSERT INTO logs VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (namespace, service, kind) "
            "DO UPDATE SET created = excluded.created, bytes = bytes + excluded.bytes",
            (*key, created, size),
        )
        named = "SELECT id, bytes FROM logs WHERE namespace = ? AND service = ? AND kind = ?"
        log, total = db.execute(named, key).fetchone()
        place = db.execute(
            "INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (log, created, now, size, zlib.crc32(data), data),
        ).lastrowid
        latest = {run.source: (log, run.source, created, run.replica, run.last, place) for run in chunk}
        db.executemany("INSERT OR REPLACE INTO sources VALUES (?, ?, ?, ?, ?, ?)", latest.values())
        if total > LOG_BYTES:
            _shorten(db, log, total - LOG_BYTES)


def _tidy(db: Connection, now: float) -> None:
    expired = "SELECT log, max(id) FROM chunks INDEXED BY by_age WHERE written < ? GROUP BY log"
    for log, chunk in db.execute(expired, (now - KEPT_FOR,)).fetchall():
        _forget(db, log, chunk)
    crowded = "SELECT log FROM sources GROUP BY log HAVING count(*) > ?"
    surplus = "SELECT chunk FROM sources WHERE log = ? ORDER BY chunk DESC LIMIT 1 OFFSET ?"
    for (log,) in db.execute(crowded, (KEPT_SOURCES,)).fetchall():
        _forget(db, log, db.execute(surplus, (log, KEPT_SOURCES)).fetchone()[0])


def _make_room(db: Connection, limit: int) -> None:
    """Shorten the largest log of the namespace that holds most, so that a flood costs no one else."""
    used = (
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    largest = (
        "SELECT id FROM logs WHERE namespace = "
        "(SELECT namespace FROM logs GROUP BY namespace ORDER BY sum(bytes) DESC) ORDER BY bytes DESC LIMIT 1"
    )
    for _ in range(_STEPS):
        excess = db.execute(used).fetchone()[0] - limit
        if excess <= 0 or not (row := db.execute(largest).fetchone()):
            return
        _shorten(db, row[0], max(limit, excess) // _STEPS)


def _shorten(db: Connection, log: int, by: int) -> None:
    last = 0
    with contextlib.closing(
        db.execute("SELECT id, bytes FROM chunks WHERE log = ? ORDER BY id", (log,))
    ) as rows:
        for chunk, size in rows:
            last, by = chunk, by - size
            if by <= 0:
                break
    _forget(db, log, last)


def _forget(db: Connection, log: int, last: int) -> None:
    """A log's chunks, up to `last`."""
    these, values = "FROM chunks WHERE log = :log AND id <= :last", {"log": log, "last": last}
    db.execute(f"UPDATE logs SET bytes = bytes - (SELECT total(bytes) {these}) WHERE id = :log", values)
    db.execute(f"DELETE {these}", values)
    db.execute("DELETE FROM sources WHERE log = ? AND chunk <= ?", (log, last))
    db.execute("DELETE FROM logs WHERE id = ? AND bytes <= 0", (log,))

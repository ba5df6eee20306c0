"""Logs in a database, and how they keep within their limits.

One gateway writes at a time, so a log's chunks are committed in the order of their ids.
"""

import itertools
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aiokt.wire.codecs import plain
from aiokt_gateway.store.database import Row, Transaction, up_to
from aiokt_gateway.store.log_runs import (
    CHUNK_BYTES,
    OVERHEAD,
    LineRun,
    LogKey,
    LogQuery,
    LogSnapshot,
    Position,
    RunsByLog,
    in_chunks,
    size_of,
    unseen,
)

KEPT_FOR = 7 * 24 * 3600.0  # all but the audit log, which only its size limits
KEPT_BYTES = 1024**3  # of all logs, or a tenth of the disk if that is less. As much again is left free
LOG_BYTES = 128 * 1024**2
KEPT_SOURCES = 5000  # of one log, since each is part of a follower's position
_STEPS = 100  # of making room, in one commit
_SEARCH_BYTES = 8 * CHUNK_BYTES  # looked through at a time

_NAMED = "namespace = ? AND service = ? AND kind = ?"
_LOG = f"(SELECT id FROM logs WHERE {_NAMED})"
_OF_LIFE = "created = coalesce(?, created)"  # of one service of that name, or of all


class Space(NamedTuple):
    limit: int  # of all logs
    room: float  # for more, whatever is forgotten
    used: str  # a query for what counts against the limit


def space_on_disk(path: Path) -> Space:
    """Blocks. As others fill the disk, logs give way, down to a little. They never take the last of it."""
    disk = shutil.disk_usage(path.parent)
    share = min(KEPT_BYTES, disk.total // 10)
    return Space(
        max(share // 64, min(share, path.stat().st_size + disk.free - share)),
        disk.free - share // 2,
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    )


def space_on_server() -> Space:
    return Space(KEPT_BYTES, float("inf"), "SELECT coalesce(sum(bytes), 0) FROM logs")


async def creation_times(db: Transaction, namespace: str, service: str) -> list[float]:
    select = "SELECT created FROM logs WHERE namespace = ? AND service = ?"
    return [row[0] for row in await db.fetch(select, namespace, service)]


async def page(
    db: Transaction, query: LogQuery, low: int, high: int, backward: bool
) -> list[tuple[int, bytes | None]]:
    """The next few chunks, by their ids. One that is damaged, or cannot match, is None."""
    these = f"FROM chunks WHERE log = {_LOG} AND id BETWEEN ? AND ? AND {_OF_LIFE} AND +written >= ?"
    select = f"SELECT id, bytes {these} ORDER BY id {'DESC' if backward else 'ASC'} LIMIT 200"
    filters = query.created, query.since or 0.0
    sizes = await db.fetch(select, *query.key, low, high, *filters)
    if not (ids := [row[0] for row in up_to(_SEARCH_BYTES if query.needle else CHUNK_BYTES, sizes)]):
        return []
    select = f"SELECT id, checksum, data {these} AND instr(data, ?) > 0"
    rows = await db.fetch(select, *query.key, min(ids), max(ids), *filters, query.needle)
    found = {chunk: data for chunk, checksum, data in rows if zlib.crc32(data) == checksum}
    return [(chunk, found.get(chunk)) for chunk in ids]


async def snapshot(db: Transaction, query: LogQuery) -> LogSnapshot:
    select = f"SELECT source, last, replica, chunk FROM sources WHERE log = {_LOG} AND {_OF_LIFE}"
    rows = await db.fetch(f"{select} ORDER BY chunk", *query.key, query.created)
    position = {row["source"]: row["last"] for row in rows}
    return LogSnapshot(query, position, {row["replica"] for row in rows}, rows[-1]["chunk"] if rows else 0)


async def write(db: Transaction, space: Space, batch: RunsByLog, now: float) -> RunsByLog:
    """Gives the part of `batch` that there was room for."""
    room, written = space.room, {}
    for log, runs in batch.items():
        if (size := sum(map(size_of, runs))) < room:
            room, written[log] = room - size, runs
    await _insert(db, written, now)
    select = f"SELECT id, bytes FROM logs WHERE {_NAMED} AND bytes > ?"
    for number, size in await db.fetch_each(
        select, [(*key, LOG_BYTES) for key in {key for key, _ in written}]
    ):
        await _shorten(db, number, size - LOG_BYTES)
    await _make_room(db, space)
    return written


async def _insert(db: Transaction, batch: RunsByLog, now: float) -> None:
    sources = {(*key, run.source) for (key, _), runs in batch.items() for run in runs}
    select = (
        "SELECT namespace, service, kind, source, last FROM logs JOIN sources ON log = id "
        f"WHERE {_NAMED} AND source = ?"
    )
    positions: dict[LogKey, Position] = {key: {} for key, _ in batch}
    for *name, source, last in await db.fetch_each(select, list(sources)):
        positions[LogKey(*name)][source] = last
    chunks: dict[LogKey, list[tuple[LogKey, float, list[LineRun]]]] = {key: [] for key in positions}
    for (key, created), runs in batch.items():
        chunks[key] += [(key, created, chunk) for chunk in in_chunks(unseen(runs, positions[key]))]
    for one_of_each in itertools.zip_longest(*chunks.values()):
        await _insert_chunks(db, list(filter(None, one_of_each)), now)


async def _insert_chunks(
    db: Transaction, chunks: list[tuple[LogKey, float, list[LineRun]]], now: float
) -> None:
    """Each is of another log."""
    logs, rows, sources = [], [], []
    for key, created, runs in chunks:
        data = plain.pack(runs)
        logs.append((*key, created, len(data) + OVERHEAD))
        rows.append((*key, created, now, len(data) + OVERHEAD, zlib.crc32(data), data))
        for run in {run.source: run for run in runs}.values():
            sources.append((*key, run.source, created, run.replica, run.last, *key))
    await db.fetch_each(
        "INSERT INTO logs (namespace, service, kind, created, bytes) VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT (namespace, service, kind) "
        "DO UPDATE SET created = excluded.created, bytes = logs.bytes + excluded.bytes",
        logs,
    )
    await db.fetch_each(
        f"INSERT INTO chunks (log, created, written, bytes, checksum, data) VALUES ({_LOG}, ?, ?, ?, ?, ?)",
        rows,
    )
    await db.fetch_each(
        "INSERT INTO sources (log, source, created, replica, last, chunk) "
        f"VALUES ({_LOG}, ?, ?, ?, ?, (SELECT max(id) FROM chunks WHERE log = {_LOG})) "
        "ON CONFLICT (log, source) DO UPDATE SET created = excluded.created, replica = excluded.replica, "
        "last = excluded.last, chunk = excluded.chunk",
        sources,
    )


async def tidy(db: Transaction, now: float) -> bool:
    """Forget some of what is too old, or of too many sources. Says whether there may be more."""
    oldest = (
        "SELECT log, bytes, id FROM chunks WHERE written < ? "
        "AND log NOT IN (SELECT id FROM logs WHERE kind = 'audit') ORDER BY written, id LIMIT 2000"
    )
    if expired := up_to(KEPT_BYTES // _STEPS, await db.fetch(oldest, now - KEPT_FOR)):
        await _forget(db, list(dict(sorted((log, chunk) for log, _, chunk in expired)).items()))
        return True
    crowded = await db.fetch("SELECT log FROM sources GROUP BY log HAVING count(*) > ?", KEPT_SOURCES)
    surplus = "SELECT log, chunk FROM sources WHERE log = ? ORDER BY chunk DESC LIMIT 1 OFFSET ?"
    await _forget(db, await db.fetch_each(surplus, [(log, KEPT_SOURCES) for (log,) in crowded]))
    return False


async def _make_room(db: Transaction, space: Space) -> None:
    """Shorten the largest log of the namespace that holds most, so that a flood costs no one else."""
    largest = (
        "SELECT id FROM logs WHERE namespace = (SELECT namespace FROM logs GROUP BY namespace "
        "ORDER BY sum(bytes) DESC LIMIT 1) ORDER BY bytes DESC LIMIT 1"
    )
    for _ in range(_STEPS):
        excess = int((await db.fetch(space.used))[0][0]) - space.limit
        if excess <= 0 or not (rows := await db.fetch(largest)):
            return
        await _shorten(db, rows[0][0], max(space.limit, excess) // _STEPS)


async def _shorten(db: Transaction, log: int, by: int) -> None:
    select = "SELECT id, bytes FROM chunks WHERE log = ? ORDER BY id LIMIT 500"
    while by > 0 and (oldest := up_to(by, await db.fetch(select, log))):
        await _forget(db, [(log, oldest[-1][0])])
        by -= sum(size for _, size in oldest)


async def _forget(db: Transaction, ends: Sequence[Row]) -> None:
    """Each is a log, and the last of its chunks to go."""
    these = "FROM chunks WHERE log = ? AND id <= ?"
    await db.fetch_each(
        f"UPDATE logs SET bytes = bytes - (SELECT coalesce(sum(bytes), 0) {these}) WHERE id = ?",
        [(log, last, log) for log, last in ends],
    )
    await db.fetch_each(f"DELETE {these}", ends)
    await db.fetch_each("DELETE FROM sources WHERE log = ? AND chunk <= ?", ends)
    await db.fetch_each("DELETE FROM logs WHERE id = ? AND bytes <= 0", [(log,) for log, _ in ends])

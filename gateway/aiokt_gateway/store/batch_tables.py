"""Batches in a database: a row for each, its inputs in runs, and a row for each run of outcomes.

No statement touches more than a few rows, however many items there are. To cancel is to set a column, and
so is to retry: the failures up to the step `retried` no longer count, and the driver takes them up in turn.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from aiokt.wire.codecs import Payload, dataclass_codec, plain
from aiokt.wire.errors import JobNotFound
from aiokt.wire.schema.batches import RUN_BYTES, BatchSettings
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import Row, StoreError, Transaction, up_to

RESERVE = 256 * 1024**2
_BLOCK = 1024  # a row's outcomes are all in one block of indexes, so a reader in order looks at few rows
_PAGE_BYTES = 2 * 1024**2
_BLOCK_BYTES = 8 * 1024**2  # read for one page in order, though only some of each row may be in it
_OUTCOME_COST = 512  # in a page, on top of its bytes
_ROWS_AT_A_TIME, _BYTES_AT_A_TIME = 2000, 32 * 1024**2
_COUNTING = "batch = ? AND step <= ? AND (failed = 0 OR step > ?)"


@dataclass(frozen=True)
class StoredBatch:
    number: int
    id: str
    namespace: str
    name: str | None  # None once it is deleted, while its rows go
    service: str
    method: str
    settings: BatchSettings
    service_created: float  # tells its service from a later one of that name
    created: float
    idle_since: float | None  # None while it has items to run
    total: int
    sealed: int  # whether all its inputs are here
    succeeded: int
    failed: int
    bytes: int
    stopped: str | None  # "cancelled" or "torn down"
    stops: int  # how often it has been; a driver is of use only between two
    steps: int  # its rows of outcomes, which are numbered from 1
    retried: int
    commits: int  # of its drivers

    @property
    def service_key(self) -> ServiceKey:
        return ServiceKey(self.namespace, self.service)

    @property
    def unfinished(self) -> int:
        return self.total - self.succeeded - self.failed


class ItemOutcome(NamedTuple):
    item: int  # its index
    failed: bool
    data: Payload


class Page(NamedTuple):
    outcomes: Sequence[tuple[int, bool, Payload]]
    place: int  # to go on from


_COLUMNS = [each.name for each in fields(StoredBatch)]


def not_found(namespace: str, name: str | None = None) -> JobNotFound:
    missing = "that batch any more" if name is None else f"a batch {name!r:.100}"
    return JobNotFound(
        f"the namespace {namespace} does not have {missing}. A batch is kept until it is deleted, "
        "or for seven days after it ends; `kt batches list` shows them"
    )


async def select(db: Transaction, where: str, *values: object) -> list[StoredBatch]:
    return list(
        map(_batch, await db.fetch(f"SELECT {', '.join(_COLUMNS)} FROM batches WHERE {where}", *values))
    )


def _batch(row: Row) -> StoredBatch:
    values = dict(zip(_COLUMNS, row, strict=True))
    values["settings"] = dataclass_codec.load(BatchSettings, json.loads(row["settings"]), strict=False)
    return StoredBatch(**values)


async def get(db: Transaction, key: ServiceKey, id: str) -> StoredBatch | None:
    found = await select(db, "id = ?", id)
    return found[0] if found and found[0].name is not None and found[0].service_key == key else None


async def update(db: Transaction, batch: StoredBatch, now: float, **changes: Any) -> StoredBatch:
    batch = replace(batch, **changes)
    changes["idle_since"] = now if batch.stopped or not batch.unfinished else None
    if "settings" in changes:
        changes["settings"] = json.dumps(dataclass_codec.dump(batch.settings))
    columns = ", ".join(f"{name} = ?" for name in changes)
    await db.fetch(f"UPDATE batches SET {columns} WHERE number = ?", *changes.values(), batch.number)
    return replace(batch, idle_since=changes["idle_since"])


async def require_room(db: Transaction, directory: Path) -> None:
    """In SQLite. Batches leave the last of the disk to all else, and to the commit that deletes one."""
    disk = shutil.disk_usage(directory)
    if (lack := min(RESERVE, disk.total // 10) - disk.free) > 0:
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        if (await db.fetch(query))[0][0] < lack:
            raise StoreError(
                f"the gateway's disk is nearly full, with {disk.free >> 20} MiB left; "
                "make room, as with `kt batches delete`"
            )


async def add_outcomes(
    db: Transaction, batch: StoredBatch, outcomes: Iterable[ItemOutcome]
) -> dict[str, int]:
    """Gives the batch's new counts."""
    counts = {name: getattr(batch, name) for name in ("steps", "succeeded", "failed", "bytes")}
    rows = []
    for run in _runs(outcomes):
        items, (failed, *_), values = zip(*run, strict=True)
        data = plain.pack(values)
        counts["steps"] += 1
        counts["failed" if failed else "succeeded"] += len(items)
        counts["bytes"] += len(data)
        rows.append(
            (batch.number, counts["steps"], int(failed), len(items), max(items), plain.pack(items), data)
        )
    await db.fetch_each(
        "INSERT INTO batch_outcomes (batch, step, failed, count, highest, items, data) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        rows,
    )
    return counts


def _runs(outcomes: Iterable[ItemOutcome]) -> Iterator[list[ItemOutcome]]:
    alike = defaultdict(list)
    for outcome in sorted(outcomes):
        alike[outcome.item // _BLOCK, outcome.failed].append(outcome)
    for group in alike.values():
        start = size = 0
        for end, (_, _, data) in enumerate(group, 1):
            size += len(data) if isinstance(data, bytes) else sum(map(len, data))
            if size >= RUN_BYTES or end == len(group):
                yield group[start:end]
                start, size = end, 0


async def page_as_ended(db: Transaction, batch: StoredBatch, after: int) -> Page:
    """Its place is a step."""
    sizes = await db.fetch(
        f"SELECT step, length(data) + count * {_OUTCOME_COST} FROM batch_outcomes "
        f"WHERE {_COUNTING} AND step > ? ORDER BY step LIMIT 256",
        *(batch.number, batch.steps, batch.retried, after),
    )
    steps = [row[0] for row in up_to(_PAGE_BYTES, sizes)]
    return Page(await _outcomes(db, batch, steps), steps[-1] if steps else after)


async def page_in_order(db: Transaction, batch: StoredBatch, first: int) -> Page:
    """Its place is an index. It ends at an item that has yet to end, and leaves out those cancelled."""
    end = min((first // _BLOCK + 1) * _BLOCK, batch.total)
    rows = await db.fetch(
        "SELECT step, length(data), items FROM batch_outcomes "
        f"WHERE {_COUNTING.replace('step', '+step')} AND highest >= ? AND highest < ?",
        *(batch.number, batch.steps, batch.retried, first, end),
    )
    row_of = {item: row for row in rows for item in plain.unpack(row[2])}
    steps, size, place = set(), 0, first
    while place < end and ((row := row_of.get(place)) is not None or batch.stopped):
        if row is not None and row[0] not in steps:
            if size >= _BLOCK_BYTES:
                break
            steps.add(row[0])
            size += row[1]
        place += 1
    outcomes = sorted(each for each in await _outcomes(db, batch, list(steps)) if first <= each[0] < place)
    is_whole = batch.stopped or len(outcomes) == place - first  # else a failure was retried meanwhile
    return Page(outcomes, place) if is_whole else Page([], first)


async def _outcomes(db: Transaction, batch: StoredBatch, steps: list[int]) -> list[tuple[int, bool, Payload]]:
    query = "SELECT failed, items, data FROM batch_outcomes WHERE batch = ? AND step IN ? ORDER BY step"
    return [
        (item, bool(failed), value)
        for failed, items, data in (await db.fetch(query, batch.number, steps) if steps else ())
        for item, value in zip(plain.unpack(items), plain.unpack(data), strict=True)
    ]


async def remove_some(db: Transaction) -> bool:
    """Remove rows of a batch that was deleted or has expired, and its own last. False if there is none."""
    if not (gone := await select(db, "name IS NULL LIMIT 1")):
        return False
    number = gone[0].number
    for table, key in ("batch_outcomes", "step"), ("batch_inputs", "first"):
        query = f"SELECT {key}, length(data) FROM {table} WHERE batch = ? ORDER BY {key} LIMIT ?"
        if rows := up_to(_BYTES_AT_A_TIME, await db.fetch(query, number, _ROWS_AT_A_TIME)):
            await db.fetch(f"DELETE FROM {table} WHERE batch = ? AND {key} <= ?", number, rows[-1][0])
            return True
    await db.fetch("DELETE FROM batches WHERE number = ?", number)
    return True

"""The store of batches, and every change that one can go through.

A write that failed may have been committed all the same, so each is safe to repeat.
"""

import copy
import secrets
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aiokt.wire.codecs import plain
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.batches import ITEM_LIMIT, BatchSettings
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import batch_tables
from aiokt_gateway.store.batch_tables import ItemOutcome, Page, StoredBatch, not_found
from aiokt_gateway.store.database import FORGETTING_JOBS, Database, Fence, Transaction
from aiokt_gateway.store.job_tables import KEPT_FOR

__all__ = ["TORN_DOWN", "Advance", "BatchStore", "InputRun", "ItemOutcome", "Page", "StoredBatch"]

T = TypeVar("T")
Changes = dict[str, Any]

UNFINISHED_LIMIT = 100  # batches of one service
TORN_DOWN = "torn down"
_OF_ONE_KEY = 10  # of a service's unfinished batches, so that no customer takes them all
_UNFINISHED = (
    "namespace = ? AND name IS NOT NULL AND service = ? AND stopped IS NULL "
    "AND (sealed = 0 OR idle_since IS NULL)"
)
_FAILURES = "batch_outcomes WHERE batch = ? AND failed = 1"


class InputRun(NamedTuple):
    first: int
    data: bytes  # a packed list of each item's arguments


class Advance(NamedTuple):
    """What a driver commits in one go."""

    outcomes: Sequence[ItemOutcome]
    checkpoint: bytes
    retaken: int | None  # the step of the failures that the checkpoint now has as items to run


class BatchStore:
    def __init__(self, database: Database, clock: Callable[[], float], directory: Path | None = None) -> None:
        """`directory` has the database, if that is embedded."""
        self._directory = directory
        self.clock = clock
        self._database = database
        self._fence: Fence | None = None

    def fenced(self, fence: Fence) -> "BatchStore":
        """For an owner, whose writes raise `Superseded` once the shard has another epoch."""
        store = copy.copy(self)
        store._fence = fence
        return store

    async def named(self, namespace: str, name: str) -> StoredBatch:
        if not (found := await self._select("namespace = ? AND name = ?", namespace, name)):
            raise not_found(namespace, name)
        return found[0]

    async def get(self, key: ServiceKey, id: str) -> StoredBatch:
        return _found(key, await self._database.run(lambda db: batch_tables.get(db, key, id)))

    async def newest(self, namespace: str, service: str | None, limit: int) -> list[StoredBatch]:
        where = "namespace = ? AND name IS NOT NULL AND service = coalesce(?, service)"
        return await self._select(f"{where} ORDER BY number DESC LIMIT ?", namespace, service, limit)

    async def busy(self) -> list[StoredBatch]:
        return await self._select("idle_since IS NULL")

    async def open(
        self,
        key: ServiceKey,
        service_created: float,
        name: str,
        method: str,
        settings: BatchSettings,
        key_prefix: str = "",
    ) -> StoredBatch:
        """Make it, or else give it these settings, and let it go on if a teardown had stopped it.

        `key_prefix` begins the names of one API key's batches, if this is one.
        """
        id, now = secrets.token_hex(12), self.clock()

        async def work(db: Transaction) -> StoredBatch | Exception:
            named = "namespace = ? AND name = ?", key.namespace, name
            changes: Changes = {"settings": settings}
            if not (found := await batch_tables.select(db, *named)):
                names = [
                    row[0] for row in await db.fetch(f"SELECT name FROM batches WHERE {_UNFINISHED}", *key)
                ]
                if key_prefix and sum(each.startswith(key_prefix) for each in names) >= _OF_ONE_KEY:
                    return LimitExceeded(
                        f"this API key has {_OF_ONE_KEY} unfinished batches here; wait, or delete some"
                    )
                if len(names) >= UNFINISHED_LIMIT:
                    return LimitExceeded(
                        f"{key.name} has {UNFINISHED_LIMIT} unfinished batches; wait, or delete some"
                    )
                await db.fetch(
                    "INSERT INTO batches (id, namespace, service, name, method, service_created, created) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    *(id, *key, name, method, service_created, now),
                )
                found = await batch_tables.select(db, *named)
            if (batch := found[0]).id != id and (refusal := _misfit(batch, key, method, settings)):
                return refusal
            if batch.stopped in (None, TORN_DOWN):
                changes |= {"stopped": None, **_moving_to(batch, service_created)}
            return await batch_tables.update(db, batch, now, **changes)

        return await self._write(key, work)

    async def add_inputs(
        self, key: ServiceKey, id: str, run: InputRun, count: int, *, last: bool
    ) -> tuple[StoredBatch, bool]:
        """Takes them, and says so, only if they are the very next and the batch is open for more."""
        taken = False

        async def change(db: Transaction, batch: StoredBatch) -> Changes:
            nonlocal taken
            taken = run.first == batch.total and not (batch.sealed or batch.stopped)
            if taken and count:
                await self._require_room(db)
                query = "INSERT INTO batch_inputs (batch, first, data) VALUES (?, ?, ?)"
                await db.fetch(query, batch.number, *run)
            size = batch.bytes + len(run.data)
            return {"total": batch.total + count, "sealed": int(last), "bytes": size} if taken else {}

        if run.first + count > ITEM_LIMIT:
            raise LimitExceeded(f"a batch holds at most {ITEM_LIMIT:,} items; put several inputs in each")
        return await self._change(key, id, change), taken

    async def inputs(self, batch: StoredBatch, item: int) -> InputRun:
        """The run that has this item."""
        query = (
            "SELECT first, data FROM batch_inputs WHERE batch = ? AND first <= ? ORDER BY first DESC LIMIT 1"
        )
        if not (rows := await self._database.run(lambda db: db.fetch(query, batch.number, item))):
            raise not_found(batch.namespace)
        return InputRun(*rows[0])

    async def checkpoint(self, batch: StoredBatch) -> bytes | None:
        query = "SELECT checkpoint FROM batches WHERE number = ?"
        rows = await self._database.run(lambda db: db.fetch(query, batch.number))
        return rows[0][0] if rows else None

    async def advance(self, known: StoredBatch, advance: Advance) -> StoredBatch:
        """Changes nothing if it has been stopped, or advanced, since it was as `known`."""

        async def change(db: Transaction, batch: StoredBatch) -> Changes:
            if (batch.stops, batch.commits) != (known.stops, known.commits):
                return {}
            await self._require_room(db)
            counts = await batch_tables.add_outcomes(db, batch, advance.outcomes)
            await db.fetch(
                "UPDATE batches SET checkpoint = ? WHERE number = ?", advance.checkpoint, batch.number
            )
            if advance.retaken is not None:
                where, values = (
                    "FROM batch_outcomes WHERE batch = ? AND step = ?",
                    (batch.number, advance.retaken),
                )
                counts["bytes"] -= (await db.fetch(f"SELECT length(data) {where}", *values))[0][0]
                await db.fetch(f"DELETE {where}", *values)
            return {**counts, "commits": batch.commits + 1}

        return await self._change(known.service_key, known.id, change)

    async def to_retry(self, batch: StoredBatch) -> tuple[int | None, list[int]]:
        """The first step of failures that are to run again, and its items."""
        query = f"SELECT step, items FROM {_FAILURES} AND step <= ? ORDER BY step LIMIT 1"
        rows = await self._database.run(lambda db: db.fetch(query, batch.number, batch.retried))
        return (rows[0][0], plain.unpack(rows[0][1])) if rows else (None, [])

    async def failures(self, batch: StoredBatch, skip: int, limit: int) -> list[tuple[int, bytes]]:
        """Failed items with their failures, in the order in which they ended."""

        async def work(db: Transaction) -> list[tuple[int, bytes]]:
            query = f"SELECT step, count FROM {_FAILURES} AND step > ? ORDER BY step LIMIT ?"
            found, passed = list[tuple[int, bytes]](), 0
            for step, count in await db.fetch(query, batch.number, batch.retried, skip + limit):
                if passed + count > skip and len(found) < limit:
                    query = f"SELECT items, data FROM {_FAILURES} AND step = ?"
                    for row in await db.fetch(query, batch.number, step):
                        found += list(zip(*map(plain.unpack, row), strict=True))[max(skip - passed, 0) :]
                passed += count
            return found[:limit]

        return await self._database.run(work)

    async def retry(self, key: ServiceKey, id: str, service_created: float, step: int) -> StoredBatch:
        """The items that had failed by `step` are to run again, and those that were cancelled."""

        async def change(db: Transaction, batch: StoredBatch) -> Changes:
            retried = max(batch.retried, min(step, batch.steps))
            query = f"SELECT coalesce(sum(count), 0) FROM {_FAILURES} AND step > ?"
            ((failed,),) = await db.fetch(query, batch.number, retried)
            return {"retried": retried, "failed": int(failed), "stopped": None} | _moving_to(
                batch, service_created
            )

        return await self._change(key, id, change)

    async def stop(
        self, key: ServiceKey, id: str, how: str, *, unless_of: float | None = None
    ) -> StoredBatch:
        """Harmless once it has ended, or if it belongs to the service that was created at `unless_of`."""

        async def change(_: Transaction, batch: StoredBatch) -> Changes:
            if batch.stopped == how or (batch.sealed and not batch.unfinished):
                return {}
            if how == TORN_DOWN and (batch.stopped or batch.service_created == unless_of):
                return {}
            return {"stopped": how, "stops": batch.stops + 1}

        return await self._change(key, id, change)

    async def unfinished(self, key: ServiceKey) -> list[StoredBatch]:
        return await self._select(_UNFINISHED, *key)

    async def delete(self, key: ServiceKey, id: str, *, idle_before: float | None = None) -> StoredBatch:
        """Its name is free at once. `remove_deleted` frees its space."""

        async def change(_: Transaction, batch: StoredBatch) -> Changes:
            if idle_before is not None and (batch.idle_since is None or batch.idle_since >= idle_before):
                return {}
            return {"name": None, "stopped": "cancelled", "stops": batch.stops + 1}

        return await self._change(key, id, change)

    async def forget_old(self, now: float) -> None:
        """Any gateway may, for all."""
        before = now - KEPT_FOR
        for batch in await self._select("idle_since < ? AND name IS NOT NULL LIMIT 100", before):
            await self.delete(batch.service_key, batch.id, idle_before=before)
        if await self._select("name IS NULL LIMIT 1"):
            await self.remove_deleted()

    async def remove_deleted(self) -> None:
        while await self._database.run(batch_tables.remove_some, [FORGETTING_JOBS]):
            pass

    async def page(self, key: ServiceKey, id: str, place: int, *, ordered: bool) -> tuple[StoredBatch, Page]:
        """The outcomes from a place on, as of the batch's row."""
        read = batch_tables.page_in_order if ordered else batch_tables.page_as_ended

        async def work(db: Transaction) -> tuple[StoredBatch, Page] | None:
            batch = await batch_tables.get(db, key, id)
            found = None if batch is None else (batch, await read(db, batch, place))
            return found if await batch_tables.get(db, key, id) else None  # its rows may have begun to go

        return _found(key, await self._database.run(work))

    async def _require_room(self, db: Transaction) -> None:
        if self._directory is not None:
            await batch_tables.require_room(db, self._directory)

    async def _select(self, where: str, *values: object) -> list[StoredBatch]:
        return await self._database.run(lambda db: batch_tables.select(db, where, *values))

    async def _write(self, key: ServiceKey, work: Callable[[Transaction], Awaitable[T | Exception]]) -> T:
        outcome = await self._database.run(work, [shard_of(*key)], self._fence)
        assert not isinstance(outcome, Exception)  # it would have been raised
        return outcome

    async def _change(
        self, key: ServiceKey, id: str, change: Callable[[Transaction, StoredBatch], Awaitable[Changes]]
    ) -> StoredBatch:
        async def work(db: Transaction) -> StoredBatch | Exception:
            if (batch := await batch_tables.get(db, key, id)) is None:
                return not_found(key.namespace)
            changes = await change(db, batch)
            return await batch_tables.update(db, batch, self.clock(), **changes) if changes else batch

        return await self._write(key, work)


def _found(key: ServiceKey, found: T | None) -> T:
    if found is None:
        raise not_found(key.namespace)
    return found


def _moving_to(batch: StoredBatch, service_created: float) -> Changes:
    """What an earlier service of that name was running is over, even if its teardown was never stored."""
    return {
        "service_created": service_created,
        "stops": batch.stops + (batch.service_created != service_created),
    }


def _misfit(batch: StoredBatch, key: ServiceKey, method: str, settings: BatchSettings) -> Exception | None:
    if (batch.service, batch.method) != (key.name, method):
        difference = f"is one of {'.'.join(filter(None, (batch.service, batch.method)))}"
    elif batch.settings.codec != settings.codec:
        difference = f"has serialization={batch.settings.codec!r}"
    else:
        return None
    return ValueError(f"the batch {batch.name!r} {difference}; choose another name, or delete that batch")

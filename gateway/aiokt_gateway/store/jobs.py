"""The store of jobs, and every change of state that one can go through.

queued ⇄ running → succeeded, failed or cancelled. Only `start` leads to running, and only from queued,
so whoever it answers is the only one who may run the job. A write that failed may have been committed all
the same, so each is safe to repeat.
"""

import asyncio
import copy
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from aiokt.wire.codecs import plain
from aiokt.wire.schema.backup import SavedJob
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import job_tables
from aiokt_gateway.store.database import (
    FORGETTING_JOBS,
    RESTORING_JOBS,
    Database,
    Fence,
    Row,
    Transaction,
)
from aiokt_gateway.store.job_tables import IN_DOUBT, LOG_LIMIT, JobSettings, StoredJob

__all__ = ["IN_DOUBT", "LOG_LIMIT", "JobSettings", "JobStore", "StoredJob"]

T = TypeVar("T")
Item = TypeVar("Item")


class _Watchers:
    def __init__(self) -> None:
        self.events: WeakValueDictionary[int, asyncio.Event] = WeakValueDictionary()
        self._unsure: set[int] = set()

    def tell(self, numbers: Collection[int], change: "asyncio.Future[Any]") -> None:
        """A change that failed may have been made. Its watchers look again once the database answers."""
        self._unsure.update(number for number in numbers if number in self.events)
        while self._unsure and not change.exception():
            if (event := self.events.pop(self._unsure.pop(), None)) is not None:
                event.set()

    async def told_of(self, numbers: Collection[int], change: "asyncio.Future[T]") -> T:
        """They hear of it even if our caller has left."""
        change.add_done_callback(partial(self.tell, numbers))
        return await asyncio.shield(change)


class JobStore:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._database = database
        self._clock = clock
        self._watchers = _Watchers()
        self._fence: Fence | None = None

    def fenced(self, shard: int, epoch: int) -> "JobStore":
        """The same store, but an owner's writes raise `Superseded` once the shard has another epoch."""
        view = copy.copy(self)
        view._fence = Fence(shard, epoch)
        return view

    @property
    def database(self) -> Database:
        """Batches are kept there too."""
        return self._database

    async def aclose(self) -> None:
        await self._database.aclose()

    def next_change(self, job: StoredJob) -> asyncio.Event:
        """Set when this gateway may have ended the job or added output. Take it before reading."""
        return self._watchers.events.setdefault(job.number, asyncio.Event())

    async def add(
        self, key: ServiceKey, id: str, method: str, settings: JobSettings, arguments: bytes
    ) -> StoredJob:
        """Gives the job that has this id, if there is one."""
        return await self._write(
            key, job_tables.add, job_tables.NewJob(key, id, method, settings, arguments, self._clock())
        )

    async def get(self, namespace: str, id: str) -> StoredJob:
        return await self._database.run_together(job_tables.get, (namespace, id))

    async def newest(self, namespace: str, service: str | None, limit: int) -> list[StoredJob]:
        if service is None:  # with the `+`, it walks back from the newest row and sorts nothing
            return await self._select("+namespace = ? ORDER BY number DESC LIMIT ?", namespace, limit)
        return await self._select(
            f"{job_tables.OF_SERVICE} ORDER BY number DESC LIMIT ?", namespace, service, limit
        )

    async def running(self, among: Callable[[ServiceKey], bool] = lambda _: True) -> list[StoredJob]:
        jobs = await self._select("ended IS NULL AND state = 'running' ORDER BY +number")
        return [job for job in jobs if among(job.service_key)]

    async def busy_services(self) -> list[ServiceKey]:
        rows = await self._fetch("SELECT namespace, service FROM queues WHERE unfinished > 0")
        return [ServiceKey(*row) for row in rows]

    async def upcoming(
        self, key: ServiceKey, limit: int, taken: Collection[int]
    ) -> tuple[list[StoredJob], int]:
        """The queued jobs whose turn it is, and how many of the service's are unfinished."""
        where = f"{job_tables.QUEUED} AND due <= ? AND NOT (number IN ?) ORDER BY due, number LIMIT ?"
        values = (*key, self._clock(), list(taken), limit)

        async def upcoming(db: Transaction) -> tuple[list[StoredJob], int]:
            queue = await db.fetch(f"SELECT unfinished FROM queues WHERE {job_tables.OF_SERVICE}", *key)
            unfinished = queue[0][0] if queue else 0
            return await job_tables.select(db, where, *values) if limit and unfinished else [], unfinished

        return await self._database.run(upcoming)

    async def start(self, job: StoredJob, key: str, holders: dict[str, str]) -> bytes | None:
        """Gives its arguments, or None if it is no longer as `job` shows it, nor running under `key`."""
        return await self._write(
            job.service_key, job_tables.start, job_tables.JobStart(job, key, holders, self._clock())
        )

    async def requeue(self, job: StoredJob, key: str, *, delay: float, ran: bool) -> None:
        """It gets the settings that `job` has."""
        due, settings = self._clock() + delay if delay else 0.0, json.dumps(vars(job.settings))
        values = due, due, int(not ran), settings, job.number, key
        await self._write(job.service_key, job_tables.requeue, values)

    async def end(self, job: StoredJob, state: str, outcome: bytes) -> bool:
        """False if it had ended in another state."""
        return await self._end(job.service_key, [job.number], state, outcome)

    async def cancel_all(self, key: ServiceKey, failure: bytes) -> None:
        select = "SELECT number FROM jobs WHERE"
        query = f"{select} {job_tables.QUEUED} UNION ALL {select} {job_tables.RUNNING}"
        rows = await self._write(key, job_tables.fetch, (query, *key, *key))
        for start in range(0, len(rows), job_tables.AT_A_TIME):
            await self._end(
                key, [row[0] for row in rows[start : start + job_tables.AT_A_TIME]], "cancelled", failure
            )

    async def fail_overdue(self, failure: bytes, services: Collection[ServiceKey]) -> None:
        query = "SELECT namespace, service, number FROM jobs WHERE state = 'queued' AND deadline < ?"
        overdue = defaultdict(list)
        for namespace, service, number in await self._fetch(query, self._clock()):
            overdue[ServiceKey(namespace, service)].append(number)
        for key in overdue.keys() & services:
            numbers = overdue[key]
            for start in range(0, len(numbers), job_tables.AT_A_TIME):
                await self._end(
                    key, numbers[start : start + job_tables.AT_A_TIME], "failed", failure, ["queued"]
                )

    async def outcome(self, job: StoredJob) -> bytes:
        """Of a job that has ended: its results, or its failure."""
        return await self._database.run_together(job_tables.outcome, job)

    async def forget_old(self) -> None:
        """Any gateway may, for all."""
        forget = partial(job_tables.forget_some, before=self._clock() - job_tables.KEPT_FOR)
        while await self._watchers.told_of((), self._database.run(forget)):
            pass

    async def add_output(self, job: StoredJob, stream: str, seen: int, output: list[Any]) -> None:
        """`stream` is one pod's part of one attempt, and `seen` how far that has got."""
        change = self._write(
            job.service_key,
            job_tables.add_output,
            job_tables.JobOutput(job.number, stream, seen, plain.pack(output)),
        )
        await self._watchers.told_of([job.number], change)

    async def output_seen(self, job: StoredJob, stream: str) -> int:
        rows = await self._fetch(job_tables.LAST_SEEN, job.number, stream)
        return rows[0]["seen"] if rows else 0

    async def output(self, job: StoredJob, after: int) -> tuple[list[Any], int]:
        """The batches that follow the place `after`, and the place where they end."""
        query = "SELECT number, data FROM output WHERE job = ? AND number > ? ORDER BY number"
        rows = await self._fetch(query, job.number, after)
        return [batch for _, data in rows for batch in plain.unpack(data)], rows[-1][0] if rows else after

    async def page(self, namespace: str, before: int | None) -> tuple[list[SavedJob], int | None]:
        """The newest jobs `before` a place, each whole as of one moment, and the place to go on from."""
        place = 2**63 - 1 if before is None else before
        return await self._database.run(lambda db: job_tables.page(db, namespace, place))

    async def restore(
        self, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, *, dry_run: bool
    ) -> list[str]:
        """Add those that it lacks, the newest first. None can run: an unfinished one fails with `doubt`.

        Says of each whether it was "restored", "in doubt", "kept" or "expired".
        """
        restore = partial(
            job_tables.restore,
            namespace=namespace,
            jobs=jobs,
            doubt=doubt,
            dry_run=dry_run,
            now=self._clock(),
        )
        locks = {RESTORING_JOBS, *(shard_of(namespace, job.service) for job in jobs)}
        return await self._database.run(restore, locks)

    async def forget_doubt(self, job: StoredJob) -> None:
        query = "DELETE FROM jobs WHERE number = ? AND key = ?"
        await self._database.run_together(job_tables.fetch, (query, job.number, IN_DOUBT), [FORGETTING_JOBS])

    async def _fetch(self, query: str, *values: object) -> Sequence[Row]:
        return await self._database.run_together(job_tables.fetch, (query, *values))

    async def _select(self, where: str, *values: object) -> list[StoredJob]:
        return await self._database.run(lambda db: job_tables.select(db, where, *values))

    def _write(
        self,
        key: ServiceKey,
        work: Callable[[Transaction, list[Item]], Awaitable[Sequence[T | Exception]]],
        item: Item,
    ) -> "asyncio.Future[T]":
        return self._database.run_together(work, item, [shard_of(*key)], self._fence)

    async def _end(
        self,
        key: ServiceKey,
        numbers: list[int],
        state: str,
        outcome: bytes,
        sources: Collection[str] = ("queued", "running"),
    ) -> bool:
        change = self._write(
            key, job_tables.end, job_tables.JobEnd(numbers, sources, state, outcome, self._clock())
        )
        return await self._watchers.told_of(numbers, change)

"""The store of jobs, and every change of state that one can go through.

queued ⇄ running → succeeded, failed or cancelled. Only `start` leads to running, and only from queued,
so whoever it answers is the only one who may run the job. A write that failed may have been committed all
the same, so each is safe to repeat.
"""

import asyncio
import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from aiokt.wire.codecs import plain
from aiokt.wire.errors import JobNotFound
from aiokt.wire.protocol.frames import LOWEST_PRIORITY
from aiokt.wire.schema.backup import SavedJob
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import job_backups, job_tables
from aiokt_gateway.store.database import FORGETTING_JOBS, RESTORING_JOBS, Database, Fence, Row, Transaction
from aiokt_gateway.store.job_backups import IN_DOUBT
from aiokt_gateway.store.job_tables import AT_A_TIME, DELAYED, LOG_LIMIT, OF_SERVICE, Ending, Upcoming
from aiokt_gateway.store.job_watches import JobWatch, Watches
from aiokt_gateway.store.schedules import ScheduleStore
from aiokt_gateway.store.stored_job import JobSettings, StoredJob

__all__ = ["IN_DOUBT", "LOG_LIMIT", "JobSettings", "JobStore", "StoredJob"]

T = TypeVar("T")
Item = TypeVar("Item")

_SMALL_OUTCOME, _ENDINGS_AT_ONCE = 4096, 500


class JobStore:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._database = database
        self._watches = Watches()
        self._fence: Fence | None = None

    @property
    def schedules(self) -> ScheduleStore:
        return ScheduleStore(self._database, self._fence)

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

    def watching(self, namespace: str, ids: Collection[str]) -> contextlib.AbstractContextManager[JobWatch]:
        return self._watches.watching(namespace, ids)

    def add(
        self,
        key: ServiceKey,
        id: str,
        method: str,
        settings: JobSettings,
        arguments: bytes,
        fingerprint: str | None = None,
    ) -> "asyncio.Future[StoredJob]":
        """Gives the job that has this id, if there is one."""
        job = job_tables.NewJob(key, id, method, settings, arguments, self.clock(), fingerprint)
        return self._write(key, job_tables.add, job)

    async def get(self, namespace: str, id: str) -> StoredJob:
        return await self._database.run_together(job_tables.get, (namespace, id))

    async def newest(
        self,
        namespace: str,
        service: str | None,
        limit: int,
        state: str | None = None,
        before: int | None = None,
    ) -> list[StoredJob]:
        """`before` is a job's number."""
        where, values = _among(namespace, service)
        if state is not None:
            where, values = f"{where} AND +state = ?", [*values, state]
        place = 2**63 - 1 if before is None else before
        return await self._select(
            f"{where} AND number < ? ORDER BY number DESC LIMIT ?", *values, place, limit
        )

    async def totals(self, namespace: str, service: str | None) -> dict[str, int]:
        where, values = _among(namespace, service)
        query = f"SELECT state, count(*) FROM jobs WHERE {where} GROUP BY state"
        return dict(map(tuple, await self._fetch(query, *values)))

    async def running(self, among: Callable[[ServiceKey], bool] = lambda _: True) -> list[StoredJob]:
        jobs = await self._select("ended IS NULL AND state = 'running' ORDER BY +number")
        return [job for job in jobs if among(job.service_key)]

    async def busy_services(self) -> list[ServiceKey]:
        rows = await self._fetch("SELECT namespace, service FROM queues WHERE unfinished > 0")
        return [ServiceKey(*row) for row in rows]

    async def upcoming(self, key: ServiceKey, window: int, taken: Mapping[int, int]) -> Upcoming:
        """The jobs whose turn it is. `taken` has the priority of each that is being run, by its number.

        A job is given while fewer than `window` of those are of its priority or a higher one.
        """
        rooms = []
        for priority, count in sorted(Counter(taken.values()).items(), reverse=True):
            rooms.append((priority, window))
            window -= count
        read = partial(
            job_tables.upcoming, key=key, rooms=[*rooms, (LOWEST_PRIORITY - 1, window)], taken=list(taken)
        )
        found = await self._database.run(read)
        if found.next_due is None or found.next_due > (now := self.clock()):
            return found
        due = f"SELECT number FROM jobs WHERE {DELAYED} AND due <= ? ORDER BY due LIMIT {AT_A_TIME}"
        await self._write(
            key, job_tables.fetch, (f"UPDATE jobs SET delayed = 0 WHERE number IN ({due})", *key, now)
        )
        return await self._database.run(read)

    def start(self, job: StoredJob, key: str, holders: dict[str, str]) -> "asyncio.Future[bytes | None]":
        """Gives its arguments, or None if it is no longer as `job` shows it, nor running under `key`."""
        start = job_tables.JobStart(job, key, holders, self.clock())
        return self._write(job.service_key, job_tables.start, start)

    async def requeue(
        self, job: StoredJob, key: str, *, delay: float | None, ran: bool, excused: bool = False
    ) -> None:
        """With no `delay` it keeps its turn. An attempt that is `excused` uses none of its retries."""
        due = None if delay is None else self.clock() + delay
        values = job_tables.JobRequeue(due, int(due is not None), int(not ran), int(excused), job.number, key)
        await self._write(job.service_key, job_tables.requeue, values)

    def end(self, job: StoredJob, state: str, outcome: bytes) -> Awaitable[bool]:
        """False if it had ended in another state."""
        return self._end(job.service_key, {job.number: job.id}, state, outcome)

    async def retry(self, job: StoredJob) -> StoredJob:
        """Queue one that failed or was cancelled as if it were new, unless its id is another's by now."""
        retry = partial(job_tables.retry, job=job, now=self.clock())
        change = self._database.run(retry, [shard_of(*job.service_key), FORGETTING_JOBS], self._fence)
        return cast(StoredJob, await change)

    async def delete(self, job: StoredJob) -> None:
        """Of one that has ended."""
        query = "DELETE FROM jobs WHERE number = ? AND ended IS NOT NULL"
        await self._database.run_together(job_tables.fetch, (query, job.number), [FORGETTING_JOBS])

    async def cancel_all(self, key: ServiceKey, failure: bytes) -> None:
        kinds = job_tables.READY, DELAYED, job_tables.RUNNING
        query = " UNION ALL ".join(f"SELECT number, id FROM jobs WHERE {kind}" for kind in kinds)
        rows = await self._write(key, job_tables.fetch, (query, *key * len(kinds)))
        for start in range(0, len(rows), AT_A_TIME):
            await self._end(key, dict(map(tuple, rows[start : start + AT_A_TIME])), "cancelled", failure)

    async def fail_overdue(self, failure: bytes, services: Collection[ServiceKey]) -> None:
        query = "SELECT namespace, service, number, id FROM jobs WHERE state = 'queued' AND deadline < ?"
        overdue = defaultdict(list)
        for namespace, service, number, id in await self._fetch(query, self.clock()):
            overdue[ServiceKey(namespace, service)].append((number, id))
        for key in overdue.keys() & services:
            for start in range(0, len(overdue[key]), AT_A_TIME):
                await self._end(
                    key, dict(overdue[key][start : start + AT_A_TIME]), "failed", failure, ["queued"]
                )

    async def endings(
        self, namespace: str, ids: Collection[str]
    ) -> AsyncGenerator[dict[str, Ending | JobNotFound], None]:
        """Of each of these jobs once, as they end."""
        left = set(ids)
        with self.watching(namespace, left) as watch:
            while left:
                changed = list(await watch.changes() & left)
                for start in range(0, len(changed), _ENDINGS_AT_ONCE):
                    some = changed[start : start + _ENDINGS_AT_ONCE]
                    read = partial(job_tables.endings, namespace=namespace, ids=some, small=_SMALL_OUTCOME)
                    if ended := await self._database.run(read):
                        left.difference_update(ended)
                        yield ended

    async def outcome(self, job: StoredJob) -> bytes:
        """Of a job that has ended: its results, or its failure."""
        return await self._database.run_together(job_tables.outcome, job)

    async def forget_old(self, now: float) -> None:
        """Any gateway may, for all."""
        forget = partial(job_tables.forget_some, before=now - job_tables.KEPT_FOR)
        while await self._watches.told_of("", (), self._database.run(forget)):
            pass

    async def add_output(self, job: StoredJob, stream: str, seen: int, output: list[Any]) -> None:
        """`stream` is one pod's part of one attempt, and `seen` how far that has got."""
        change = self._write(
            job.service_key,
            job_tables.add_output,
            job_tables.JobOutput(job.number, stream, seen, plain.pack(output)),
        )
        await self._watches.told_of(job.namespace, [job.id], change)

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
        return await self._database.run(lambda db: job_backups.page(db, namespace, place))

    async def restore(
        self, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, *, dry_run: bool
    ) -> list[str]:
        """Add those that it lacks, the newest first. None can run: an unfinished one fails with `doubt`.

        Says of each whether it was "restored", "in doubt", "kept" or "expired".
        """
        restore = partial(
            job_backups.restore,
            namespace=namespace,
            jobs=jobs,
            doubt=doubt,
            dry_run=dry_run,
            now=self.clock(),
        )
        locks = {RESTORING_JOBS, *(shard_of(namespace, job.service) for job in jobs)}
        return await self._database.run(restore, locks)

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

    def _end(
        self,
        key: ServiceKey,
        ids: dict[int, str],
        state: str,
        outcome: bytes,
        sources: Collection[str] = ("queued", "running"),
    ) -> Awaitable[bool]:
        end = job_tables.JobEnd(list(ids), sources, state, outcome, self.clock())
        return self._watches.told_of(key.namespace, ids.values(), self._write(key, job_tables.end, end))


def _among(namespace: str, service: str | None) -> tuple[str, list[str]]:
    """With the `+`, a list walks back from the newest row and sorts nothing."""
    return ("+namespace = ?", [namespace]) if service is None else (OF_SERVICE, [namespace, service])

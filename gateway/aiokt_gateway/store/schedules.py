"""The store of schedules. A tick's job is added in the commit that moves its schedule on, so just once."""

import base64
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import job_tables
from aiokt_gateway.store.database import Database, Fence, Transaction
from aiokt_gateway.store.job_tables import OF_SERVICE, NewJob
from aiokt_gateway.store.stored_job import JobSettings

T = TypeVar("T")

SCHEDULES_LIMIT = 100  # of one service
_THIS = f"{OF_SERVICE} AND name = ?"


class StoredSchedule(NamedTuple):
    key: ServiceKey
    spec: ScheduleSpec
    next_tick: float
    planned: float  # when that was worked out
    last_job: str | None = None
    skipped: int = 0


class Plan(NamedTuple):
    """What is to become of a schedule that is due."""

    ticks: Sequence[float]
    next_tick: float
    now: float


class ScheduleStore:
    def __init__(self, database: Database, fence: Fence | None = None) -> None:
        self._database = database
        self._fence = fence

    async def outlook(self) -> dict[ServiceKey, tuple[float, float]]:
        """For each service that has any: its next tick, and when one of them was last planned."""
        query = "SELECT namespace, service, min(next_tick), max(planned) FROM schedules GROUP BY 1, 2"
        rows = await self._database.run(lambda db: db.fetch(query))
        return {ServiceKey(row[0], row[1]): (row[2], row[3]) for row in rows}

    async def of_service(self, key: ServiceKey) -> list[StoredSchedule]:
        return await self._database.run(lambda db: _select(db, OF_SERVICE, *key))

    async def of_namespace(self, namespace: str) -> list[StoredSchedule]:
        return await self._database.run(lambda db: _select(db, "namespace = ?", namespace))

    def put(self, new: StoredSchedule, *, replace: bool = True) -> Awaitable[StoredSchedule]:
        """One that it replaces keeps its history, and if their times are the same, a tick that is due."""

        async def put(db: Transaction) -> StoredSchedule:
            stored, name = new, (*new.key, new.spec.name)
            for old in await _select(db, _THIS, *name):
                if not replace:
                    return old
                same_times = (old.spec.cron, old.spec.timezone) == (new.spec.cron, new.spec.timezone)
                stored = old._replace(spec=new.spec) if same_times else StoredSchedule(*new[:4], *old[4:])
                await db.fetch(f"DELETE FROM schedules WHERE {_THIS}", *name)
            ((count,),) = await db.fetch(f"SELECT count(*) FROM schedules WHERE {OF_SERVICE}", *new.key)
            if count >= SCHEDULES_LIMIT:
                raise LimitExceeded(f"{new.key.name} has {count} schedules, and may have no more")
            await db.fetch(
                "INSERT INTO schedules (namespace, service, name, spec, next_tick, planned, last_job, "
                "skipped) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                *(*name, json.dumps(dataclass_codec.dump(new.spec)), *stored[2:]),
            )
            return stored

        return self._write(new.key, put)

    async def delete(self, key: ServiceKey, name: str) -> None:
        await self._write(key, lambda db: db.fetch(f"DELETE FROM schedules WHERE {_THIS}", *key, name))

    async def delete_all(self, key: ServiceKey) -> None:
        await self._write(key, lambda db: db.fetch(f"DELETE FROM schedules WHERE {OF_SERVICE}", *key))

    def carry_out(self, schedule: StoredSchedule, plan: Plan) -> Awaitable[list[str]]:
        """Unless the schedule has changed since it was read. Says why each tick that gets no run does not."""

        async def carry_out(db: Transaction) -> list[str]:
            key, spec, last_job, reasons = schedule.key, schedule.spec, schedule.last_job, []
            if await _select(db, _THIS, *key, spec.name) != [schedule]:
                return []
            for tick in plan.ticks:
                if spec.overlap == "skip" and last_job and await _is_unfinished(db, key, last_job):
                    reasons.append(f"its job {last_job} has not ended")
                    continue
                (job,) = await job_tables.add(db, [_job_for(schedule, tick, plan.now)])
                if isinstance(job, Exception):
                    reasons.append(str(job))
                else:
                    last_job = job.id
            await db.fetch(
                f"UPDATE schedules SET next_tick = ?, planned = ?, last_job = ?, skipped = ? WHERE {_THIS}",
                *(plan.next_tick, plan.now, last_job, schedule.skipped + len(reasons), *key, spec.name),
            )
            return reasons

        return self._write(schedule.key, carry_out)

    def _write(self, key: ServiceKey, work: Callable[[Transaction], Awaitable[T]]) -> Awaitable[T]:
        return self._database.run(work, [shard_of(*key)], self._fence)


async def _select(db: Transaction, where: str, *values: object) -> list[StoredSchedule]:
    columns = "namespace, service, spec, next_tick, planned, last_job, skipped"
    rows = await db.fetch(f"SELECT {columns} FROM schedules WHERE {where} ORDER BY name, service", *values)
    return [
        StoredSchedule(ServiceKey(*row[:2]), dataclass_codec.load(ScheduleSpec, json.loads(row[2])), *row[3:])
        for row in rows
    ]


async def _is_unfinished(db: Transaction, key: ServiceKey, id: str) -> bool:
    return any(job.ended is None for job in (await job_tables.by_id(db, [(key.namespace, id)])).values())


def _job_for(schedule: StoredSchedule, tick: float, now: float) -> NewJob:
    key, spec = schedule.key, schedule.spec
    id = f"{key.name}.{spec.name}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(tick))}"
    return NewJob(key, id, spec.method, JobSettings(**spec.settings), base64.b64decode(spec.arguments), now)

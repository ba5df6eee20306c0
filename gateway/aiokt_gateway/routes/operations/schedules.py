"""Schedules. One acts for as long as its service lasts, so making it takes the scope that deploys do."""

import asyncio
import base64
from dataclasses import replace
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.rules import check_name, require
from aiokt.wire.schema.schedules import ScheduleSpec, check_size
from aiokt.wire.schema.timetable import Timetable
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.jobs import check_job
from aiokt_gateway.routes.operations.pools import admit_code
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.schedules import StoredSchedule

_RUNS_SHOWN = 3


@operation("schedules.put", scope="deploy", audited="name")
async def put(context: OperationContext, name: str, schedule: ScheduleSpec) -> Any:
    check_schedule(name, schedule)
    code = admit_code(context, name, schedule.settings.get("options", {}))
    schedule = replace(schedule, refs=(*schedule.refs, *code))
    await keep_refs(context, schedule.refs, "schedule", name)
    return await asyncio.to_thread(
        _row, await context.gateway.jobs.scheduler.put(context.key(name), schedule)
    )


def check_schedule(service: str, schedule: ScheduleSpec) -> None:
    check_name(schedule.name, "a schedule's name")
    settings = dataclass_codec.load(JobSettings, schedule.settings)
    check_job(service, schedule.method, settings)
    require(not settings.delay, "a schedule says when its jobs run, so it takes no delay")
    check_size(
        max(len(base64.b64decode(schedule.arguments, validate=True)), len(schedule.declared or "") // 8)
    )


@operation("schedules.list", scope="deploy")
async def listing(context: OperationContext) -> Any:
    schedules = await context.gateway.jobs.store.schedules.of_namespace(context.namespace)
    return await asyncio.to_thread(lambda: list(map(_row, schedules)))


@operation("schedules.delete", scope="deploy", audited="name schedule")
async def delete(context: OperationContext, name: str, schedule: str) -> None:
    await context.gateway.jobs.scheduler.delete(context.key(name), schedule)


def _row(schedule: StoredSchedule) -> dict[str, Any]:
    """Blocks."""
    spec = schedule.spec
    timetable = Timetable(spec.cron, spec.timezone)
    return {
        **{
            name: getattr(spec, name)
            for name in ("name", "method", "cron", "timezone", "overlap", "declared")
        },
        "service": schedule.key.name,
        "description": timetable.description,
        "next_runs": timetable.runs_from(schedule.next_tick, _RUNS_SHOWN),
        "last_job": schedule.last_job,
        "skipped": schedule.skipped,
    }

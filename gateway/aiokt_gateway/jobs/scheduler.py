"""Turns the ticks of schedules into jobs, for the services that this gateway owns."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

from aiokt.wire.errors import GatewayUnavailable, ServiceNotFound
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.timetable import Timetable
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobStore
from aiokt_gateway.store.schedules import Plan, StoredSchedule

logger = logging.getLogger(__name__)

CAUGHT_UP_WITHIN = 600.0  # ticks that are later than this share one run
_CORRECTION = 3 * 3600.0  # a clock that goes back by more was wrong, and its plans are void


def is_due(next_tick: float, planned: float, now: float) -> bool:
    return next_tick <= now or planned > now + _CORRECTION


def plan_for(schedule: StoredSchedule, now: float) -> Plan:
    """Of one that `is_due`. Blocks."""
    timetable = Timetable(schedule.spec.cron, schedule.spec.timezone)
    ticks = [schedule.next_tick] if schedule.next_tick <= now else []
    for tick in timetable.after(max(schedule.next_tick, now - CAUGHT_UP_WITHIN) if ticks else now):
        if tick > now:
            return Plan(ticks, tick, now)
        ticks.append(tick)
    return Plan(ticks, math.inf, now)


class Scheduler:
    """`queueing` is a block in which a service's owner may add to its work."""

    def __init__(
        self,
        store: JobStore,
        controller: Controller,
        queueing: Callable[[ServiceKey], contextlib.AbstractAsyncContextManager[JobStore]],
    ) -> None:
        self._store = store
        self._controller = controller
        self._queueing = queueing

    async def put(self, key: ServiceKey, spec: ScheduleSpec, *, replace: bool = True) -> StoredSchedule:
        now = self._store.clock()
        tick = await asyncio.to_thread(lambda: next(Timetable(spec.cron, spec.timezone).after(now)))
        async with self._queueing(key) as store:
            service = self._controller.get(key)
            stored = await store.schedules.put(StoredSchedule(key, spec, tick, now), replace=replace)
        service.has_schedules = True
        return stored

    async def delete(self, key: ServiceKey, name: str) -> None:
        async with self._queueing(key) as store:
            await store.schedules.delete(key, name)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1.01 - self._store.clock() % 1)  # ticks fall on whole seconds
            with contextlib.suppress(StoreError):
                await self._look()

    async def _look(self) -> None:
        outlook, now = await self._store.schedules.outlook(), self._store.clock()
        services = list(self._controller.services.values())
        for service in services:
            service.has_schedules = service.key in outlook
        for service in services:
            if service.key in outlook and is_due(*outlook[service.key], now) and not service.stopping:
                try:
                    await self._serve(service, now)
                except (
                    GatewayUnavailable,
                    ServiceNotFound,
                    StoreError,
                ):  # it is tried again, here or elsewhere
                    pass
                except Exception:  # one service's fault must not stop the others' schedules
                    logger.exception("the schedules of %s crashed", service.key)

    async def _serve(self, service: Service, now: float) -> None:
        for schedule in await self._store.schedules.of_service(service.key):
            if is_due(schedule.next_tick, schedule.planned, now):
                plan = await asyncio.to_thread(plan_for, schedule, now)
                async with self._queueing(service.key) as store:
                    reasons = await store.schedules.carry_out(schedule, plan)
                said = f"the schedule {schedule.spec.name}"
                if (late := now - schedule.next_tick) > CAUGHT_UP_WITHIN:
                    service.log_buffer.event(
                        f"{said} is {late / 60:,.0f} minutes late; what it missed runs once"
                    )
                for reason in dict.fromkeys(reasons):
                    service.log_buffer.event(f"{said} skipped a run, since {reason}")

"""The kinds of hold that last as long as something else, and how to tell whether that still exists."""

from collections.abc import Awaitable

from aiokt.wire.errors import JobNotFound
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.data.collector import StillNeeds
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.batches import BatchStore
from aiokt_gateway.store.data_tables import DueHold
from aiokt_gateway.store.jobs import JobStore


def holders_of_data(controller: Controller, jobs: JobStore, batches: BatchStore) -> dict[str, StillNeeds]:
    async def job_exists(hold: DueHold) -> bool:
        return await _is_found(jobs.get(hold.namespace, hold.name))

    async def batch_exists(hold: DueHold) -> bool:
        service, _, id = hold.name.partition("/")
        return await _is_found(batches.get(ServiceKey(hold.namespace, service), id))

    async def is_in_a_schedule(hold: DueHold) -> bool:
        schedules = await jobs.schedules.of_service(ServiceKey(hold.namespace, hold.name))
        return any(hold.id in each.spec.refs for each in schedules)

    async def is_in_a_record(hold: DueHold) -> bool:
        kept = await controller.kept(hold.namespace)
        return kept is None or hold.id in kept.refs

    return {"job": job_exists, "batch": batch_exists, "schedule": is_in_a_schedule, "service": is_in_a_record}


async def _is_found(lookup: Awaitable[object]) -> bool:
    try:
        await lookup
    except JobNotFound:
        return False
    return True

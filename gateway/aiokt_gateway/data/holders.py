"""The kinds of hold that last as long as something else, and how to tell whether that still exists."""

from aiokt.wire.errors import JobNotFound
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.data.collector import StillNeeds
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.store.data_tables import DueHold


def holders_of_data(controller: Controller, jobs: Dispatcher) -> dict[str, StillNeeds]:
    async def job_exists(hold: DueHold) -> bool:
        try:
            await jobs.store.get(hold.namespace, hold.name)
        except JobNotFound:
            return False
        return True

    async def is_in_a_record(hold: DueHold) -> bool:
        kept = await controller.kept(hold.namespace)
        return kept is None or hold.id in kept.refs

    return {"job": job_exists, "service": is_in_a_record}

"""Sessions. Each call of one names its worker, so all that a gateway keeps of it is a count."""

import asyncio
import random
from collections.abc import AsyncGenerator
from typing import Any

from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.protocol.endpoints import Caller, join
from aiokt.wire.schema.loading import WorkerState
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.operations.api_keys import allowed_of
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.routing.origin import Origin


@operation("sessions.hold", scope="call", for_api_keys=True)
async def hold(
    context: OperationContext, name: str, replica: str | None = None, worker: str | None = None
) -> AsyncGenerator[Any, None]:
    """Says which worker it has, and keeps that from a scale-down until it is cancelled."""
    service, returning = context.service(name), worker is not None
    if replica is None or worker is None:
        await allowed_of(context, name, 1, are_jobs=False)
        chosen, worker = await _choose(service, replica)
    else:
        await service.until(lambda: replica not in service.replicas or _has_answered(service, replica))
        service.check_attended()
        chosen = service.replicas[service.router.directory.named(replica, worker).name]
    with chosen.in_session(worker, returning=returning):
        yield {"replica": chosen.name, "worker": worker}
        await asyncio.Event().wait()


def _has_answered(service: Service, replica: str) -> bool:
    return service.replicas[replica].destination.workers is not None


async def _choose(service: Service, wanted: str | None) -> tuple[Replica, str]:
    """The ready worker with the fewest sessions."""
    while True:
        service.require_state("session()")
        split = service.router.split if wanted is None else None
        side = split and split.side_of_next_session()
        ready = [
            (replica, worker)
            for replica in service.replicas.values()
            if (replica.routed if wanted is None else replica.name == wanted and replica.destination.slots)
            if side in (None, replica.destination.side)
            for worker in replica.destination.workers or ()
            if worker.status == "ready"
        ]
        if ready:
            random.shuffle(ready)
            replica, worker = min(ready, key=lambda pair: _load(*pair))
            if split is not None:
                split.count_session(replica.destination)
            return replica, str(worker.life)
        await _wait_for_a_place(service, wanted)


def _load(replica: Replica, worker: WorkerState) -> tuple[float, ...]:
    destination = replica.destination
    sessions = destination.sessions.by_worker
    return (
        worker.is_stuck,
        sessions[str(worker.life)] / destination.weight,
        sessions.total(),
        destination.in_flight,
    )


async def _wait_for_a_place(service: Service, replica: str | None) -> None:
    """As a call would: it wakes the service, and fails if no replica is going to come."""
    service.check_attended()
    caller, origin = Caller(), Origin(service.origins, service.router.submit)
    join(caller, origin)
    request = Request(caller, asyncio.get_running_loop().create_future())
    request.start(service.key.name, "", "", {"probe": True} | ({"replica": replica} if replica else {}), b"")
    try:
        await request.answer
    except Failed as failed:
        failed.reraise()
    finally:
        request.cancel()
        service.router.backlogs.pop(origin, None)
    await asyncio.sleep(0)  # the answer may have come at once

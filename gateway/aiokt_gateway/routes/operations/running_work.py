"""Looking into the work that a service's pods are running."""

import asyncio
from typing import Any

from aiokt.wire.errors import ServiceTimeoutError
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation

_POD_TIMEOUT = 15.0


@operation("calls", scope="deploy")
async def calls(context: OperationContext, name: str) -> list[Any]:
    service = await context.adopted_service(name)
    busy = [replica for replica in service.replicas.values() if replica.destination.in_flight]
    answers = await asyncio.gather(*(ask(service, replica, "calls") for replica in busy))
    return [call for answer in answers for call in answer]


@operation("stacks", scope="deploy")
async def stacks(context: OperationContext, name: str, replica: str | None = None) -> dict[str, str]:
    """Among several, a replica that cannot answer has the reason in place of its stacks."""
    service = await context.adopted_service(name)
    started = [each for _, each in sorted(service.replicas.items()) if each.state or each.destination.life]
    chosen = started if replica is None else [service.replica(replica)]
    answers = await asyncio.gather(*(ask(service, each, "stacks") for each in chosen), return_exceptions=True)
    failures = [answer for answer in answers if isinstance(answer, BaseException)]
    if failures and len(failures) == len(answers):
        raise failures[0]
    return {
        worker: text
        for each, answer in zip(chosen, answers, strict=True)
        for worker, text in (answer if isinstance(answer, dict) else {each.name: f"{answer}\n"}).items()
    }


async def ask(service: Service, replica: Replica, name: str, **arguments: Any) -> Any:
    service.check_is_recent(replica, "seeing or stopping what runs")
    try:
        async with asyncio.timeout(_POD_TIMEOUT):
            return await replica.operate(name, arguments)
    except TimeoutError:
        why = f": {replica.cause}" if replica.cause else ""
        raise ServiceTimeoutError(f"{replica.name} did not answer in {_POD_TIMEOUT:g} s{why}") from None

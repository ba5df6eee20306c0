"""Changing a canary's share. Each goes on if its caller leaves, and may be asked twice."""

from aiokt.wire.errors import Error
from aiokt.wire.schema.rules import check_traffic
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.traffic_share import Canary
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.deploy_reports import outcome_of
from aiokt_gateway.routes.operations.registry import operation


@operation("set_traffic", scope="deploy", audited="name revision percent")
async def set_traffic(context: OperationContext, name: str, revision: int, percent: float) -> None:
    check_traffic(percent)
    service = await context.adopted_service(name)
    await _change(context, service, _canary_of(service, revision).asked_for(percent))


@operation("promote", scope="deploy", audited="name revision")
async def promote(context: OperationContext, name: str, revision: int, wait: bool = True) -> None:
    """Without `wait` it returns once the promotion has begun, and that is stored."""
    service = await context.adopted_service(name)
    if service.serving is not None and service.serving.number == revision:
        await outcome_of(service, service.deploys.rejoin(service.serving, lasting=False), wait=wait)
    elif not wait:
        canary, why = _canary_of(service, revision).promoted(), f"{context.principal.name} asked"
        await outcome_of(service, service.deploys.change_share(canary, why), wait=False)
    else:
        await _change(context, service, _canary_of(service, revision).promoted())
        if service.record.serving != revision:
            raise Error(
                f"revision {revision} of {name} was not promoted, since its share was set meanwhile",
                status_code=409,
            )


async def _change(context: OperationContext, service: Service, canary: Canary) -> None:
    await outcome_of(service, service.deploys.change_share(canary, f"{context.principal.name} asked"))


def _canary_of(service: Service, revision: int) -> Canary:
    """The caller names the one that it has seen, so that it cannot promote a later one unawares."""
    record = service.record
    if record.canary is None or record.candidate != revision:
        known = record.revision(revision)
        why = f": {known.failure}" if known and known.failure else ""
        raise Error(
            f"revision {revision} is not the canary of {service.key.name} any more{why}", status_code=409
        )
    return record.canary

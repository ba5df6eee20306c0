"""Keeping a broadcast's arguments for later workers. Whoever may call a service may do that."""

from typing import Any

from aiokt.wire.schema.loading import ReplayedCall
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.pools import admit_code
from aiokt_gateway.routes.operations.registry import operation


@operation("replays.missing", scope="call")
async def missing(context: OperationContext, name: str, digests: list[str]) -> list[str]:
    """This comes before the broadcast, and so is where a service that cannot replay says so."""
    service = await context.adopted_service(name)
    service.require_state("replay=True")
    return await service.replays.blobs.missing(digests)


@operation("replays.write", scope="call")
async def write(context: OperationContext, name: str, upload: str, pieces: Any) -> None:
    await context.service(name).replays.blobs.write(upload, pieces)


@operation("replays.keep", scope="call")
async def keep(context: OperationContext, name: str, call: ReplayedCall) -> None:
    service = await context.adopted_service(name)
    service.require_state("replay=True")
    admit_code(context, name, {})
    await service.replays.check(call)
    await keep_refs(context, call.refs, "service", name)
    await service.replay(call.method, call)


@operation("replays.forget", scope="call")
async def forget(context: OperationContext, name: str, method: str) -> None:
    await (await context.adopted_service(name)).replay(method, None)

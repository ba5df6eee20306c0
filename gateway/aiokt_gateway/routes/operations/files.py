"""Reading code back, and finding out whether the gateway still has it all."""

from typing import Any

import anyio

from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.tasks import for_each

_LOOKS_AT_ONCE = 100  # which share their listings of the bucket
_MENDING_TIMEOUT = 20.0  # after which it goes on in the background


@operation("blobs.read", scope="deploy")
async def read_blobs(context: OperationContext, digests: list[str], offset: int = 0) -> Any:
    if not 0 <= offset < 2**40:
        raise ValueError(f"{offset} is not an offset in a blob")
    return await context.blobs.read(digests, offset)


def _merged(parts: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    return {kind: sorted(name for part in parts for name in part[kind]) for kind in parts[0]}


@operation("blobs.check", scope="deploy", merge=_merged)
async def check_blobs(context: OperationContext) -> dict[str, list[str]]:
    """The services whose files are lost, and those whose pods have given theirs back."""
    services = [service for service in context.services() if not service.stopping]
    for service in services:
        await service.adopted()
    await for_each(services, lambda service: service.files.look(), _LOOKS_AT_ONCE)
    with anyio.move_on_after(_MENDING_TIMEOUT):
        for service in services:
            if service.lost:
                await service.files.mend()
    return {
        "lost": [service.key.name for service in services if service.lost_files],
        "mended": [service.key.name for service in services if service.files.was_mended_by_pods],
    }

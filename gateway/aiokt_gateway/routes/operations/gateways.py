"""The gateways themselves, and the stores that they share."""

from typing import Any

from aiokt.wire.errors import Error
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation


@operation("gateways", scope="call")
async def gateways(context: OperationContext) -> dict[str, Any]:
    trouble = None
    if (shared := context.gateway.settings.shared) is not None:
        from aiokt_gateway.store.objects.bucket import check_bucket  # obstore is an extra

        try:
            await check_bucket(shared)
        except Error as error:
            trouble = str(error)
    return context.gateway.ownership.report() | {"bucket": trouble}

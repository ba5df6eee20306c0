"""How services are doing and what has gone wrong in them, for the dashboard."""

import asyncio
import heapq
import time
from typing import Any

from aiokt_gateway.control.summary import summary_of
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.metrics import with_all_services
from aiokt_gateway.routes.operations.registry import operation

_GROUPS_SHOWN = 50
_AT_A_TIME = 50  # services, between which calls get their turn


@operation("overview", scope="call", merge=with_all_services)
async def overview(context: OperationContext) -> dict[str, Any]:
    summaries, shard_number = [], context.gateway.controller.shard_number
    for number, service in enumerate(context.services(), 1):
        await service.adopted()
        summaries.append(summary_of(service) | {"shard": shard_number(service.key)})
        if not number % _AT_A_TIME:
            await asyncio.sleep(0)
    return {"time": time.time(), "scope": context.principal.scope, "services": summaries}


@operation("history", scope="call")
async def history(context: OperationContext, name: str, since: float = 0.0) -> Any:
    return context.service(name).history.points(since)


def _latest(parts: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Those of the last minute go by when they began, or they would change places all the time."""
    groups, lately = (group for part in parts for group in part), time.time() - 60
    return heapq.nlargest(
        _GROUPS_SHOWN, groups, key=lambda group: (min(group["time"], lately), group["first"])
    )


@operation("errors", scope="deploy", merge=_latest)
async def errors(context: OperationContext, name: str | None = None) -> Any:
    parts = []
    for service in context.services() if name is None else [context.service(name)]:
        await service.adopted()
        parts.append(
            [group | {"service": service.key.name} for group in service.log_buffer.failures.groups()]
        )
    return _latest(parts)

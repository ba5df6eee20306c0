"""The figures of /metrics as plain data, for other gateways and for `stream_metrics`."""

import dataclasses
import time
from typing import Any

from aiokt_gateway.control.figures import figures_of
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.routes.operations.services import by_name
from aiokt_gateway.routing.stats import LATENCY_BOUNDS


def with_all_services(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return parts[0] | {"services": by_name([part["services"] for part in parts])}


@operation("metrics", scope="call", merge=with_all_services)
async def metrics(context: OperationContext, name: str | None = None) -> Any:
    services = context.services() if name is None else [context.service(name)]
    return {
        "time": time.time(),
        "latency_bounds": LATENCY_BOUNDS,
        "services": [dataclasses.asdict(figures_of(service)) for service in services],
    }

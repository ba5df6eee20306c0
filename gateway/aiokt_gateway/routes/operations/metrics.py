"""The figures of /metrics as plain data, for the dashboard and for `stream_metrics`."""

import dataclasses
import time
from typing import Any

from aiokt_gateway.control.figures import figures_of
from aiokt_gateway.routes.operations.registry import Context, operation
from aiokt_gateway.routing.tally import LATENCY_BOUNDS


@operation("metrics", scope="call")
async def metrics(context: Context, name: str | None = None) -> Any:
    if name is None:
        everything = sorted(context.gateway.controller.services.items())
        services = [service for key, service in everything if key.namespace == context.namespace]
    else:
        services = [context.service(name)]
    return {
        "time": time.time(),
        "latency_bounds": LATENCY_BOUNDS,
        "services": [dataclasses.asdict(figures_of(service)) for service in services],
    }

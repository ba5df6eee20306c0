"""For workers that search for deadlocks: telling and asking what calls wait for, and ending a deadlock."""

import time
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError, deadlock_error
from aiokt.wire.schema.waits import WaitSummary
from aiokt_gateway.control.loader import SERVICE_TOKEN_PREFIX
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.waits import WaitReport
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation


def _service(context: OperationContext, name: str) -> Service:
    if not context.principal.token.startswith(SERVICE_TOKEN_PREFIX):
        raise AuthError("only a service's own workers may ask about waits", status_code=403)
    return context.service(name)


@operation("waits.report", scope="call")
async def report(
    context: OperationContext,
    name: str,
    replica: str,
    worker: str,
    calls: int,
    summary: WaitSummary,
    report: bytes,
) -> None:
    service = _service(context, name)
    if context.principal.name != name:
        raise AuthError("a worker may report only for its own service", status_code=403)
    service.waits.post(worker, WaitReport(replica, calls, summary, report, time.monotonic()))


@operation("waits.summary", scope="call")
async def summary(context: OperationContext, name: str) -> Any:
    return dataclass_codec.dump(_service(context, name).waits.summary(time.monotonic()))


@operation("waits.get", scope="call")
async def get(context: OperationContext, name: str) -> Any:
    service = _service(context, name)
    jobs = context.gateway.jobs.running_at(service.key)
    return dataclass_codec.dump(service.waits.details(jobs, time.monotonic()))


@operation("waits.grow", scope="call")
async def grow(context: OperationContext, name: str) -> bool:
    service = _service(context, name)
    return service.refusal is None and service.waits.grow(time.monotonic())


@operation("waits.refuse", scope="call")
async def refuse(context: OperationContext, name: str, ids: tuple[str, ...], cycle: tuple[str, ...]) -> None:
    router, refused = _service(context, name).router, set(ids)
    router.fail_waiting(
        deadlock_error(cycle), only=lambda call: call.options.get("wait") in refused and "via" in call.options
    )
    router.hurry_nested()

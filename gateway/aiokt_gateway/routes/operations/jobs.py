"""Spawning jobs, and asking after them. Whoever may call and knows a job's id may use that job."""

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Any

from aiokt.wire.calls.job_values import check_value
from aiokt.wire.errors import AuthError, ProtocolError
from aiokt.wire.protocol.frames import CALL, REQUESTS, TEXT_LIMIT, fault
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.routes.operations.running_work import ask
from aiokt_gateway.store.jobs import JobSettings, StoredJob

_LIST_LIMIT = 100_000
_OPTIONS = frozenset({"codec", "affinity", "model_id", "workers", "restart_procs", "trace"})
_SHOWN = ("id", "service", "method", "state", "created", "started", "ended", "attempts")


async def _service_of_job(context: OperationContext, arguments: dict[str, Any]) -> str:
    """Only its owner hears of a job's changes as they happen."""
    return (await context.gateway.jobs.store.get(context.namespace, arguments["id"])).service


@operation("jobs.spawn", scope="call")
async def spawn(
    context: OperationContext, name: str, id: str, method: str, settings: JobSettings, arguments: bytes
) -> Any:
    check_value("arguments", len(arguments))
    check_job(name, id, method, settings)
    return _row(await context.gateway.jobs.spawn(context.key(name), id, method, settings, arguments))


def check_job(name: str, id: str, method: str, settings: JobSettings) -> None:
    if not 0 < len(id) <= TEXT_LIMIT or not id.isprintable():
        raise ValueError(f"a job's id must be 1 to {TEXT_LIMIT} printable characters, not {id!r:.100}")
    if unknown := settings.options.keys() - _OPTIONS:
        raise ValueError(f"a job cannot have the option {min(unknown)!r:.50}")
    if problem := fault([CALL, 1, name, method, settings.request_id + id, settings.options, None], REQUESTS):
        raise ProtocolError(problem)
    if settings.timeout is not None and not math.isfinite(settings.timeout):
        raise ValueError("a job's timeout must be a number of seconds")


@operation("jobs.get", scope="call")
async def get(context: OperationContext, id: str) -> Any:
    return _row(await context.gateway.jobs.store.get(context.namespace, id))


@operation("jobs.list", scope="deploy")
async def newest(context: OperationContext, name: str | None = None, limit: int = 100) -> Any:
    if not 0 <= limit <= _LIST_LIMIT:
        raise ValueError(f"limit must be from 0 to {_LIST_LIMIT}, not {limit}")
    return [_row(job) for job in await context.gateway.jobs.store.newest(context.namespace, name, limit)]


@operation("jobs.cancel", scope="call", service=_service_of_job)
async def cancel(context: OperationContext, id: str, force: bool = False) -> None:
    if force and context.principal.scope != "deploy":  # it ends other callers' work too
        raise AuthError("force needs a token with scope 'deploy'; this one may only call", status_code=403)
    jobs = context.gateway.jobs
    await jobs.cancel(await jobs.store.get(context.namespace, id))
    if force:
        await _force_out(context, await jobs.store.get(context.namespace, id))


async def _force_out(context: OperationContext, job: StoredJob) -> None:
    """Also of a job that ended long ago, by a cancel or its timeout, and whose worker still runs it."""
    service = context.gateway.controller.running(context.key(job.service))
    if service is not None and job.state != "succeeded":
        await service.adopted()
        holders = [service.replicas[name] for name in job.holders if name in service.replicas]
        busy = [replica for replica in holders if replica.destination.in_flight or not replica.connected]
        await asyncio.gather(*(ask(service, replica, "force_out", job=job.key) for replica in busy))


@operation("jobs.result", scope="call", service=_service_of_job)
async def result(context: OperationContext, id: str) -> Any:
    """The job's failure is part of the answer, so that it is never taken for a failure to ask."""
    store = context.gateway.jobs.store
    job = await store.get(context.namespace, id)
    while job.ended is None:
        changed = store.next_change(job)
        if (job := await store.get(context.namespace, id)).ended is None:
            await changed.wait()
    codec = job.settings.options.get("codec", "msgpack")
    return {"state": job.state, "codec": codec, "outcome": await store.outcome(job)}


@operation("jobs.logs", scope="call", service=_service_of_job)
async def logs(
    context: OperationContext, id: str, after: int = 0, follow: bool = False
) -> AsyncGenerator[Any, None]:
    store = context.gateway.jobs.store
    job = await store.get(context.namespace, id)
    while True:
        changed = store.next_change(job)
        job = await store.get(context.namespace, id)
        output, after = await store.output(job, after)
        if output:
            yield {"output": output, "after": after}
        if job.ended is not None or not follow:
            return
        await changed.wait()


def _row(job: StoredJob) -> dict[str, Any]:
    return {name: getattr(job, name) for name in _SHOWN}

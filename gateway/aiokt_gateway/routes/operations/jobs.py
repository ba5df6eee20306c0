"""Spawning jobs, and asking after them. Whoever may call and knows a job's id may use that job.

An API key's ids are stored under a prefix, so it knows of no job but its own.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator
from typing import Any, Literal

from aiokt.wire.calls.job_values import check_value
from aiokt.wire.calls.priority import checked_priority
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import AuthError, JobNotFound, LimitExceeded, ProtocolError
from aiokt.wire.protocol.frames import CALL, REQUESTS, TEXT_LIMIT, fault
from aiokt.wire.schema.rules import require
from aiokt_gateway.routes.operations.api_keys import (
    allowed_of,
    check_stored_work,
    given_name,
    over_limit,
    shown_outcome,
    stored_name,
)
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.pools import admit_code
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.routes.operations.running_work import ask
from aiokt_gateway.store.jobs import JobSettings, StoredJob

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_LIST_LIMIT = 100_000
_ADD_LIMIT = 1000
_WAITS_LIMIT = 5000
_FINGERPRINT_LIMIT = 64
_OPTIONS = frozenset(
    {"codec", "affinity", "model_id", "workers", "restart_procs", "trace", "priority", "by_ref", "code"}
)


async def _service_of_job(context: OperationContext, arguments: dict[str, Any]) -> str:
    """Only its owner hears of a job's changes as they happen."""
    return (await _job(context, arguments["id"])).service


async def _job(context: OperationContext, id: str) -> StoredJob:
    return await context.gateway.jobs.store.get(context.namespace, stored_name(context, id))


@operation("jobs.spawn", scope="call")
async def spawn(
    context: OperationContext, name: str, id: str, method: str, settings: JobSettings, arguments: bytes
) -> Any:
    check_value("arguments", len(arguments))
    check_job(name, method, settings)
    check_id(id)
    await keep_refs(context, admit_code(context, name, settings.options), "job", id)
    (job,) = await context.gateway.jobs.spawn(context.key(name), method, settings, [(id, arguments, None)])
    if isinstance(job, Exception):
        raise job
    return job_row(context, job)


@operation("jobs.add", scope="call", for_api_keys=True)
async def add(
    context: OperationContext,
    name: str,
    method: str,
    settings: JobSettings,
    jobs: Any,
    refs: tuple[str, ...] = (),
) -> Any:
    """Spawns several that need the same `refs`. Gives each one's row, or its refusal."""
    check_job(name, method, settings)
    refs += admit_code(context, name, settings.options)
    require(type(jobs) is list and len(jobs) <= _ADD_LIMIT, f"jobs must be a list of up to {_ADD_LIMIT}")
    check_stored_work(context, settings.options, settings.retries)
    refusals = list(map(_refusal, jobs))
    if context.principal.api_key is not None:
        await _admit_for_api_key(context, name, jobs, refusals)
    sound = [job for job, refusal in zip(jobs, refusals, strict=True) if refusal is None]
    if refs:
        await keep_refs(context, refs, "job", *await _new_among(context, [job[0] for job in sound]))
    added = iter(await context.gateway.jobs.spawn(context.key(name), method, settings, sound))
    return [
        _answer(context, refusal or next(added), job) for job, refusal in zip(jobs, refusals, strict=True)
    ]


async def _admit_for_api_key(
    context: OperationContext, name: str, jobs: list[Any], refusals: list[Exception | None]
) -> None:
    """Gives the jobs their stored ids, and a refusal to those that its rate limit has no room for."""
    for place, job in enumerate(jobs):
        if refusals[place] is None:
            job[0] = stored_name(context, job[0])
            refusals[place] = _refusal(job)
    sound = [place for place, refusal in enumerate(refusals) if refusal is None]
    for place in sound[await allowed_of(context, name, len(sound)) :]:
        refusals[place] = over_limit(context)


async def _new_among(context: OperationContext, ids: list[str]) -> list[str]:
    """A job that is spawned again has its arguments already."""
    looks = (context.gateway.jobs.store.get(context.namespace, id) for id in ids)
    found = await asyncio.gather(*looks, return_exceptions=True)
    return [id for id, job in zip(ids, found, strict=True) if not isinstance(job, StoredJob)]


def _answer(context: OperationContext, job: StoredJob | Exception, asked: list[Any]) -> Any:
    if isinstance(job, Exception):
        return pack_failure(job)
    differs = job.fingerprint and asked[2] and job.fingerprint != asked[2]
    return job_row(context, job) | {"other_arguments": True} if differs else job_row(context, job)


def _refusal(job: Any) -> Exception | None:
    match job:
        case [str(id), bytes(arguments), str() | None as fingerprint]:
            try:
                check_id(id, fingerprint)
                check_value("arguments", len(arguments))
            except (ValueError, LimitExceeded) as error:
                return error
            return None
    return ProtocolError("a job is [id, arguments, fingerprint]")


def check_id(id: str, fingerprint: str | None = None) -> None:
    if not 0 < len(id) <= TEXT_LIMIT or not id.isprintable():
        raise ValueError(f"a job's id must be 1 to {TEXT_LIMIT} printable characters, not {id!r:.100}")
    if fingerprint is not None and not (len(fingerprint) <= _FINGERPRINT_LIMIT and fingerprint.isalnum()):
        raise ValueError(f"a job's fingerprint must be up to {_FINGERPRINT_LIMIT} letters and digits")


def check_job(name: str, method: str, settings: JobSettings) -> None:
    if unknown := settings.options.keys() - _OPTIONS:
        raise ValueError(f"a job cannot have the option {min(unknown)!r:.50}")
    names = settings.request_id + " " * TEXT_LIMIT  # with room for any id
    if problem := fault([CALL, 1, name, method, names, settings.options, None], REQUESTS):
        raise ProtocolError(problem)
    checked_priority("priority", settings.priority)
    require(math.isfinite(settings.timeout or 0), "a job's timeout must be a number of seconds")
    pauses = [settings.delay, settings.run_timeout or 0, *(settings.backoff or ())]
    require(
        all(0 <= seconds < math.inf for seconds in pauses) and settings.run_timeout != 0,
        "a job's delay, run_timeout and backoff must be numbers of seconds",
    )
    require(len(settings.backoff or (0, 0)) == 2, "a job's backoff must be the first pause and the longest")


@operation("jobs.get", scope="call", for_api_keys=True)
async def get(context: OperationContext, id: str) -> Any:
    return job_row(context, await _job(context, id))


@operation("jobs.list", scope="deploy")
async def newest(
    context: OperationContext, name: str | None = None, limit: int = 100, state: State | None = None
) -> Any:
    if not 0 <= limit <= _LIST_LIMIT:
        raise ValueError(f"limit must be from 0 to {_LIST_LIMIT}, not {limit}")
    jobs = await context.gateway.jobs.store.newest(context.namespace, name, limit, state)
    return [job_row(context, job) for job in jobs]


@operation("jobs.totals", scope="deploy")
async def totals(context: OperationContext, name: str | None = None) -> Any:
    return await context.gateway.jobs.store.totals(context.namespace, name)


@operation("jobs.retry", scope="call", service=_service_of_job, for_api_keys=True, audited="id")
async def retry(context: OperationContext, id: str, created: float) -> Any:
    """`created` tells the job from a later one with its id, which makes this safe to repeat."""
    job = await _job(context, id)
    admit_code(context, job.service, job.settings.options)
    if job.created != created or job.ended is None:
        return job_row(context, job)
    require(job.state != "succeeded", f"the job {id} succeeded; to run it again, delete it and spawn it")
    await allowed_of(context, job.service, 1)
    return job_row(context, await context.gateway.jobs.retry(job))


@operation("jobs.delete", scope="call", service=_service_of_job, for_api_keys=True, audited="id")
async def delete(context: OperationContext, id: str, created: float) -> None:
    jobs = context.gateway.jobs
    job = await _job(context, id)
    if job.created == created:
        if job.ended is None:
            await jobs.cancel(job)
        # First, since a later job may take the id at once.
        await context.gateway.data.registry.release(context.namespace, "job", job.id)
        await jobs.store.delete(job)


@operation("jobs.cancel", scope="call", service=_service_of_job, for_api_keys=True, audited="id force")
async def cancel(context: OperationContext, id: str, force: bool = False) -> None:
    if force and context.principal.scope != "deploy":  # it ends other callers' work too
        raise AuthError("force needs a token with scope 'deploy'; this one may only call", status_code=403)
    jobs = context.gateway.jobs
    await jobs.cancel(await _job(context, id))
    if force:
        await _force_out(context, await _job(context, id))


async def _force_out(context: OperationContext, job: StoredJob) -> None:
    """Also of a job that ended long ago, by a cancel or its timeout, and whose worker still runs it."""
    service = context.gateway.controller.running(context.key(job.service))
    if service is not None and job.state != "succeeded":
        await service.adopted()
        holders = [service.replicas[name] for name in job.holders if name in service.replicas]
        busy = [replica for replica in holders if replica.destination.in_flight or not replica.connected]
        await asyncio.gather(*(ask(service, replica, "force_out", job=job.key) for replica in busy))


@operation("jobs.result", scope="call", service=_service_of_job, for_api_keys=True)
async def result(context: OperationContext, id: str) -> Any:
    """The job's failure is part of the answer, so that it is never taken for a failure to ask."""
    store, id = context.gateway.jobs.store, stored_name(context, id)
    with store.watching(context.namespace, [id]) as watch:
        while True:
            await watch.changes()
            if (job := await store.get(context.namespace, id)).ended is not None:
                break
    codec = job.settings.options.get("codec", "msgpack")
    outcome = shown_outcome(context, await store.outcome(job), failed=job.state != "succeeded")
    return {"state": job.state, "codec": codec, "outcome": outcome}


@operation("jobs.results", scope="call", for_api_keys=True)
async def results(context: OperationContext, name: str, ids: list[str]) -> AsyncGenerator[Any, None]:
    """As jobs of one service end, `{id: [state, codec, outcome]}`. None means: ask `jobs.result`."""
    require(len(ids) <= _WAITS_LIMIT, f"ask after at most {_WAITS_LIMIT} jobs at once")
    ids = [stored_name(context, id) for id in ids]
    async with contextlib.aclosing(context.gateway.jobs.store.endings(context.namespace, ids)) as endings:
        async for ended in endings:
            yield {
                given_name(context, id): None
                if isinstance(each, JobNotFound) or each.outcome is None
                else [
                    each.state,
                    each.codec,
                    shown_outcome(context, each.outcome, failed=each.state != "succeeded"),
                ]
                for id, each in ended.items()
            }


@operation("jobs.logs", scope="call", service=_service_of_job)
async def logs(
    context: OperationContext, id: str, after: int = 0, follow: bool = False
) -> AsyncGenerator[Any, None]:
    store = context.gateway.jobs.store
    with store.watching(context.namespace, [id]) as watch:
        while True:
            await watch.changes()
            job = await store.get(context.namespace, id)
            output, after = await store.output(job, after)
            if output:
                yield {"output": output, "after": after}
            if job.ended is not None or not follow:
                return


def job_row(context: OperationContext, job: StoredJob) -> dict[str, Any]:
    return {
        "id": given_name(context, job.id),
        "service": job.service,
        "method": job.method,
        "state": job.state,
        "created": job.created,
        "due": job.due,
        "started": job.started,
        "ended": job.ended,
        "attempts": job.attempts,
    }

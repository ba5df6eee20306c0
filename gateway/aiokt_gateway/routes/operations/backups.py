"""Reading a namespace out, and putting back what it lacks. Each operation is safe to repeat.

What is restored comes from a file that anyone may have written, so it is checked as a deploy or a spawn is.
"""

import asyncio
import contextlib
import math
from dataclasses import asdict, replace
from typing import Any

import anyio

from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, Error, JobNotFound, SecretNotFound, ServiceNotFound
from aiokt.wire.schema.backup import JOBS_PAGE_LIMIT, SavedJob, SavedSecret, SavedService
from aiokt.wire.schema.rules import check_count, check_name, require
from aiokt.wire.schema.spec import Host
from aiokt_gateway.control.saved_services import restored_record, saved_service
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.deploys import check_service_name
from aiokt_gateway.routes.operations.jobs import check_id, check_job
from aiokt_gateway.routes.operations.mounts import pin_mounts
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.routes.operations.schedules import check_schedule
from aiokt_gateway.store.jobs import IN_DOUBT, LOG_LIMIT, JobSettings
from aiokt_gateway.store.objects.base import Blobs

_STORING_TIMEOUT = 60.0
_DOUBT = pack_failure(
    CallLost(
        "the job was restored from a backup in which it had not ended, so it may or may not have run. "
        "`kt restore --rerun-jobs FILE` runs it again"
    )
)


@operation("backup.service", scope="deploy")
async def back_up_service(context: OperationContext, name: str) -> Any:
    """None for one that is gone, ephemeral or yet to serve."""
    controller = context.gateway.controller
    service = controller.running(context.key(name))
    if service is None or service.record.ephemeral or service.serving is None:
        return None
    await service.adopted()
    await service.files.mend()
    saved = await saved_service(name, service.record, context.blobs)
    schedules = await context.gateway.jobs.store.schedules.of_service(service.key)
    saved = replace(saved, schedules=tuple(each.spec for each in schedules))
    return await asyncio.to_thread(dataclass_codec.dump, saved)


@operation("backup.jobs", scope="deploy")
async def back_up_jobs(context: OperationContext, before: int | None = None) -> Any:
    check_count(before, "before", -(2**63), 2**63 - 1)
    jobs, place = await context.gateway.jobs.store.page(context.namespace, before)
    return {"jobs": await asyncio.to_thread(dataclass_codec.dump, jobs), "before": place}


@operation("backup.secret", scope="deploy", audited="name")
async def back_up_secret(context: OperationContext, name: str) -> Any:
    check_name(name, "a secret's name")
    info, values = await context.gateway.backend.secrets.get(context.namespace, name)
    return dataclass_codec.dump(SavedSecret(name, values, info.mount_path, info.provider))


@operation("restore.service", scope="deploy", audited="name")
async def restore_service(context: OperationContext, saved: SavedService, host: Host | None = None) -> Any:
    """Its blobs come first. A service that has the name is left as it is, but gets the schedules it lacks."""
    check_service_name(saved.name)
    for schedule in saved.schedules:
        check_schedule(saved.name, schedule)
    answer = await _restore_record(context, saved, host)
    for schedule in saved.schedules:
        await context.gateway.jobs.scheduler.put(context.key(saved.name), schedule, replace=False)
    return answer


async def _restore_record(context: OperationContext, saved: SavedService, host: Host | None) -> Any:
    gateway, key = context.gateway, context.key(saved.name)
    controller = gateway.controller
    if controller.running(key) is None:
        serving = replace(saved.serving, spec=await pin_mounts(context, saved.name, saved.serving.spec))
        record, warnings = await restored_record(
            replace(saved, serving=serving),
            context.blobs,
            host if gateway.backend.shares_host else None,
            await _secret_versions(context, saved),
            controller.shard_of(key).origins.next_stamp(),
        )
        service, more = await controller.restore(key, record)
        if service is not None:
            await _until_stored(context, service)
            return {"restored": True, "warnings": warnings + more}
    service = await context.adopted_service(saved.name)
    await service.files.look()
    service.files.was_mended_by_pods = False
    return {"restored": False, "warnings": []}


async def _secret_versions(context: OperationContext, saved: SavedService) -> dict[str, str]:
    versions = {}
    for name in {ref.name for each in (saved.serving, *saved.earlier) for ref in each.spec.pod.secrets}:
        with contextlib.suppress(SecretNotFound, ValueError):  # the check of its pods says so
            check_name(name, "a secret's name")
            versions[name] = (await context.gateway.backend.secrets.get(context.namespace, name))[0].version
    return versions


async def _until_stored(context: OperationContext, service: Service) -> None:
    with anyio.move_on_after(_STORING_TIMEOUT):
        await service.until(lambda: service.was_stored or service.refusal is not None)
    if not service.was_stored and not service.deploying:
        cause = service.cause
        await context.gateway.controller.discard(service, purge=True).wait()
        raise Error(f"its record could not be stored: {cause}")


@operation("restore.jobs", scope="deploy", audited="dry_run")
async def restore_jobs(
    context: OperationContext, page: bytes | str, rerun: bool = False, dry_run: bool = False
) -> list[str]:
    """`page` is a packed list of jobs, or a blob that holds one. Says what became of each.

    Only with `rerun` is one queued, if it is unfinished there, and unknown or in doubt here.
    """
    packed = await _uploaded_page(page, context.blobs) if isinstance(page, str) else page
    jobs = await asyncio.to_thread(_checked_jobs, packed)
    store = context.gateway.jobs.store
    if not rerun:
        return await store.restore(context.namespace, jobs, _DOUBT, dry_run=dry_run)
    return [await _rerun(context, job, dry_run=dry_run) for job in jobs]


async def _rerun(context: OperationContext, job: SavedJob, *, dry_run: bool) -> str:
    require(job.ended is None, f"the job {job.id} has ended, so its arguments are gone")
    store, known = context.gateway.jobs.store, None
    with contextlib.suppress(JobNotFound):
        known = await store.get(context.namespace, job.id)
    if known is not None and known.key != IN_DOUBT:
        return "kept"
    if dry_run:
        return "queued"
    if not await _exists(context, job.service):
        await store.restore(context.namespace, [job], _DOUBT, dry_run=False)
        return "in doubt"
    if known is not None:
        await store.delete(known)
    settings = job.settings | {"delay": max(job.created + job.settings["delay"] - store.clock(), 0.0)}
    again = {"name": job.service, "id": job.id, "method": job.method, "settings": settings}
    await perform(context, "jobs.spawn", again | {"arguments": job.payload})
    return "queued"


async def _exists(context: OperationContext, name: str) -> bool:
    with contextlib.suppress(ServiceNotFound):
        return bool((await perform(context, "status", {"name": name}))["state"] != "stopping")
    return False


async def _uploaded_page(digest: str, blobs: Blobs) -> bytes:
    require(not await blobs.missing([digest]), "the page of jobs was not uploaded")
    async with blobs.on_disk([digest]) as directory:
        file = anyio.Path(directory.path(digest))
        require((await file.stat()).st_size <= JOBS_PAGE_LIMIT, "the page of jobs is too large")
        return await file.read_bytes()


def _checked_jobs(page: bytes) -> list[SavedJob]:
    return [_checked(job) for job in dataclass_codec.load(list[SavedJob], plain.unpack(page))]


def _checked(job: SavedJob) -> SavedJob:
    settings = dataclass_codec.load(JobSettings, job.settings)
    check_service_name(job.service)
    check_job(job.service, job.method, settings)
    check_id(job.id, job.fingerprint)
    check_count(job.attempts, f"the attempts of job {job.id}", 0, 2**53)
    times = (time for time in (job.created, job.started, job.ended) if time is not None)
    require(all(map(math.isfinite, times)), f"a time of job {job.id} is no number")
    is_unfinished = job.state in ("queued", "running")
    require(is_unfinished == (job.ended is None), f"the state of job {job.id} does not fit its times")
    require(sum(map(len, job.output)) <= LOG_LIMIT, f"job {job.id} has more output than is kept")
    for data in job.output:
        require(data and isinstance(plain.unpack(data), list), f"the output of job {job.id} is malformed")
    return replace(job, settings=asdict(settings))

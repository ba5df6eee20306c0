"""Uploading code, deploying it and rolling back."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.schema.checks import check_name, check_spec
from aiokt.wire.schema.rules import check_traffic
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface, ServiceInfo
from aiokt_gateway.control.canary.checks import Traffic
from aiokt_gateway.control.loader import batch_warnings
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.unchanged import compare
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import keep_refs
from aiokt_gateway.routes.operations.deploy_reports import (
    deploy_lines,
    first_reports,
    outcome_of,
    reports_until_done,
)
from aiokt_gateway.routes.operations.mounts import pin_mounts
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.log_runs import Position

_NAME_LIMIT = 40
_ID_LIMIT = 64


def info_of(service: Service, revision: Revision) -> Any:
    spec = revision.spec
    info = ServiceInfo(
        name=service.key.name,
        namespace=service.key.namespace,
        revision=revision.number,
        kind=spec.code.target.kind,
        callable=spec.code.target.name,
        interface=revision.interface or Interface(),
        serialization=spec.serialization,
        distribution=spec.distribution.kind if spec.distribution else None,
    )
    return dataclass_codec.dump(info)


def check_service_name(name: str) -> None:
    check_name(name, "the service's name")
    if len(name) > _NAME_LIMIT:
        raise LimitExceeded(f"a service's name may have at most {_NAME_LIMIT} characters")


@operation("blobs.missing", scope="deploy")
async def missing_blobs(context: OperationContext, digests: Any) -> list[str]:
    return await context.blobs.missing(digests)


@operation("blobs.write", scope="deploy")
async def write_blobs(context: OperationContext, upload: str, pieces: Any) -> None:
    await context.blobs.write(upload, pieces)


@operation("deploy", scope="deploy", audited="name traffic")
async def deploy(
    context: OperationContext,
    name: str,
    spec: ServiceSpec,
    host: Host | None = None,
    ephemeral: bool | None = False,
    follow: bool = False,
    id: str | None = None,
    after: Position | None = None,
    if_changed: bool = False,
    traffic: Traffic = None,
    wait: bool = True,
) -> AsyncGenerator[Any, None]:
    """If a revision was made under this `id`, that one is followed, with the lines `after` a position."""
    check_service_name(name)
    _check_id(id)
    check_spec(spec)
    if isinstance(traffic, int | float):
        check_traffic(traffic)
    if ephemeral and context.session is None:
        raise ProtocolError("an ephemeral service needs a session")
    await keep_refs(context, spec.code.refs, "service", name)
    gateway = context.gateway
    host = host if gateway.backend.shares_host else None
    if service := gateway.controller.running(context.key(name)):
        await service.adopted()
    if spec.mounts and not (service and service.record.made_by(id)):
        spec = await pin_mounts(context, name, spec)
    made, same, warnings = None, None, list[str]()
    if service and not service.stopping and not (made := service.record.made_by(id)):
        _check_pods_can_run(service, spec)
        spec, same, warnings = await compare(
            service, spec, host, context.blobs, traffic, if_changed=if_changed
        )
    if service and not service.stopping and (followed := made or same):
        pending = service.deploys.rejoin(followed, lasting=ephemeral is False)
    else:
        same = None
        service, pending, warnings = await gateway.controller.deploy(
            context.key(name),
            spec,
            host,
            ephemeral=ephemeral,
            deploy_id=id,
            traffic=traffic,
            detached=not wait,
        )
    if ephemeral and context.session is not None and service.record.ephemeral:
        gateway.ephemeral.bind(context.session, service)
    is_own = same is None
    with service.log_buffer.output.following(after=after) as lines:
        service.deploys.attend(pending, wait=wait)
        try:
            async for report in first_reports(service, id, after, warnings):
                yield report
            if wait:
                async for report in reports_until_done(service, pending, lines, with_warnings=is_own):
                    yield report
            else:
                await service.until(lambda: service.saved or pending.done.is_set())
                for warning in pending.warnings if is_own else ():
                    yield {"warning": warning}
        finally:
            if wait and not (gateway.draining or service.stopping):  # the next gateway finishes it
                service.deploys.leave(pending, is_own=is_own)
        # Only what is here now: a service may go on printing faster than this client reads.
        for report in filter(None, map(deploy_lines, lines.take_all())):
            yield report
        if pending.error is not None:
            if service.serving is None and not service.deploying and not service.stopping:
                await gateway.controller.discard(service).wait()
            raise pending.error
        revision = service.record.revision(pending.revision.number) or pending.revision
        if revision.interface is None:
            revision = replace(revision, interface=service.fleet.interface_of(revision))
        for warning in batch_warnings(revision.spec, revision.interface or Interface()):
            yield {"warning": warning}
        yield {"done": info_of(service, revision)}
        if follow:
            async for batch in lines:
                yield {"lines": batch}
            service.check_attended()


def _check_id(id: str | None) -> None:
    if len(id or "") > _ID_LIMIT:
        raise LimitExceeded(f"a deploy's id may have at most {_ID_LIMIT} characters")


def _check_pods_can_run(service: Service, spec: ServiceSpec) -> None:
    group = service.record.group_for(service.key.name, spec)
    uses = {"cancel_grace": spec.serving.cancel_grace is not None, "kt.report": spec.needs_reports}
    feature = next(filter(uses.get, uses), None)
    for replica in service.replicas.values():
        if feature and replica.info.group == group and not (replica.leaving or replica.info.terminating):
            service.check_is_recent(replica, feature)


@operation("rollback", scope="deploy", audited="name revision")
async def rollback(
    context: OperationContext,
    name: str,
    revision: int | None = None,
    id: str | None = None,
    after: Position | None = None,
    wait: bool = True,
) -> AsyncGenerator[Any, None]:
    """A candidate that no deployer attends is only withdrawn."""
    _check_id(id)
    service = await context.adopted_service(name)
    record, serving = service.record, service.serving
    is_unattended = record.canary or record.is_candidate_detached
    is_repeat = id is not None and id == record.withdrawn_by
    if (
        serving
        and not record.made_by(id)
        and (is_repeat or (is_unattended and revision in (None, serving.number)))
    ):
        if not is_repeat:
            service.deploys.end(Error(f"{context.principal.name} rolled it back"))
            service.record = replace(service.record, withdrawn_by=id)
        await outcome_of(service, service.deploys.rejoin(serving, lasting=False), wait=wait)
        yield {"done": info_of(service, serving)}
        return
    wanted = record.made_by(id) or (record.previous() if revision is None else record.revision(revision))
    if wanted is None:
        kept = ", ".join(str(kept.number) for kept in record.revisions)
        which = "earlier revision that served" if revision is None else f"revision {revision}"
        raise ValueError(f"{name} has no {which}; its kept revisions are {kept}")
    spec = wanted.spec
    if not record.made_by(id):
        spec = wanted.spec_to_return_from(serving)
        service.log_buffer.event(f"rolling back to revision {wanted.number}: {context.principal.name} asked")
    async with contextlib.aclosing(
        deploy(context, name, spec, wanted.host, None, id=id, after=after, traffic="all", wait=wait)
    ) as reports:
        async for report in reports:
            yield report

"""Looking at services, and changing them without new code."""

import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, ServiceHealthError, ServiceNotFound, ServiceTimeoutError, TransientError
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.status import Description, ServiceStatus
from aiokt_gateway.control.report import status_of
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.deploys import info_of
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.operations.registry import operation


def by_name(parts: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    return sorted((service for part in parts for service in part), key=lambda service: service["name"])


@operation("lookup", scope="call", for_api_keys=True)
async def lookup(context: OperationContext, names: list[str]) -> Any:
    for name in names[:-1]:
        with contextlib.suppress(ServiceNotFound):
            return await perform(context, "info", {"name": name})
    if not names:  # a client asks so, to hear that its link works
        raise ServiceNotFound("no name was given")
    return await perform(context, "info", {"name": names[-1]})


@operation("info", scope="call", for_api_keys=True)
async def info(context: OperationContext, name: str) -> Any:
    service = context.running_service(name)
    await service.until(lambda: service.serving is not None or service.never_served is not None)
    if service.serving is None:
        raise ServiceHealthError(service.never_served)
    return info_of(service, service.serving)


@operation("services", scope="call", merge=by_name, for_api_keys=True)
async def services(context: OperationContext) -> Any:
    for service in context.services():
        await service.adopted()
    return [_shown(context, status_of(service)) for service in context.services()]


@operation("status", scope="call", for_api_keys=True)
async def status(context: OperationContext, name: str) -> Any:
    return _shown(context, status_of(await context.adopted_service(name)))


@operation("watch", scope="call")
async def watch(context: OperationContext, name: str) -> AsyncGenerator[Any, None]:
    service, told = await context.adopted_service(name), None
    while True:
        service.check_attended()
        changed, current = service.changed, status_of(service)
        if _health(current) != told:
            told = _health(current)
            yield _shown(context, current)
        if current.state == "stopping":
            return
        await changed.wait()


def _shown(context: OperationContext, status: ServiceStatus) -> Any:
    """An event may go on with a stack, whose source lines are not for a token that may only call."""
    if context.principal.api_key is not None:
        status = ServiceStatus(
            status.name, status.namespace, status.state, endpoint=status.endpoint, kind=status.kind
        )
    elif context.principal.scope != "deploy":
        events = (replace(event, text=event.text.partition("\n")[0]) for event in status.events)
        status = replace(status, events=tuple(events))
    return dataclass_codec.dump(status)


def _health(status: ServiceStatus) -> ServiceStatus:
    """A status without the figures that move all the time."""
    replicas = tuple(replace(replica, in_flight=0, usage=None, load=None) for replica in status.replicas)
    revisions = tuple(
        replace(each, calls=None, errors=None, p50=None, p95=None, cause=None)
        if each.calls is not None
        else each
        for each in status.revisions
    )
    return replace(status, replicas=replicas, revisions=revisions, queued=0, autoscaler=None)


@operation("describe", scope="deploy")
async def describe(context: OperationContext, name: str) -> Any:
    service = await context.adopted_service(name)
    with contextlib.suppress(TransientError):  # all else can be told without the bucket
        await service.files.look()
    return dataclass_codec.dump(Description(status_of(service), service.spec))


@operation("scale", scope="deploy", audited="name replicas")
async def scale(context: OperationContext, name: str, replicas: int, wait: bool = True) -> None:
    """Without `wait` it returns once the new size is stored."""
    service = context.service(name)
    if service.deploying and not wait:
        raise Error(f"{name} is being deployed; scale it once that has ended", status_code=409)
    await service.until(lambda: not service.deploying)
    spec = service.spec
    if spec.autoscaling or spec.distribution:
        option = "autoscale(min_scale=, max_scale=)" if spec.autoscaling else "distribute(workers=)"
        raise ValueError(f"the size of {name} is set by {option}; deploy it again to change that")
    check_spec(replace(spec, replicas=replicas))
    earlier = service.refusal
    service.scale(replicas, f"{context.principal.name} asked")

    def refused() -> bool:
        return service.refusal not in (None, earlier)

    def settled() -> bool:
        return service.record.replicas != replicas or (
            service.saved and (not wait or service.fleet.routed == service.fleet.size)
        )

    began = time.monotonic()

    def overdue() -> bool:
        since = max([began, *(replica.excused_at for replica in service.replicas.values())])
        return time.monotonic() - since > spec.launch_timeout

    await service.until(lambda: settled() or refused() or overdue())
    if not settled():
        raise ServiceTimeoutError(f"{name} has not reached {replicas} replicas: {service.cause}")


@operation("terminate_replica", scope="deploy", unrepeatable=True, audited="name replica force")
async def terminate_replica(context: OperationContext, name: str, replica: str, force: bool = False) -> None:
    service = await context.adopted_service(name)
    chosen = service.replica(replica)
    chosen.evicting = chosen.dismissed = True
    service.log_buffer.event(f"terminating {replica}{' by force' * force}: {context.principal.name} asked")
    if force:
        await chosen.kill_workers()
    service.reconciler.reconcile()
    await service.until(lambda: service.replicas.get(replica) is not chosen or chosen.info.terminating)


@operation("teardown", scope="deploy", audited="name purge")
async def teardown(context: OperationContext, name: str, purge: bool = False) -> None:
    await context.gateway.controller.teardown(context.key(name), purge=purge)


@operation("release", scope="deploy", audited="name")
async def release(context: OperationContext, name: str) -> bool:
    controller = context.gateway.controller
    if ends := controller.release(await context.adopted_service(name)):
        await controller.teardown(context.key(name))
    return ends


@operation("exec", scope="deploy", unrepeatable=True, audited="name replica")
async def execute(context: OperationContext, name: str, replica: str, command: str) -> Any:
    return await context.service(name).replica(replica).operate("exec", {"command": command})

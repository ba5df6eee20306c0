"""Reading a deploy's fate from its service's status."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

from aiokt.wire.errors import ServiceHealthError, ServiceNotFound, ServiceTimeoutError
from aiokt.wire.schema.status import RevisionStatus, ServiceStatus

UNDER_WAY = ("starting", "updating")


def candidate_of(service: ServiceStatus) -> RevisionStatus | None:
    return next((each for each in service.revisions if each.state in ("candidate", "canary")), None)


def canary_of(service: ServiceStatus) -> RevisionStatus:
    if (candidate := candidate_of(service)) is None or candidate.state != "canary":
        why = f", since {service.failure}" if service.failure else "; a deploy with traffic= makes one"
        raise ValueError(f"{service.name} has no canary{why}")
    return candidate


def progress_of(service: ServiceStatus) -> str | None:
    """What its deploy has come to, or waits for."""
    if (candidate := candidate_of(service)) is None or candidate.traffic is None:
        return service.cause
    share = f"revision {candidate.number} takes {candidate.traffic:g}% of calls"
    return "; ".join(filter(None, [share, candidate.cause or service.cause]))


async def settled(
    changes: AsyncGenerator[ServiceStatus, None],
    name: str,
    revision: int | None,
    timeout: float | None,
    on_change: Callable[[ServiceStatus], None] | None = None,
) -> ServiceStatus:
    """The first status with no deploy under way. Without `revision`, the deploy is the one first seen."""
    service = None
    try:
        async with asyncio.timeout(timeout) as limit, contextlib.aclosing(changes):
            async for service in changes:
                if revision is None and (candidate := candidate_of(service)):
                    revision = candidate.number
                if on_change is not None:
                    on_change(service)
                if _has_succeeded(service, revision):
                    return service
    except TimeoutError:
        if not limit.expired():
            raise
        why = f": {progress}" if service and (progress := progress_of(service)) else ""
        raise ServiceTimeoutError(
            f"the deploy of {name} has not ended in {timeout:g} s, and goes on{why}"
        ) from None
    raise ServiceNotFound(f"{name} was torn down meanwhile")


def _has_succeeded(service: ServiceStatus, revision: int | None) -> bool:
    """Raises if it has failed."""
    own = next((each for each in service.revisions if each.number == revision), None)
    if revision is not None and own is None:
        kept = ", ".join(str(each.number) for each in service.revisions)
        raise ValueError(f"{service.name} has no revision {revision}; its kept revisions are {kept}")
    if own is not None and own.state == "failed":
        raise ServiceHealthError(f"revision {own.number} of {service.name} failed: {own.cause}")
    if own is None and service.failure and service.state not in UNDER_WAY:
        raise ServiceHealthError(
            f"the last deploy of {service.name} did not come to serve: {service.failure}"
        )
    if own is not None and own.state == "serving" and own.cause is None and candidate_of(service):
        return True  # what goes on is a later deploy
    return service.state not in (*UNDER_WAY, "stopping") or (own is not None and own.state == "retired")

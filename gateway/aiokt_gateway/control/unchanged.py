"""A deploy that asks for what a service already runs, and so may have nothing to do."""

import json
from dataclasses import replace
from typing import NamedTuple

from aiokt.wire.errors import DeploySuperseded
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt_gateway.control.canary.checks import Traffic, asked_for_again
from aiokt_gateway.control.endangered_jobs import naming
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.service import Service
from aiokt_gateway.store.objects.base import Blobs


class Comparison(NamedTuple):
    spec: ServiceSpec  # if it is a revision's, then exactly so, which lets the rollout tell
    standing: Revision | None  # the revision to wait for, in place of making one
    warnings: list[str]


async def compare(
    service: Service,
    spec: ServiceSpec,
    host: Host | None,
    blobs: Blobs,
    traffic: Traffic,
    *,
    if_changed: bool,
) -> Comparison:
    """Without `if_changed` the same deploy makes fresh workers, but never at the cost of a job."""
    same = [each for each in service.record.current() if await _is_same(each, spec, host, blobs)]
    if not same:
        return Comparison(spec, None, [])
    if service.lost:
        await service.files.look()  # the deployer has sent them again
    revision, record, deploys = same[-1], service.record, service.deploys
    if record.canary is not None and revision.number == record.candidate:
        if (canary := asked_for_again(record.canary, spec, traffic)) != record.canary:
            deploys.change_share(canary, "it was deployed again")
        return Comparison(revision.spec, revision, [])
    is_serving, wants_share = revision.number == record.serving, isinstance(traffic, int | float)
    jobs = service.fleet.endangered_jobs.in_the_way_of(spec) if is_serving and not wants_share else set()
    is_coming = revision.number == record.candidate and not wants_share
    if not (if_changed or jobs) or not (is_serving or is_coming):
        return Comparison(revision.spec, None, [])
    if is_serving:
        deploys.keep_serving(
            DeploySuperseded(f"a later deploy of {service.key.name} asked for what it serves now")
        )
    why = f"nothing has changed, and new workers would end the {naming(jobs)}, so the present ones stay"
    return Comparison(revision.spec, revision, [] if if_changed else [why])


async def _is_same(revision: Revision, spec: ServiceSpec, host: Host | None, blobs: Blobs) -> bool:
    """A local deployer's environment is left out, since no two shells have the same."""
    old, new = revision.spec.code.argv, spec.code.argv
    if replace(spec, code=replace(spec.code, argv=old)) != revision.spec:
        return False
    if host and revision.host and host.python != revision.host.python:
        return False
    if old == new or old is None or new is None:
        return old == new
    arguments = await _arguments(old, blobs)
    return arguments is not None and arguments == await _arguments(new, blobs)


async def _arguments(digest: str, blobs: Blobs) -> object:
    """Each process salts its blob, so the digests say nothing. None if it is lost, or cannot be read."""
    try:
        return json.loads(b"".join(piece[2] for piece in await blobs.read([digest])))["arguments"]
    except (KeyError, RecursionError, TypeError, ValueError):
        return None

"""From a service's record to what a backup holds of it, and back.

A backup has nothing that ties a record to one installation or lets anyone in: no credential, no pod's life,
no client, and none of the deployer's environment.
"""

import asyncio
import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace

from aiokt.wire.errors import Error, TransientError
from aiokt.wire.schema.backup import SavedRevision, SavedService
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.rules import check_count, require
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.records import KEPT_REVISIONS, Record, Revision, group_name
from aiokt_gateway.control.scaling import starting_size
from aiokt_gateway.store.objects.base import Blobs


async def saved_service(name: str, record: Record, store: Blobs) -> SavedService:
    """Of a record that has a serving revision."""
    serving = record.current()[0]
    blobs = set(await store.sizes(serving.spec))
    lost, earlier = await store.missing(blobs), []  # which also keeps the others from being collected for now
    for revision in record.revisions:
        if revision.number < serving.number and revision.interface and not revision.failure:
            needed = await store.sizes(revision.spec)
            if not await store.missing(needed):
                earlier.append(_saved(revision))
                blobs.update(needed)
    held = tuple(sorted(blobs.difference(lost)))
    return SavedService(
        name, record.created, record.replicas, _saved(serving), tuple(earlier), held, bool(lost)
    )


def _saved(revision: Revision) -> SavedRevision:
    host = revision.host and replace(revision.host, env={})
    return SavedRevision(
        revision.number, revision.spec, revision.created, revision.interface or Interface(), host
    )


async def restored_record(
    saved: SavedService, store: Blobs, host: Host | None, secret_versions: Mapping[str, str], stamp: int
) -> tuple[Record, list[str]]:
    """Gives warnings too. With a new `stamp`, no earlier call can be taken for unstarted."""
    revisions = [*saved.earlier[-KEPT_REVISIONS:], saved.serving]
    numbers = [revision.number for revision in revisions]
    require(numbers == sorted(set(numbers)), "its revisions are not in order")
    for number in numbers:
        check_count(number, "a revision's number", 1, 2**53)
    times = [saved.created, *(revision.created for revision in revisions)]
    require(all(map(math.isfinite, times)), "a time in it is no number")
    await asyncio.to_thread(check_spec, saved.serving.spec)
    kept, warnings = [], []
    for revision in revisions:
        if revision is not saved.serving and (problem := await _problem_with(revision.spec, store)):
            warnings.append(f"revision {revision.number} is left out: {problem}")
            continue
        spec = _with_versions(revision.spec, secret_versions)
        uid, group = secrets.token_hex(6), group_name(saved.name, spec)
        own_host = host and _host_for(revision.host, host)
        kept.append(
            Revision(revision.number, uid, group, spec, revision.created, own_host, revision.interface)
        )
    record = replace(
        Record.new(ephemeral=False, stamp=stamp),
        created=saved.created,
        revisions=tuple(kept),
        serving=saved.serving.number,
        replicas=_size(saved.serving.spec, saved.replicas),
    )
    return record, warnings


async def _problem_with(spec: ServiceSpec, store: Blobs) -> str | None:
    try:
        await asyncio.to_thread(check_spec, spec)
        return "its files are missing" if await store.lacking(spec) else None
    except TransientError:
        raise
    except (ValueError, Error) as error:
        return str(error)


def _with_versions(spec: ServiceSpec, versions: Mapping[str, str]) -> ServiceSpec:
    """As a deploy would find them now, or the next one would replace the pods for nothing."""
    refs = tuple(replace(ref, version=versions.get(ref.name, ref.version)) for ref in spec.pod.secrets)
    return replace(spec, pod=replace(spec.pod, secrets=refs))


def _host_for(deployer: Host | None, restorer: Host) -> Host:
    """The deployer's interpreter has the service's libraries, if it is still there."""
    return replace(deployer, env=restorer.env) if deployer and os.path.exists(deployer.python) else restorer


def _size(spec: ServiceSpec, replicas: int) -> int:
    check_count(replicas, "its number of replicas", 0, 2**31)
    if spec.autoscaling is None and spec.distribution is None:
        check_spec(replace(spec, replicas=replicas))
        return replicas
    is_idle = spec.autoscaling and not (replicas or spec.autoscaling.min_scale)
    return 0 if is_idle else starting_size(spec, replicas)

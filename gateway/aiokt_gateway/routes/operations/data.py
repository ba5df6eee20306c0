"""The objects of the data store. Whoever may call in a namespace, and knows an object's id, may use it."""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import DataLost, Error
from aiokt.wire.schema.data import check_object_id
from aiokt.wire.schema.rules import require
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import Hold

_TELLING_TIMEOUT = 2.0  # a pod that is not told of a deletion finds out within half a minute


def holds_for(context: OperationContext, owner: str | None, ttl: float | None) -> list[Hold]:
    registry = context.gateway.data.registry
    require(owner is not None or ttl is not None, "data needs an owner or a ttl")
    require(ttl is None or 0 < ttl < math.inf, "a ttl must be a number of seconds above 0")
    holds = [] if owner is None else [registry.lease("client", check_object_id(owner))]
    return (
        holds if ttl is None else [*holds, Hold("ttl", "", min(registry.clock() + ttl, data_tables.FOR_EVER))]
    )


async def keep_refs(context: OperationContext, ids: Sequence[str], kind: str, *names: str) -> None:
    """They are stored, and stay for as long as the collector finds one of these holders to need them."""
    if ids and names:
        holds = [context.gateway.data.registry.lease(kind, name) for name in names]
        await context.gateway.data.keep(context.namespace, ids, holds, partial(perform, context))


@operation("data.begin", scope="call")
async def begin(
    context: OperationContext,
    id: str,
    listing: bytes,
    owner: str | None = None,
    ttl: float | None = None,
    in_place: bool = False,
) -> Any:
    data, namespace = context.gateway.data, context.namespace
    holds = holds_for(context, owner, ttl)
    if ttl is not None:  # which is counted from the commit
        holds.append(data.registry.lease("upload", ""))
    missing = await data.begin(namespace, id, listing, holds)
    if not context.principal.may_use_keys:
        return {"missing": list(await data.registry.sizes(namespace, id))}
    return {"missing": missing, "directory": data.directory(namespace) if in_place else None}


@operation("data.write", scope="call")
async def write(context: OperationContext, id: str, digests: list[str], chunks: list[bytes]) -> None:
    await context.gateway.data.write(context.namespace, id, digests, chunks)
    if not context.principal.may_use_keys:
        context.gateway.upload_proofs.note(context.namespace, id, digests)


@operation("data.commit", scope="call")
async def commit(
    context: OperationContext,
    id: str,
    checked: bool = False,
    owner: str | None = None,
    ttl: float | None = None,
) -> list[str]:
    data, proofs, namespace = context.gateway.data, context.gateway.upload_proofs, context.namespace
    holds = holds_for(context, owner, ttl)
    if (await data.registry.find(namespace, id)).state != "arriving":
        return []
    sizes = await data.registry.sizes(namespace, id)
    if not context.principal.may_use_keys and (owed := proofs.owed(namespace, id, sizes)):
        return owed
    if missing := await data.commit(namespace, id, flush=ttl is not None, checked=checked):
        return missing
    proofs.forget(namespace, id, sizes)
    if ttl is not None:
        await data.registry.write(data_tables.hold, namespace, [id], holds)
        await data.registry.write(data_tables.let_go, [data_tables.DueHold(namespace, id, "upload", "")])
    return []


@operation("data.open", scope="call", for_api_keys=True)
async def open_object(context: OperationContext, id: str, in_place: bool = False) -> Any:
    in_place &= context.principal.may_use_keys
    return dataclass_codec.dump(await context.gateway.data.open(context.namespace, id, in_place=in_place))


@operation("data.read", scope="call", for_api_keys=True)
async def read(context: OperationContext, id: str, digests: list[str]) -> list[bytes]:
    return await context.gateway.data.read(context.namespace, id, digests)


@operation("data.relay", scope="call", for_api_keys=True)
async def relay(context: OperationContext, name: str, replica: str, id: str, digests: list[str]) -> Any:
    """From a pod, for a reader that cannot reach it."""
    service = await context.adopted_service(name)
    if (holder := service.replicas.get(replica)) is None:
        raise DataLost("the pod is gone")
    await holder.wait_for_first_answer()
    if not holder.connected:
        raise DataLost(f"the gateway cannot reach the pod: {holder.cause or 'it is stopping'}")
    return await holder.operate("data.read", {"id": id, "digests": digests})


@operation("data.delete", scope="call")
async def delete(context: OperationContext, id: str) -> None:
    went = await context.gateway.data.registry.delete(context.namespace, id)
    await tell_pods(context, went.get((context.namespace, id), ()), [id])


async def tell_pods(context: OperationContext, services: Iterable[str], ids: list[str] | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TELLING_TIMEOUT):
            for name in services:
                with contextlib.suppress(Error):
                    await perform(context, "data.review", {"name": name, "ids": ids})


@operation("data.review", scope="call")
async def review(context: OperationContext, name: str, ids: list[str] | None = None) -> None:
    """Have a service's pods ask whether these objects, or all that they have, still exist."""
    replicas = [each for each in context.service(name).replicas.values() if each.connected and each.has_data]
    reviews = (each.operate("data.review", {"ids": ids}) for each in replicas)
    await asyncio.gather(*reviews, return_exceptions=True)


@operation("data.renew", scope="call")
async def renew(context: OperationContext, owner: str) -> None:
    await context.gateway.data.registry.renew(context.namespace, owner)


@operation("data.release", scope="call")
async def release(context: OperationContext, owner: str) -> None:
    await context.gateway.data.registry.release(context.namespace, "client", owner)


@operation("data.pods", scope="call", for_api_keys=True)
async def pods(context: OperationContext, name: str) -> int | None:
    """How many the service has. None if any is of an earlier release, which knows nothing of refs."""
    replicas = (await context.adopted_service(name)).replicas.values()
    return None if any(each.state and not each.has_data for each in replicas) else len(replicas)

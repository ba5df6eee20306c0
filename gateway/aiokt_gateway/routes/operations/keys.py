"""The keys of the data store. Tokens that may deploy can use them, and so can services' own."""

import asyncio
import hashlib
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError
from aiokt.wire.schema.data import check_object_id
from aiokt.wire.schema.keys import KeyKind, check_key_size, key_bytes, normal_key
from aiokt_gateway.data.registry import LEASE, Went
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import tell_pods
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store import key_tables, window_tables
from aiokt_gateway.store.window_tables import Quorum, WindowMember

_WINDOW_GLANCE = 0.05
_WINDOW_WAIT = 5.0  # in one operation


async def _require_right_to_change(context: OperationContext, prefix: str) -> None:
    """Every change passes here. It may touch the paths that begin with `prefix`, and the folders of that."""
    if context.principal.scope == "deploy":
        return
    for key, service in context.gateway.controller.mounted_keys(context.namespace).items():
        if f"{key}/".startswith(prefix) or prefix.startswith(f"{key}/"):
            raise AuthError(
                f"the service {service} mounts the key {key!r}, so changing that needs a token with scope "
                "'deploy'. Use another key, or give this service serving(token_scope='deploy')",
                status_code=403,
            )


async def _key_to_put(context: OperationContext, key: str) -> str:
    check_key_size(key := normal_key(key))
    await _require_right_to_change(context, f"{key}/")
    return key


async def _tell_of(context: OperationContext, went: Went) -> None:
    if services := set().union(*went.values()):
        await tell_pods(context, services, [id for (_, id), had_it in went.items() if had_it])


@operation("keys.begin", scope="keys")
async def begin(
    context: OperationContext, key: str, kind: KeyKind, listing: bytes, owner: str, force: bool = False
) -> str:
    keys, key = context.gateway.keys, await _key_to_put(context, key)
    lease = context.gateway.data.registry.lease("client", check_object_id(owner))
    return await keys.begin(context.namespace, key, kind, listing, lease, force=force)


@operation("keys.put", scope="keys")
async def put(context: OperationContext, key: str, kind: KeyKind, id: str, force: bool = False) -> None:
    keys, key = context.gateway.keys, await _key_to_put(context, key)
    await _tell_of(context, await keys.put(context.namespace, key, kind, check_object_id(id), force=force))


@operation("keys.open", scope="keys")
async def open_key(context: OperationContext, key: str, owner: str) -> Any:
    hold = context.gateway.data.registry.lease("client", check_object_id(owner))
    return dataclass_codec.dump(await context.gateway.keys.resolve(context.namespace, normal_key(key), hold))


@operation("keys.list", scope="keys")
async def list_keys(context: OperationContext, key: str = "") -> Any:
    return await context.gateway.keys.children(context.namespace, normal_key(key, may_be_empty=True))


@operation("keys.remove", scope="keys")
async def remove(context: OperationContext, key: str, recursive: bool = False, prefix: bool = False) -> bool:
    """Whether anything was there. A prefix keeps its last slash, or `a/` would match `ab`."""
    keys, key = context.gateway.keys, normal_key(key) + "/" * (prefix and key.endswith("/"))
    await _require_right_to_change(context, key if prefix else f"{key}/")
    went = await keys.remove(context.namespace, key, recursive=recursive, is_prefix=prefix)
    await _tell_of(context, went or {})
    return went is not None


@operation("keys.usage", scope="keys")
async def usage(context: OperationContext) -> dict[str, int]:
    data, namespace = context.gateway.data, context.namespace
    return {"bytes": await data.usage(namespace), "quota": await data.quota()}


@operation("keys.exist", scope="deploy")
async def exist(context: OperationContext) -> bool:
    registry = context.gateway.data.registry
    return await registry.may_have_rows() and await registry.read(key_tables.exist, context.namespace)


@operation("keys.join", scope="keys")
async def join(
    context: OperationContext, group: str, owner: str, quorum: Quorum, address: str, reads: list[str]
) -> dict[str, Any]:
    """A broadcast window. Without `ids` in the answer it is still open, and the member asks again."""
    registry, namespace = context.gateway.data.registry, context.namespace
    member = WindowMember(check_object_id(owner), address, list(map(normal_key, reads)))
    name, now = hashlib.sha256(key_bytes(group)).hexdigest(), registry.clock()
    members, opened = await registry.write(
        window_tables.join, namespace, name, member, quorum, now, now + LEASE
    )
    wait = _WINDOW_WAIT if quorum.timeout is None else min(_WINDOW_WAIT, opened + quorum.timeout - now)
    deadline = asyncio.get_running_loop().time() + wait
    while (ids := await registry.read(window_tables.outcome, namespace, owner)) is None:
        if asyncio.get_running_loop().time() >= deadline:
            return {"members": members}
        await asyncio.sleep(_WINDOW_GLANCE)
    return {"ids": ids}


@operation("keys.leave", scope="keys")
async def leave(context: OperationContext, owner: str) -> None:
    await context.gateway.data.registry.write(window_tables.leave, context.namespace, check_object_id(owner))

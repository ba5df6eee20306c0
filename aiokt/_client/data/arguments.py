"""Refs among a call's arguments."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiokt._client.data.refs import Ref, noting_refs, ref_to
from aiokt.wire import hooks
from aiokt.wire.codecs import Payload, encode_call
from aiokt.wire.errors import Error

if TYPE_CHECKING:
    from aiokt._client.connection.repeating import SessionSource

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_CLEAN_UP_TIMEOUT = 3.0


def refs_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Ref[Any]]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, Ref)]


def encode_noting_refs(
    args: Sequence[Any], kwargs: dict[str, Any], codec: str, *, inline: bool = False
) -> tuple[Payload, list[str]]:
    """With the ids of the refs at any depth, which whoever stores the call has to keep."""
    if not hooks.refs_exist:
        return encode_call(list(args), kwargs, codec, inline=inline), []
    with noting_refs() as found:
        return encode_call(list(args), kwargs, codec, inline=inline), list(found)


def routing_hint(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """The option by which a call prefers a replica that has its largest ref."""
    refs = refs_among(args, kwargs)
    return {"refs": max(refs, key=lambda ref: ref._size)._hint} if refs else {}


@contextlib.asynccontextmanager
async def stored_call(
    body: Payload, codec: str, client: "SessionSource", namespace: str
) -> AsyncIterator[tuple[Payload, str]]:
    """A small body that stands for this one, and the id of the ref in it. That is deleted after the block."""
    ref = await ref_to(body, codec, client, namespace, is_call=True)
    try:
        yield encode_call([ref], {}, codec), ref._id
    finally:
        with contextlib.suppress(Error, TimeoutError):  # it goes with the client at the latest
            async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
                await ref.delete_async()


async def with_values(
    args: Sequence[Any], kwargs: Mapping[str, Any], *, may_unpickle: bool, gpu: int | None
) -> Arguments:
    """As the target gets them."""
    from aiokt.wire.data.batches import a_few_at_once

    values: dict[Ref[Any], Any] = dict.fromkeys(refs_among(args, kwargs))

    async def load(ref: Ref[Any]) -> None:
        values[ref] = await ref._load(may_unpickle=may_unpickle, gpu=gpu, as_worker=True)

    await a_few_at_once(list(values), load)
    if call := next((value for ref, value in values.items() if ref._state.get("call")), None):
        return await with_values(call["args"], call["kwargs"], may_unpickle=may_unpickle, gpu=gpu)

    def value_of(each: Any) -> Any:
        return values[each] if isinstance(each, Ref) else each

    return tuple(map(value_of, args)), {name: value_of(each) for name, each in kwargs.items()}

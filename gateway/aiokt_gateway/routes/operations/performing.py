"""Performs an operation at the gateway or gateways that it concerns, for the channel and the HTTP API."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any

from aiokt.wire.calls.operations import follow, operate
from aiokt.wire.errors import CallLost, ProtocolError
from aiokt.wire.schema.shards import service_named
from aiokt_gateway.control.shard import counted_in
from aiokt_gateway.control.table import unreadable
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import OPERATIONS, Arguments, operation, prepare

_GATHER_TIMEOUT = 20.0
_GLANCE = 0.1
_OWNERS = 3  # that one operation is asked of in turn


def perform(context: OperationContext, name: str, arguments: Arguments) -> Any:
    """Gives a coroutine or an async generator."""
    here = prepare(context, name, arguments)
    streams = inspect.isasyncgenfunction(OPERATIONS[name].function)
    return (_stream if streams else _answer)(context, name, arguments, here)


async def _service_of(context: OperationContext, name: str, arguments: Arguments) -> str | None:
    find = OPERATIONS[name].service
    if find is not None and context.gateway.is_one_of_several:
        return await find(context, arguments)
    return service_named(name, arguments)


async def _stream(
    context: OperationContext, name: str, arguments: Arguments, here: Callable[[], Any]
) -> AsyncGenerator[Any, None]:
    service = await _service_of(context, name, arguments)
    with contextlib.ExitStack() as session:
        if service is None or (number := context.elsewhere(service)) is None:
            items = here()
        else:
            items = follow(session.enter_context(context.onward.for_operation(number)), name, arguments)
        async with contextlib.aclosing(items):
            async for item in items:
                yield item


async def _answer(context: OperationContext, name: str, arguments: Arguments, here: Callable[[], Any]) -> Any:
    found, service = OPERATIONS[name], await _service_of(context, name, arguments)

    async def ask() -> Any:
        if service is None:
            if found.merge is None:
                return await here()
            return found.merge(await _from_every_owner(context, name, arguments, here))
        if (number := context.elsewhere(service)) is None:
            return await here()
        with context.onward.for_operation(number) as owner:
            return await operate(owner, name, arguments)

    if found.unrepeatable:
        shard = context.shard_for(service)
        with counted_in(shard.requests if shard else set()):
            return await ask()
    # A client asks the next owner of its own shard. Of any other it knows nothing.
    if (
        service is not None
        and context.gateway.is_one_of_several
        and (not context.shard or context.elsewhere(service) is not None)
    ):
        for _ in range(_OWNERS - 1):
            with contextlib.suppress(CallLost):
                return await ask()
    return await ask()


async def _from_every_owner(
    context: OperationContext, name: str, arguments: Arguments, here: Callable[[], Any]
) -> list[Any]:
    """Each shard is answered for once, however it moves meanwhile."""
    if not context.gateway.is_one_of_several:
        if not context.gateway.controller.has_read(context.namespace):
            raise unreadable(context.namespace)
        return [await here()]
    answers, deadline = [], time.monotonic() + _GATHER_TIMEOUT
    left = list(range(context.gateway.controller.shard_count))
    while left:
        asked, part = {"operation": name, "arguments": arguments, "shards": left}, None
        with contextlib.suppress(CallLost):
            if any(map(context.gateway.ownership.held, left)):
                part = await for_own_shards(context, name, arguments, left)
            else:
                with context.onward.for_operation(left[0], of_one_service=False) as owner:
                    part = await operate(owner, "for_own_shards", asked)
        if part:
            answers.append(part["answer"])
            left = [number for number in left if number not in part["shards"]]
        elif time.monotonic() > deadline:
            raise unreadable(context.namespace)
        else:
            await asyncio.sleep(_GLANCE)
    return answers


@operation("for_own_shards", scope="call", for_api_keys=True)
async def for_own_shards(context: OperationContext, operation: str, arguments: Any, shards: list[int]) -> Any:
    """None if it has none of them ready, or lost one meanwhile."""
    if not isinstance(arguments, dict) or not (operation in OPERATIONS and OPERATIONS[operation].merge):
        raise ProtocolError(f"{operation!r:.60} is no operation for every owner")
    controller = context.gateway.controller
    own = [
        shard
        for number, shard in controller.shards.items()
        if number in shards and not controller.is_behind(shard, context.namespace)
    ]
    if not own:
        return None
    answer = await prepare(replace(context, only=own), operation, arguments)()
    if any(shard.given_up.is_set() for shard in own):
        return None
    return {"shards": [shard.number for shard in own], "answer": answer}

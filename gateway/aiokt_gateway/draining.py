"""Waiting for the work that a change of gateway would fail: before a shard moves, and before a stop."""

from collections.abc import Callable, Collection, Iterator

import anyio

from aiokt.wire.calls.bounded_relay import BoundedRelay
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.routes.state import GatewayState

_GLANCE = 0.01
# How long the work that is open gets while new requests are served, and then while they are held:
_TO_BALANCE = 1.0, 0.5
_TO_STOP = 15.0, 5.0

Open = tuple[object, Collection[object]]  # a piece of work, and what has it until it ends


async def settle(gateway: GatewayState, shard: Shard, hold_requests: Callable[[], None]) -> bool:
    """A gateway that stops must go ahead in the end. Otherwise the shard can stay where it is."""
    must = gateway.draining
    serving, holding = _TO_STOP if must else _TO_BALANCE
    with anyio.move_on_after(serving) as first:
        await until_ended(list(would_be_lost(gateway, shard)))
    if first.cancelled_caught and not must:
        return False
    hold_requests()
    # If something is to be cut anyway, the gap is kept short.
    with anyio.move_on_after(_TO_BALANCE[1] if first.cancelled_caught else holding):
        while work := list(would_be_lost(gateway, shard)):
            await until_ended(work)
        return True
    return must


async def until_ended(work: list[Open]) -> None:
    for piece, holder in work:
        while piece in holder:  # noqa: ASYNC110  (calls have no event, which each would pay for)
            await anyio.sleep(_GLANCE)


def would_be_lost(gateway: GatewayState, shard: Shard) -> Iterator[Open]:
    all_resume = not gateway.stop_replicas
    on_earlier_pods = {
        (origin, service.key.name)
        for service in gateway.controller.services_of(shard)
        if any(not replica.destination.can_hold for replica in service.replicas.values())
        for origin in service.router.backlogs
    }
    for request in shard.requests:
        yield request, shard.requests
    for origin in shard.origins.all:
        for number, call in origin.calls.items():
            if isinstance(call, BoundedRelay) and "job" not in call.frame[5]:
                can_resume = origin.name is not None and (origin, call.frame[2]) not in on_earlier_pods
                if not (all_resume and can_resume):
                    yield number, origin.calls

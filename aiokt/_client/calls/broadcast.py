"""A broadcast whose large arguments go through the data store, so that pods pass them on to each other."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from aiokt._client.calls.call import CallState, Sent
from aiokt._client.calls.plan import CallPlan
from aiokt._client.data.arguments import stored_call
from aiokt._client.data.refs import noting_refs
from aiokt.wire.codecs.parts import size_of
from aiokt.wire.errors import LimitExceeded

_STORE_FROM = 8 * 1024**2


class Broadcast(Sent):
    __slots__ = ("refs",)

    def __init__(self, plan: CallPlan, args: tuple[Any, ...], kwargs: dict[str, Any], spent: float) -> None:
        with noting_refs() as refs:
            CallState.__init__(self, plan, args, kwargs, spent)
        self.refs = list(refs)

    async def run(self) -> Any:
        async with contextlib.AsyncExitStack() as stack:
            async with self._in_time():
                if await self._is_worth_storing():
                    stored = stored_call(
                        self.body, self.plan.codec, self.plan.client, self.plan.info.namespace
                    )
                    with contextlib.suppress(LimitExceeded):  # a plain broadcast needs no quota
                        self.body, id = await stack.enter_async_context(stored)
                        self.refs.append(id)
            return await self._run()

    async def _run(self) -> Any:
        self.attempt = self.send()
        return await self.carry_on()

    async def _is_worth_storing(self) -> bool:
        client, info = self.plan.client, self.plan.info
        if size_of(self.body) < _STORE_FROM:
            return False
        session = await client._session(info.namespace, info.name)
        if session.caller.same_host or "data" not in session.welcome:  # on one machine all map one copy
            return False
        pods = await client._operate("data.pods", {"name": info.name}, info.namespace) or 0
        return pods > 1 or (pods == 1 and bool(self.plan.options.replay))

    @contextlib.asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        limit = asyncio.timeout(None if self.deadline is None else self.deadline - time.monotonic())
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise self._timeout() from None

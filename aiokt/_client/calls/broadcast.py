"""A broadcast whose large arguments go through the data store, so that pods pass them on to each other."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from aiokt._client.calls.call import CallState, Sent
from aiokt._client.calls.plan import CallPlan
from aiokt._client.data.arguments import stored_call
from aiokt._client.data.refs import Ref, noting_refs
from aiokt.wire.calls.credit import size_of
from aiokt.wire.errors import Error, LimitExceeded

_STORE_FROM = 8 * 1024**2
_CLEAN_UP_TIMEOUT = 3.0


class Broadcast(Sent):
    __slots__ = ("refs",)

    def __init__(self, plan: CallPlan, args: tuple[Any, ...], kwargs: dict[str, Any], spent: float) -> None:
        with noting_refs() as refs:
            CallState.__init__(self, plan, args, kwargs, spent)
        self.refs = list(refs)

    async def run(self) -> Any:
        async with self._in_time():
            stored = await self._store_if_large()
        try:
            return await self._run()
        finally:
            if stored is not None:
                with contextlib.suppress(Error, TimeoutError):  # it goes with the client at the latest
                    async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
                        await stored.delete_async()

    async def _run(self) -> Any:
        self.attempt = self.send()
        return await self.carry_on()

    async def _store_if_large(self) -> Ref[Any] | None:
        client, info = self.plan.client, self.plan.info
        if size_of(self.body) < _STORE_FROM or self.plan.streams:
            return None
        session = await client._session(info.namespace, info.name)
        if session.caller.same_host or "data" not in session.welcome:  # then all map one copy already
            return None
        pods = await client._operate("data.pods", {"name": info.name}, info.namespace)
        if not pods or (pods < 2 and not self.plan.options.replay):
            return None
        try:
            self.body, stored = await stored_call(self.body, self.plan.codec, client, info.namespace)
        except LimitExceeded:  # of the quota, which a plain broadcast does not need
            return None
        self.refs.append(stored._id)
        return stored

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

"""A broadcast that later workers get too. It is kept once the present ones have run it without an error."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from aiokt._client.calls.broadcast import Broadcast
from aiokt._client.connection import repeating
from aiokt._client.connection.session import ClientSession
from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.replayed import ReplayedValue, for_replays
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.loading import ReplayedCall
from aiokt.wire.storage.blobs import push


class ReplayingBroadcast(Broadcast):
    __slots__ = ()

    async def _run(self) -> Any:
        plan = self.plan
        if not plan.options.replay:
            await self._ask(self._forget)  # first, since the value may be what keeps workers from starting
            return await super()._run()
        value = await asyncio.to_thread(ReplayedValue, self.body)
        await self._ask(functools.partial(self._upload, value))
        self.options = {**self.options, "replay": value.digest}
        results = await super()._run()
        await self._ask(functools.partial(self._keep, value))
        return results

    async def _upload(self, value: ReplayedValue, session: ClientSession) -> None:
        gateway = for_replays(functools.partial(operate, session.caller), name=self.plan.info.name)
        await push(gateway, {value.digest: value})

    async def _keep(self, value: ReplayedValue, session: ClientSession) -> None:
        await self._upload(value, session)  # nothing is sent, unless the gateway has dropped it meanwhile
        call = dataclass_codec.dump(
            ReplayedCall(self.plan.method, value.digest, self.plan.codec, tuple(self.refs))
        )
        await operate(session.caller, "replays.keep", {"name": self.plan.info.name, "call": call})

    async def _forget(self, session: ClientSession) -> None:
        if "pinning" in session.welcome:  # or else it has kept nothing
            arguments = {"name": self.plan.info.name, "method": self.plan.method}
            await operate(session.caller, "replays.forget", arguments)

    async def _ask(self, work: Callable[[ClientSession], Awaitable[None]]) -> None:
        info = self.plan.info
        async with self._in_time():
            await repeating.repeat(self.plan.client, info.namespace, work, service=info.name)

"""A gateway that holds its data directory's lock owns the one shard for as long as it runs."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from aiokt.wire.errors import GatewayUnavailable
from aiokt.wire.version import VERSION
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.ownership.base import Owner, ShardHost
from aiokt_gateway.store.epoch import next_epoch


class SoleOwnership:
    peers = None
    is_cut_off = False
    _shard: Shard

    def __init__(self, data: Path, host: ShardHost) -> None:
        self._data = data
        self._host = host

    async def start(self) -> None:
        [self._shard] = self._host.take({0: await asyncio.to_thread(next_epoch, self._data)})
        await self._host.catch_up()

    def held(self, number: int) -> Shard | None:
        return None if self._shard.given_up.is_set() else self._shard

    async def reach(
        self, number: int, connect: Callable[[Owner], Awaitable[object]], after: int = 0
    ) -> Shard:
        if (shard := self.held(number)) is None:
            raise GatewayUnavailable("the gateway is stopping")
        return shard

    async def confirm(self, shard: Shard) -> None:
        """The lock is proof."""

    async def hand_over(self) -> None:
        """The next gateway waits for the lock."""

    async def aclose(self) -> None:
        """The lock goes with the process."""

    def report(self) -> dict[str, Any]:
        me = {"name": socket.gethostname(), "version": VERSION, "shards": 1, "leaving": False}
        return {"gateways": [me], "owners": [me["name"]], "database": None}

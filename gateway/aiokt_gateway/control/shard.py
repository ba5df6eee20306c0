"""A part of all services, for as long as this gateway owns it. A lone gateway has one, which is all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import anyio

from aiokt.wire.errors import GatewayUnavailable
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.routing.origin import Origins
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import Fence, Superseded

_NEWS_TIMEOUT = 5.0


class Shard:
    def __init__(self, number: int, count: int, epoch: int) -> None:
        self.number = number
        self.epoch = epoch
        self.origins = Origins(epoch, asyncio.get_running_loop().call_later)
        self.read: set[str] = set()  # the namespaces whose records have been taken up
        self.http_callers: dict[str, Caller] = {}  # by namespace
        self.requests: set[object] = set()  # HTTP requests, operations and teardowns that a change would cut
        self.given_up = asyncio.Event()
        self.on_fenced: Callable[[], None] = ignore  # a pod says that it answers to a later owner
        self.on_pod_request: Callable[[Any, Any, Any], None] = ignore  # its service, its replica, the note
        self._count = count
        self._routers: dict[str, dict[str, ServiceRouter]] = {}

    def __contains__(self, key: ServiceKey) -> bool:
        return shard_of(*key, self._count) == self.number

    @property
    def fence(self) -> Fence:
        return Fence(self.number, self.epoch)

    @contextlib.asynccontextmanager
    async def as_owner(self) -> AsyncIterator[Fence]:
        """For a write. If there is a later owner, the client is first sent on to it, and asks there."""
        try:
            yield self.fence
        except Superseded as error:
            with anyio.move_on_after(_NEWS_TIMEOUT):
                await self.given_up.wait()
            raise GatewayUnavailable(str(error)) from None

    def routers(self, namespace: str) -> dict[str, ServiceRouter]:
        """Its services there, by name. The same table every time, kept up to date."""
        return self._routers.setdefault(namespace, {})


@contextlib.contextmanager
def counted_in(requests: set[object]) -> Iterator[None]:
    requests.add(request := object())
    try:
        yield
    finally:
        requests.remove(request)


@dataclass(frozen=True)
class Claim:
    """The records that some shards have in one namespace."""

    namespace: str
    shards: Collection[Shard]
    records: Mapping[ServiceKey, bytes]

    def covers(self, key: ServiceKey) -> bool:
        """Whether it tells if there is such a service."""
        return key.namespace == self.namespace and any(
            key in shard and not shard.given_up.is_set() for shard in self.shards
        )

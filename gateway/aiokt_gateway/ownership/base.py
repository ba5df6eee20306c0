"""What routes ask about ownership, and what it asks of the rest of the gateway."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from aiokt_gateway.control.shard import Shard
from aiokt_gateway.ownership.peers import NewsReader, Peer, PeerGroup

T = TypeVar("T")


class Owner(NamedTuple):
    peer: Peer
    epoch: int


class ShardHost(NewsReader, Protocol):
    def take(self, epochs: Mapping[int, int]) -> list[Shard]: ...

    async def catch_up(self) -> None:
        """Adopt the services of the shards that were taken."""

    def give_up(self, shard: Shard) -> Callable[[], Awaitable[None]]:
        """No caller that can resume hears from it again. What this gives finishes the job."""

    async def settle(self, shard: Shard, hold_requests: Callable[[], None]) -> bool:
        """Wait for a moment at which a change of owner would fail nothing. Says whether to go ahead."""


class Ownership(Protocol):
    @property
    def peers(self) -> PeerGroup | None:
        """None for a lone gateway."""

    @property
    def is_cut_off(self) -> bool:
        """Whether it has lost shards, and cannot find out to whom."""

    async def start(self) -> None: ...

    def held(self, number: int) -> Shard | None:
        """The shard, if it takes new requests here now."""

    async def reach(self, number: int, connect: Callable[[Owner], Awaitable[T]], after: int = 0) -> Shard | T:
        """Wait until the shard is here, or `connect` has reached its owner. Raises GatewayUnavailable.

        What another gateway has sent here under the epoch `after` goes on only to a later owner.
        """

    async def confirm(self, shard: Shard) -> None:
        """Raises unless it is still this gateway's."""

    async def hand_over(self) -> None:
        """Give every shard to a gateway that stays, if there is one to be had."""

    async def aclose(self) -> None:
        """Once the shards that were left have been given up."""

    def report(self) -> dict[str, Any]:
        """The gateways, the owner of each shard, and any trouble with the database."""

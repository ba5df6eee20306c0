"""One of several gateways: it renews its lease, follows the table of shards, and makes its own moves."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import anyio

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import GatewayUnavailable
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.ownership import plan
from aiokt_gateway.ownership.base import Owner, ShardHost
from aiokt_gateway.ownership.peers import PeerGroup
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.leases import Leases, LeaseTable, Member
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)
T = TypeVar("T")

_RENEW_EVERY = 1.0
_REACH_TIMEOUT = 15.0  # three leases
_GLANCE = 0.25
_FIRST_DELAY, _LONGEST_DELAY = 2.0, 60.0  # before another try at moving a shard that was too busy


class SharedOwnership:
    peers: PeerGroup | None = None  # once it has started

    def __init__(
        self, url: str, me: Member, tls: tuple[ssl.SSLContext, str] | None, host: ShardHost, tasks: Tasks
    ) -> None:
        self._me = me
        self._tls = tls
        self._host = host
        self._tasks = tasks.child()
        self._due, self._changed = asyncio.Event(), asyncio.Event()
        self._leases = Leases(url, self._due.set)
        self._table = LeaseTable({}, [])
        self._trouble: str | None = None  # with the database
        self._in_contact_since: float | None = None
        self._owned: dict[int, Shard] = {}
        self._serving: dict[int, Shard] = {}  # those that are adopted, and not about to go
        self._taken: dict[int, int] = {}  # by shard: the last epoch that it had here
        self._fenced: WeakSet[Shard] = WeakSet()
        self._moving: set[Shard] = set()
        self._closing: set[int] = set()
        self._failed_moves: dict[int, int] = {}

    async def start(self) -> None:
        secret = await self._leases.peer_secret()
        self.peers = PeerGroup(self._me, secret, self._tls, self._tasks, self._hear, self._host)
        await self._step()
        self._tasks.keep_running("the lease", self._keep_lease, vital=True)

    # What routes ask

    @property
    def is_cut_off(self) -> bool:
        return self._trouble is not None and bool(self._lost())

    def held(self, number: int) -> Shard | None:
        return self._serving.get(number)

    async def reach(self, number: int, connect: Callable[[Owner], Awaitable[T]], after: int = 0) -> Shard | T:
        if after > self._table.shards[number].epoch:
            self._due.set()
        deadline = time.monotonic() + _REACH_TIMEOUT
        while (shard := self.held(number)) is None:
            changed, (owner, epoch) = self._changed, self._table.shards[number]
            if epoch > after and (peer := self._group.by_id.get(owner or "")) and peer.is_reachable:
                with contextlib.suppress(OSError):
                    return await connect(Owner(peer, epoch))
            if time.monotonic() > deadline:
                # The caller's token has not been checked yet, so it is not told the database's address.
                why = "PostgreSQL is away" if self._trouble else "`kt check` looks for the cause"
                raise GatewayUnavailable(
                    f"the service's gateway does not answer, and none has taken over: {why}"
                )
            with anyio.move_on_after(_GLANCE):
                await changed.wait()
        return shard

    async def confirm(self, shard: Shard) -> None:
        if await self._leases.epoch(shard.number) != shard.epoch:
            self._give_up(shard)
            raise GatewayUnavailable("another gateway has taken the service over")

    def report(self) -> dict[str, Any]:
        gateways = [
            {"name": m.name, "version": m.version, "shards": self._table.count_of(m.id), "leaving": m.leaving}
            for m in sorted(self._table.members.values(), key=lambda member: member.name)
        ]
        names = {member.id: member.name for member in self._table.members.values()}
        owners = [names.get(row.owner or "") for row in self._table.shards]
        return {"gateways": gateways, "owners": owners, "database": self._trouble}

    # Stopping

    async def hand_over(self) -> None:
        self._me = replace(self._me, leaving=True)
        self._due.set()
        while self._trouble is None and any(not m.leaving for m in self._table.members.values()):
            if not self._table.count_of(self._me.id) and self._table.members.get(self._me.id) == self._me:
                return
            await self._changed.wait()

    async def aclose(self) -> None:
        await self._tasks.aclose()
        with contextlib.suppress(StoreError), anyio.move_on_after(_RENEW_EVERY):
            await self._leases.expel(self._me.id, has_ended=True)
            await self._leases.announce()
        self._leases.close()

    # The lease

    @property
    def _group(self) -> PeerGroup:
        assert self.peers is not None
        return self.peers

    def _hear(self, fenced: Shard | None = None) -> None:
        """Without the database, it is other gateways that tell of a later owner, and without those, pods.

        A pod comes last since it runs its owner's code, and the shard has others' services too.
        """
        self._fenced.update([fenced] if fenced else ())
        peers = self._group.by_id.values()
        is_alone = self._trouble and peers and not any(peer.is_reachable for peer in peers)
        for number, shard in list(self._owned.items()):
            is_outdated = any(peer.epochs[number] > shard.epoch for peer in peers if peer.epochs)
            if is_outdated or (is_alone and shard in self._fenced):
                self._give_up(shard)
        self._stir()

    def _stir(self) -> None:
        self._due.set()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _keep_lease(self) -> None:
        while True:
            with anyio.move_on_after(_RENEW_EVERY):
                await self._due.wait()
            self._due.clear()
            try:
                await self._step()
            except StoreError as error:
                if self._trouble is None:
                    logger.warning("No service changes its gateway until this is over: %s", error)
                self._trouble, self._in_contact_since = str(error), None
                self._hear()
                await asyncio.sleep(_GLANCE)

    async def _step(self) -> None:
        self._table = table = await self._leases.renew(self._me)
        if self._trouble is not None:
            logger.info("PostgreSQL is back")
        self._trouble, self._in_contact_since = None, self._in_contact_since or time.monotonic()
        self._fenced.clear()
        self._group.follow(table.members.values(), [row.epoch for row in table.shards])
        self._follow(table)
        peers = self._group.by_id.items()
        ended = {name for name, peer in peers if peer.has_ended}
        moves = plan.moves(
            table,
            self._me.id,
            reachable={name for name, peer in peers if peer.is_reachable},
            ended=ended,
            in_contact_for=time.monotonic() - self._in_contact_since,
        )
        for name in moves.expel:
            why = "its process has ended" if name in ended else "it has not renewed its lease"
            logger.warning("Taking the shards of %s away: %s", table.members[name].name, why)
            await self._leases.expel(name, has_ended=name in ended)
        taking = moves.take + self._lost()
        for number in taking:
            await self._leases.assign(number, table.shards[number].epoch, self._me.id)
        if moves.expel or taking:
            await self._leases.announce()
        for shard in {self._serving[n] for n in moves.give if n in self._serving} - self._moving:
            self._moving.add(shard)
            self._tasks.start(f"moving shard {shard.number}", partial(self._move, shard))

    def _lost(self) -> list[int]:
        """Those that the table has here under an epoch that is over, as after a restore of the database."""
        return [
            number
            for number, row in enumerate(self._table.shards)
            if row.owner == self._me.id
            and row.epoch <= self._taken.get(number, 0)
            and number not in self._owned
        ]

    def _follow(self, table: LeaseTable) -> None:
        for number, shard in list(self._owned.items()):
            if table.shards[number] != (self._me.id, shard.epoch):
                self._give_up(shard)
        epochs = {
            number: row.epoch
            for number, row in enumerate(table.shards)
            if row.owner == self._me.id
            and row.epoch > self._taken.get(number, 0)
            and number not in self._closing
        }
        if epochs:
            self._take(epochs)
        self._announce()

    def _take(self, epochs: Mapping[int, int]) -> None:
        shards = self._host.take(epochs)
        self._taken |= epochs
        for shard in shards:
            self._owned[shard.number], shard.on_fenced = shard, partial(self._hear, shard)

        async def open_when_adopted() -> None:
            await self._host.catch_up()
            logger.info("took over the shards %s", ", ".join(map(str, epochs)))
            self._open(shards)

        self._tasks.start("taking shards over", open_when_adopted)

    def _open(self, shards: list[Shard]) -> None:
        self._serving |= {shard.number: shard for shard in shards if self._owned.get(shard.number) is shard}
        self._stir()

    def _give_up(self, shard: Shard) -> None:
        def closed() -> None:
            self._closing.remove(shard.number)
            self._due.set()

        if self._owned.get(shard.number) is shard and not shard.given_up.is_set():
            del self._owned[shard.number]
            self._serving.pop(shard.number, None)
            self._failed_moves.pop(shard.number, None)
            self._closing.add(shard.number)
            self._tasks.start(f"giving up shard {shard.number}", self._host.give_up(shard), on_end=closed)

    async def _move(self, shard: Shard) -> None:
        def hold_requests() -> None:
            if self._serving.get(shard.number) is shard:
                del self._serving[shard.number]

        try:
            if not await self._host.settle(shard, hold_requests):
                self._open([shard])
                await self._postpone(shard)
                return
            to = self._successor(shard)  # asked again, since settling takes time
            if to and await self._leases.assign(shard.number, shard.epoch, to):
                self._give_up(shard)
                await self._leases.announce()
        except StoreError as error:
            logger.warning("could not hand shard %d over: %s", shard.number, error)
        finally:
            self._moving.remove(shard)
            self._open([shard])

    def _successor(self, shard: Shard) -> str | None:
        peer = self._group.by_id.get(plan.targets(self._table).get(shard.number, ""))
        return peer.member.id if peer and peer.is_reachable else None

    async def _postpone(self, shard: Shard) -> None:
        """Each try may hold its requests up for a moment."""
        tries = self._failed_moves[shard.number] = self._failed_moves.get(shard.number, 0) + 1
        with anyio.move_on_after(backoff(tries, _FIRST_DELAY, _LONGEST_DELAY)):
            while not (self._me.leaving or shard.given_up.is_set()):
                await self._changed.wait()

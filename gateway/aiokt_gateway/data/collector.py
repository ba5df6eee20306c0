"""Ends the holds whose time has passed or whose holders are gone, and deletes unlisted chunks."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from aiokt.wire.errors import Error
from aiokt_gateway.data.registry import ObjectRegistry, Went
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import DueHold
from aiokt_gateway.store.objects.base import DATA_AREA, Objects

logger = logging.getLogger(__name__)

# Whether a hold's holder still needs its object. It says yes if it cannot tell.
StillNeeds = Callable[[DueHold], Awaitable[bool]]

_EXPIRE_EVERY = 60.0  # twice the time in which a client renews its lease
_SWEEP_ALL_EVERY = 3600.0
_GRACE = 5.0  # for a chunk that was written or asked after just now
_REST_FACTOR = 20  # so that sweeping a large store takes a twentieth of the time at most
_REST_ENDS_AFTER = 1 << 30  # new bytes, each of which may have replaced an old one
_COPIES_KEPT_FOR = 24 * 3600.0
_AT_A_TIME = 500


async def sweep(registry: ObjectRegistry, objects: Objects, namespace: str, older_than: float) -> None:
    async def in_use() -> set[str]:
        return set((await registry.stored_chunks(namespace))[0])

    await objects.data(namespace).collect(in_use, older_than)


class DataCollector:
    """A hold of a kind that `holders` lacks simply ends. Several gateways may collect at once."""

    def __init__(
        self,
        registry: ObjectRegistry,
        objects: Objects,
        holders: Mapping[str, StillNeeds],
        is_our_turn: Callable[[], bool],
    ) -> None:
        self._registry = registry
        self._objects = objects
        self._holders = holders
        self._is_our_turn = is_our_turn
        self._untidy: set[str] = set()  # namespaces
        self._stirred = asyncio.Event()
        registry.on_went = self._note_went

    def _note_went(self, went: Went) -> None:
        if went:
            self._untidy.update(namespace for namespace, _ in went)
            self._stirred.set()

    async def keep_expiring(self) -> None:
        """A hold must be overdue on two looks. So neither a jump of the clock nor a long pause ends it."""
        swept = -_SWEEP_ALL_EVERY
        while True:
            earlier = self._registry.clock()
            await asyncio.sleep(_EXPIRE_EVERY)
            if self._is_our_turn() and await self._registry.may_have_rows():
                try:
                    await self.expire(min(earlier, self._registry.clock()))
                    if time.monotonic() - swept >= _SWEEP_ALL_EVERY:
                        self._note_went({(each, ""): set() for each in await self._namespaces()})
                        swept = time.monotonic()
                except (Error, OSError) as error:
                    logger.warning("could not collect data: %s", error)

    async def keep_sweeping(self) -> None:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            untidy, self._untidy = self._untidy, set()
            await asyncio.sleep(_GRACE + 1)
            began, arrived = time.monotonic(), self._registry.arrived
            for namespace in untidy:
                try:
                    await self.sweep(namespace)
                except (Error, OSError, ValueError) as error:
                    logger.warning("could not collect the data of %s: %s", namespace, error)
            for _ in range(int(min(_REST_FACTOR * (time.monotonic() - began), _SWEEP_ALL_EVERY))):
                if self._registry.arrived - arrived >= _REST_ENDS_AFTER:
                    break
                await asyncio.sleep(1)

    async def expire(self, before: float) -> None:
        registry = self._registry
        while due := await registry.read(data_tables.due, before, _AT_A_TIME):
            needed = await asyncio.gather(*map(self._is_needed, due))
            await self._renew(
                [hold for hold, is_needed in zip(due, needed, strict=True) if is_needed], before
            )
            ended = [hold for hold, is_needed in zip(due, needed, strict=True) if not is_needed]
            registry.note_went(await registry.write(data_tables.let_go, ended, before))
        await registry.write(data_tables.forget_copies, before - _COPIES_KEPT_FOR)

    async def sweep(self, namespace: str, older_than: float = _GRACE) -> None:
        await sweep(self._registry, self._objects, namespace, older_than)

    async def _is_needed(self, hold: DueHold) -> bool:
        if (still_needs := self._holders.get(hold.kind)) is None:
            return False
        with contextlib.suppress(Error):
            return await still_needs(hold)
        return True

    async def _renew(self, holds: Sequence[DueHold], before: float) -> None:
        def renewed(hold: DueHold) -> Awaitable[None]:
            lease = self._registry.lease(hold.kind, hold.name)
            lease = lease._replace(until=max(lease.until, before))
            return self._registry.write(data_tables.hold, hold.namespace, [hold.id], [lease])

        await asyncio.gather(*map(renewed, holds))

    async def _namespaces(self) -> list[str]:
        areas = await self._objects.namespaces()
        return [area.removesuffix(DATA_AREA) for area in areas if area.endswith(DATA_AREA)]

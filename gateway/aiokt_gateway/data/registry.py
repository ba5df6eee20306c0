"""Objects and their holds, as rows. Any gateway may change them, so nothing here depends on who owns what."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from aiokt.wire.storage.listing import Listing, Sizes
from aiokt_gateway.clock import clock
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import DueHold, Hold, ObjectRow
from aiokt_gateway.store.database import CHANGING_DATA, Database, Transaction
from aiokt_gateway.store.stores import DATA_FILE, open_data

T = TypeVar("T")
Went = dict[tuple[str, str], set[str]]  # objects that are gone, each with the services whose pods had it

LEASE = 600.0
_CHUNKS_REMEMBERED = 250_000  # about 40 MiB
_AT_A_TIME = 500


class ObjectRegistry:
    def __init__(self, settings: GatewaySettings, clock: Callable[[], float] = clock) -> None:
        self.clock = clock
        self.on_went: Callable[[Went], None] = lambda went: None
        self.arrived = 0  # bytes of new chunks, through this gateway
        self._settings = settings
        self._sizes: OrderedDict[tuple[str, str], Sizes] = OrderedDict()
        self._remembered = 0

    @cached_property
    def _database(self) -> Database:
        return open_data(self._settings)

    async def may_have_rows(self) -> bool:
        """A gateway whose users keep no data opens no file for it."""
        path = self._settings.data / DATA_FILE
        return self._settings.shared is not None or await asyncio.to_thread(path.exists)

    async def aclose(self) -> None:
        if "_database" in vars(self):
            await self._database.aclose()

    async def read(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return await self._database.run(lambda db: work(db, *arguments))

    async def write(self, work: Callable[..., Awaitable[T | Exception]], *arguments: Any) -> T:
        """`work` gives an exception to refuse, since raising it would roll back its neighbours' work too."""
        outcome = await self._database.run(lambda db: work(db, *arguments), [CHANGING_DATA])
        assert not isinstance(outcome, Exception)
        return outcome

    def lease(self, kind: str, name: str) -> Hold:
        return Hold(kind, name, self.clock() + LEASE)

    async def find(self, namespace: str, id: str) -> ObjectRow:
        if (row := await self.read(data_tables.find, namespace, id, self.clock())) is None:
            raise data_tables.gone(namespace, id)
        return row

    async def listing(self, namespace: str, id: str) -> bytes:
        if (packed := await self.read(data_tables.listing, namespace, id)) is None:
            raise data_tables.gone(namespace, id)
        return packed

    async def sizes(self, namespace: str, id: str) -> Sizes:
        """Of its chunks. A transfer asks for each batch, so the latest are remembered."""
        if (sizes := self._sizes.get((namespace, id))) is None:
            sizes = (await asyncio.to_thread(Listing.parse, await self.listing(namespace, id))).sizes
        self.remember(namespace, id, sizes)
        return sizes

    def remember(self, namespace: str, id: str, sizes: Sizes) -> None:
        self._forget((namespace, id))
        self._sizes[namespace, id] = sizes
        self._remembered += len(sizes) + 10
        while self._remembered > _CHUNKS_REMEMBERED and len(self._sizes) > 2:
            self._forget(next(iter(self._sizes)))

    def _forget(self, key: tuple[str, str]) -> None:
        if key in self._sizes:
            self._remembered -= len(self._sizes.pop(key)) + 10

    async def stored_chunks(self, namespace: str) -> tuple[Sizes, int]:
        """Those of all its stored objects, and what the objects' sizes add up to.

        An object that goes meanwhile may have left its chunks to a new one, so then it looks again.
        """
        chunks: Sizes = {}
        sizes: dict[str, int] = {}
        while True:
            ids, has_missed = await self.read(data_tables.stored_ids, namespace), False
            for id in set(ids) - sizes.keys():
                if packed := await self.read(data_tables.listing, namespace, id):
                    listing = await asyncio.to_thread(Listing.parse, packed)
                    chunks |= listing.sizes
                    sizes[id] = listing.size
                else:
                    has_missed = True
            if not has_missed:
                return chunks, sum(sizes.get(id, 0) for id in ids)

    async def renew(self, namespace: str, owner: str) -> None:
        lease = self.lease("client", owner)
        await self.write(data_tables.renew, namespace, lease, lease.until - LEASE / 2)

    async def release(self, namespace: str, kind: str, name: str) -> None:
        """All that one holder has."""
        if not await self.may_have_rows():
            return
        while await self.let_go(
            partial(data_tables.held_by, namespace=namespace, kind=kind, name=name, limit=_AT_A_TIME)
        ):
            pass

    async def delete(self, namespace: str, id: str) -> Went:
        went: Went = {}
        await self.let_go(partial(data_tables.own_holds, namespace=namespace, id=id), went)
        return went

    async def let_go(
        self, select: Callable[[Transaction], Awaitable[Sequence[DueHold]]], went: Went | None = None
    ) -> int:
        """End the holds that `select` gives, in its transaction. Gives their number, and fills `went`."""

        async def work(db: Transaction) -> tuple[int, Went]:
            holds = await select(db)
            return len(holds), await data_tables.let_go(db, holds)

        count, gone = await self.write(work)
        self.note_went(gone)
        if went is not None:
            went |= gone
        return count

    def note_went(self, went: Went) -> None:
        for key in went:
            self._forget(key)
        self.on_went(went)

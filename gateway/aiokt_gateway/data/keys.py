"""Keys: a tree of names over objects. A change is planned apart, and made if its parts are still the same."""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from aiokt.wire.errors import DataLost, DataStoreError
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.schema.keys import KeyKind, KeyPart, key_bytes
from aiokt.wire.schema.rules import require
from aiokt.wire.storage.listing import Listing
from aiokt_gateway.data.key_paths import PartPaths, children, displaced_by, sorted_paths
from aiokt_gateway.data.registry import LEASE, Went
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.store import data_tables, key_tables
from aiokt_gateway.store.data_tables import RESUMABLE, DueHold, Hold
from aiokt_gateway.store.key_tables import KeyChange, Remainder

# Gives the paths that each part is to lose. It runs in a thread.
Removal = Callable[[Sequence[PartPaths]], list[set[str]]]

_RESUMABLE_FOR = 24 * 3600.0
_PATHS_REMEMBERED = 250_000


class KeyStore:
    """It takes keys in their normal form."""

    def __init__(self, data: DataStore) -> None:
        self._data = data
        self._registry = data.registry
        self._changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # only saves retries
        self._paths: OrderedDict[tuple[str, str], list[str]] = OrderedDict()
        self._remembered = 0

    async def resolve(self, namespace: str, key: str, hold: Hold) -> list[KeyPart]:
        """One whole version of what is at or below `key`, which stays readable for as long as `hold`."""
        parts = await self._registry.write(key_tables.hold_parts, namespace, f"{key}/", hold)
        found = [each.part for each in await self._paths_of(namespace, parts) if any(each.at_or_below(key))]
        if not found:
            raise DataStoreError(f"the namespace {namespace} has no key {key!r:.300}. `kt ls` lists them")
        return found

    async def children(self, namespace: str, key: str) -> list[dict[str, object]]:
        _, paths = await self._look(namespace, f"{key}/" if key else "")
        return await asyncio.to_thread(children, paths, key)

    async def begin(
        self, namespace: str, key: str, kind: KeyKind, packed: bytes, lease: Hold, *, force: bool
    ) -> str:
        """Gives the id under which to upload: that of an earlier put of the same, finished or not."""
        if id := await self._registry.read(key_tables.id_with_listing, namespace, key, kind, packed):
            return id
        name = await asyncio.to_thread(_name_of_put, key, packed)
        earlier = await self._registry.read(data_tables.held_by, namespace, RESUMABLE, name, 1)
        part = KeyPart(key, earlier[0].id if earlier else new_object_id(), kind)
        listing = await asyncio.to_thread(Listing.parse, packed)
        _, olds = await self._look(namespace, f"{key}/")
        new = await asyncio.to_thread(_checked_paths, part, listing)
        await asyncio.to_thread(displaced_by, new, olds, force=force)  # to refuse before anything is sent
        resumable = Hold(RESUMABLE, name, self._registry.clock() + _RESUMABLE_FOR)
        holds = [lease] if kind == "value" else [lease, resumable]  # a value dies with its process
        await self._data.add(namespace, part.id, packed, listing, "arriving", holds, may_share=True)
        return part.id

    async def put(self, namespace: str, key: str, kind: KeyKind, id: str, *, force: bool) -> Went:
        """Give a key to an object that was uploaded, or that a pod has made."""
        state = (await self._registry.find(namespace, id)).state
        require(state != "arriving", "the data has not been sent whole")
        packed, went = await self._registry.listing(namespace, id), {}
        if await self._registry.read(key_tables.id_with_listing, namespace, key, kind, packed) != id:
            part = KeyPart(key, id, kind, "local" if state in ("in pods", "fetched") else "store")
            if part.locale == "store" and (missing := await self._data.commit(namespace, id, flush=True)):
                raise DataLost(f"the store has lost {len(missing)} chunks of {key!r}; put it again")
            new = await asyncio.to_thread(lambda: _checked_paths(part, Listing.parse(packed)))
            went = await self._change(namespace, f"{key}/", partial(displaced_by, new, force=force), part)
        if kind != "value":
            name = await asyncio.to_thread(_name_of_put, key, packed)
            await self._registry.release(namespace, RESUMABLE, name)
        return went

    async def remove(self, namespace: str, key: str, *, recursive: bool, is_prefix: bool) -> Went | None:
        """None if there was nothing to remove."""
        found = False

        def removal(olds: Sequence[PartPaths]) -> list[set[str]]:
            nonlocal found
            lost = [set(old.starting(key) if is_prefix else old.at_or_below(key)) for old in olds]
            if not (recursive or is_prefix) and any(paths - {key, f"{key}/"} for paths in lost):
                raise DataStoreError(
                    f"the key {key!r} is a folder. Remove all in it with recursive=True, or `kt rm -r`",
                    status_code=409,
                )
            found = any(lost)
            return lost

        went = await self._change(namespace, key if is_prefix else f"{key}/", removal)
        return went if found else None

    async def is_kept(self, hold: DueHold) -> bool:
        """A key that was published from a pod goes once no pod has spoken of it for a while."""
        registry = self._registry
        row = await registry.read(data_tables.find, hold.namespace, hold.id, registry.clock())
        copies = await registry.read(data_tables.copies, hold.namespace, hold.id)
        is_in_a_pod = any(registry.clock() - copy.seen < LEASE for copy in copies)
        return is_in_a_pod or (row is not None and row.state == "flushed")

    async def _change(
        self, namespace: str, prefix: str, removal: Removal, added: KeyPart | None = None
    ) -> Went:
        async with self._changing.setdefault(namespace, asyncio.Lock()):
            while True:  # each round that fails is one in which another gateway has succeeded
                seen, olds = await self._look(namespace, prefix)
                if added and any((part.key, part.id) == (added.key, added.id) for part in seen):
                    return {}
                losses = zip(olds, await asyncio.to_thread(removal, olds), strict=True)
                if (planned := await self._plan(namespace, [each for each in losses if each[1]])) is None:
                    continue
                change = prefix, seen, planned._replace(added=added), self._registry.clock() + LEASE
                if (went := await self._registry.write(key_tables.change, namespace, *change)) is not None:
                    self._registry.note_went(went)
                    return went

    async def _plan(self, namespace: str, losses: list[tuple[PartPaths, set[str]]]) -> KeyChange | None:
        remainders = []
        for old, lost in losses:
            if len(lost) == len(old.inner):
                continue
            if old.part.locale == "local":
                raise DataStoreError(
                    f"the key {old.part.key!r} is a folder that a pod has published, so no part of it can be "
                    "changed. Publish it again, or remove it whole",
                    status_code=409,
                )
            if (packed := await self._registry.read(data_tables.listing, namespace, old.part.id)) is None:
                return None
            remainders.append(await asyncio.to_thread(_remainder, old, packed, lost))
        return KeyChange([old.part for old, _ in losses], remainders)

    async def _look(self, namespace: str, prefix: str) -> tuple[list[KeyPart], list[PartPaths]]:
        while True:
            parts = await self._registry.read(key_tables.parts_around, namespace, prefix)
            with contextlib.suppress(DataLost):  # one was replaced meanwhile
                return parts, await self._paths_of(namespace, parts)

    async def _paths_of(self, namespace: str, parts: Sequence[KeyPart]) -> list[PartPaths]:
        inner = partial(self._inner_paths, namespace)
        return [PartPaths(part, await inner(part.id) if part.kind == "folder" else [""]) for part in parts]

    async def _inner_paths(self, namespace: str, id: str) -> list[str]:
        """The latest are remembered, or each small change inside a large folder would read all its names."""
        if (paths := self._paths.get((namespace, id))) is None:
            packed = await self._registry.listing(namespace, id)
            paths = await asyncio.to_thread(lambda: sorted_paths(Listing.parse(packed)))
        if (namespace, id) not in self._paths:
            self._paths[namespace, id] = paths
            self._remembered += len(paths)
        self._paths.move_to_end((namespace, id))
        while self._remembered > _PATHS_REMEMBERED:
            self._remembered -= len(self._paths.popitem(last=False)[1])
        return paths


def _name_of_put(key: str, packed: bytes) -> str:
    return hashlib.sha256(key_bytes(key) + b"\0" + packed).hexdigest()


def _checked_paths(part: KeyPart, listing: Listing) -> PartPaths:
    is_one_file = [item.kind for item in listing.items] in (["file"], ["executable"])
    fits = {"value": bool(listing.items), "file": is_one_file, "folder": True}[part.kind]
    require(fits and (listing.codec is None) == (part.kind != "value"), f"the data is not a {part.kind}")
    return PartPaths(part, sorted_paths(listing) if part.kind == "folder" else [""])


def _remainder(old: PartPaths, packed: bytes, lost: set[str]) -> Remainder:
    rest = old.without(Listing.parse(packed), lost)
    return Remainder(replace(old.part, id=new_object_id()), rest.pack(), rest.size)

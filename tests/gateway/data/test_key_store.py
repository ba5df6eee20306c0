"""Keys on both kinds of store, against a dictionary, and under writers that race."""

import asyncio
import dataclasses
import hashlib
import random
import types

import pytest

import aiokt as kt
from aiokt.wire.data.selection import items_of
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.storage.listing import ListedItem, Listing
from aiokt_gateway.data import store as data_store
from aiokt_gateway.data.collector import DataCollector
from aiokt_gateway.data.keys import KeyStore
from aiokt_gateway.data.registry import LEASE
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store import data_tables, window_tables
from aiokt_gateway.store.data_tables import PodCopy
from aiokt_gateway.store.move import move_rows
from aiokt_gateway.store.objects import catalog, open_objects
from aiokt_gateway.store.window_tables import Quorum, WindowMember
from support.sharers import digest, noise

pytestmark = pytest.mark.anyio


def packed(files, codec=None):
    items = [ListedItem(path, len(data), hashlib.sha256(data).digest()) for path, data in files.items()]
    return Listing(sorted(items), codec).pack()


class Site:
    def __init__(self, settings):
        self.now, self.objects = 1000.0, open_objects(settings)
        self.data = DataStore(settings, self.objects)
        self.keys, self.registry = KeyStore(self.data), self.data.registry
        self.registry.clock = lambda: self.now
        self.collector = DataCollector(self.registry, self.objects, {"key": self.keys.is_kept}, lambda: True)

    async def put(self, key, files, *, force=False, is_killed=False, is_value=False):
        """Bytes are one file. Gives how many chunks it sent."""
        kind = "value" if is_value else "file" if isinstance(files, bytes) else "folder"
        files = {"0": files} if isinstance(files, bytes) else files
        listing, lease = (
            packed(files, "msgpack" if is_value else None),
            self.registry.lease("client", new_object_id()),
        )
        try:
            id = await self.keys.begin("ns", key, kind, listing, lease, force=force)
            missing, chunks = (
                await self.data.begin("ns", id, listing, [lease]),
                {digest(d): d for d in files.values()},
            )
            await self.data.write("ns", id, missing, [chunks[each] for each in missing])
            if not is_killed:
                assert not await self.data.commit("ns", id, flush=False)
                await self.keys.put("ns", key, kind, id, force=force)
        finally:
            await self.registry.release("ns", "client", lease.name)
        return len(missing)

    async def open(self, key):
        return await self.keys.resolve("ns", key, self.registry.lease("client", "reader"))

    async def read(self, key, parts=None):
        files = {}
        for part in parts or await self.open(key):
            listing = Listing.parse(await self.registry.listing("ns", part.id))
            for item in items_of(part, listing, key, contents=False):
                assert item.path not in files
                (files[item.path],) = await self.data.read("ns", part.id, [item.digests.hex()])
        await self.registry.release("ns", "client", "reader")
        return files

    async def sweep(self):
        await self.collector.sweep("ns", older_than=-5)


@pytest.fixture(params=["embedded", pytest.param("shared", marks=pytest.mark.shared)])
def settings(request, tmp_path, anyio_backend):
    shared = request.getfixturevalue("shared_state") if request.param == "shared" else None
    return GatewaySettings(tmp_path, shared, data_quota=400_000)


@pytest.fixture
async def site(settings):
    yield (site := Site(settings))
    await site.registry.aclose()


@pytest.fixture
async def other(site, settings):
    """As another gateway, whose changes the first does not wait for."""
    if not settings.shared:
        (other := Site.__new__(Site)).__dict__.update(vars(site), keys=KeyStore(site.data))
        yield other
        return
    yield (other := Site(dataclasses.replace(settings, data=settings.data / "other")))
    await other.registry.aclose()


async def test_random_changes_leave_what_a_dictionary_would_hold(site):
    chance, model = random.Random(1), {"r/z": b"z"}
    await site.put("r/z", b"z")

    def some_path():
        return "/".join(chance.choices(["a", "ab", "a-", "\udcff"], k=chance.randint(1, 2)))

    def is_within(path, key):
        return f"{path}/".startswith(f"{key}/")

    for step in range(60):
        key, data, choice = f"r/{some_path()}", str(step).encode(), chance.random()
        if choice < 0.25:
            is_prefix = choice < 0.1
            await site.keys.remove("ns", key, recursive=True, is_prefix=is_prefix)
            model = {
                p: d for p, d in model.items() if not (p.startswith(key) if is_prefix else is_within(p, key))
            }
        else:
            drawn = {some_path() for _ in range(4)}
            files = {p: data + str(len(p)).encode() for p in drawn if p.partition("/")[0] not in drawn - {p}}
            new = {key: data} if choice < 0.5 else {f"{key}/{p}": d for p, d in files.items()}
            lost = {p for p in model for q in new if is_within(p, q) or is_within(q, p)}
            if swaps := bool(lost - new.keys()):
                with pytest.raises(kt.DataStoreError, match="force=True"):
                    await site.put(key, new.get(key, files))
            await site.put(key, new.get(key, files), force=swaps)
            model = {p: d for p, d in model.items() if p not in lost} | new
        if step % 10 == 9:
            await site.sweep()
            assert await site.read("r") == model
        names = {"".join(p[len(key) + 1 :].partition("/")[:2]) for p in model if p.startswith(f"{key}/")}
        listed = [each["name"] for each in await site.keys.children("ns", key)]
        assert listed == ([key.rpartition("/")[2]] if key in model else sorted(names))
    await site.keys.remove("ns", "r", recursive=True, is_prefix=False)
    assert await site.data.usage("ns") == 0


async def test_writers_at_once_lose_nothing_and_mix_nothing(site, other):
    writers = list(enumerate([site, other] * 3))
    await asyncio.gather(
        *(each.put("k", dict.fromkeys(["a", "b", f"own{n}"], bytes([n]))) for n, each in writers)
    )
    files = await site.read("k")
    assert files.pop("k/a") == files.pop("k/b")
    assert files == {f"k/own{n}": bytes([n]) for n, _ in writers}


async def test_a_slow_reader_keeps_its_version_and_then_that_goes(site):
    await site.put("k", {"a": b"1", "b": b"2"})
    parts = await site.open("k")
    await site.put("k", {"a": b"3", "b": b"4"})
    await site.sweep()
    assert await site.read("k", parts) == {"k/a": b"1", "k/b": b"2"}
    await site.sweep()
    assert await site.objects.data("ns").absent([digest(b"1"), digest(b"3")]) == [digest(b"1")]


async def test_a_sweep_spares_what_stays_of_a_folder_that_changes_under_it(site, monkeypatch):
    await site.put("k", {"a": b"1", "b": b"2"})
    read = site.registry.read

    async def read_then_remove(work, *arguments):
        found = await read(work, *arguments)
        if work is data_tables.stored_ids:
            await site.keys.remove("ns", "k/a", recursive=False, is_prefix=False)
        return found

    monkeypatch.setattr(site.registry, "read", read_then_remove)
    await site.sweep()
    assert await site.read("k") == {"k/b": b"2"}


async def test_a_chunk_takes_one_share_of_the_quota_and_a_replaced_one_none(site):
    for seed in range(4):
        await site.put("policy", noise(150_000, seed), is_value=True)
    await site.keys.remove("ns", "policy", recursive=False, is_prefix=False)
    await site.put("a", large := noise(300_000))
    before = await site.open("a")
    assert await site.put("a", large) + await site.put("b", {"twin": large, "new": b"1"}) == 1
    assert await site.open("a") == before
    assert 300_000 < await site.data.usage("ns") < 310_000
    with pytest.raises(kt.LimitExceeded, match="quota"):
        await site.put("c", noise(100_000, seed=9))


async def test_an_unfinished_put_is_resumed_or_gives_way(site):
    first = noise(300_000)
    assert await site.put("k", first, is_killed=True) == 1
    site.now += 2 * LEASE
    await site.collector.expire(site.now)
    await site.sweep()
    assert await site.keys.children("ns", "") == []
    assert await site.put("k", first) == 0
    await site.keys.remove("ns", "k", recursive=False, is_prefix=False)
    assert await site.data.usage("ns") == 0
    await site.put("k", first, is_killed=True)
    await site.put("k", noise(300_000, seed=1))


async def test_a_full_disk_is_swept_before_a_put_is_refused(tmp_path, monkeypatch):
    def disk_usage(_):
        used = sum(path.stat().st_size for path in tmp_path.glob("blobs/*/sha256/*"))
        return types.SimpleNamespace(total=2**40, free=data_store._DISK_KEPT_FREE + 250 - used)

    monkeypatch.setattr(data_store.shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(data_store, "_HURRIED_GRACE", -5)
    site = Site(GatewaySettings(tmp_path, None))
    for seed in range(4):
        await site.put("policy", noise(100, seed))
    with pytest.raises(kt.LimitExceeded, match="disk"):
        await site.put("policy", noise(200))
    await site.registry.aclose()


async def test_a_key_in_a_pod_is_replaced_whole_and_goes_with_its_pod(site):
    async def publish(files):
        pod, lease = PodCopy("s", "pod", "url", site.now), site.registry.lease("client", "a")
        await site.data.publish("ns", id := new_object_id(), packed(files), [lease], pod)
        await site.keys.put("ns", "k", "folder", id, force=False)
        return id

    await publish({"a": b"1", "b": b"2"})
    id = await publish({"b": b"2", "c": b"3"})
    assert [(each["name"], each["locale"]) for each in await site.keys.children("ns", "k")] == [
        ("b", "local"),
        ("c", "local"),
    ]
    with pytest.raises(kt.DataStoreError, match="remove it whole"):
        await site.put("k/b", b"4")
    site.now += LEASE + 1
    await site.registry.write(data_tables.confirm_copies, "ns", "pod", [id], [], site.now)
    await site.collector.expire(site.now)
    assert await site.keys.children("ns", "")
    site.now += LEASE + 1
    await site.collector.expire(site.now)
    assert not await site.keys.children("ns", "")


@pytest.mark.parametrize("quorum", [Quorum(timeout=40), Quorum(world_size=3), Quorum(ips=("a", "c"))])
async def test_a_window_closes_on_any_condition_and_holds_the_value_of_that_moment(site, other, quorum):
    async def join(through, address, after):
        site.now += after
        member = WindowMember(address, address, ["policy", "none"])
        await through.registry.write(
            window_tables.join, "ns", "g", member, quorum, site.now, site.now + LEASE
        )
        return await site.registry.read(window_tables.outcome, "ns", address)

    assert await join(site, "killed", 0) is None
    await site.put("policy", b"1", is_value=True)
    assert [await join(site, "a", 61), await join(other, "b", 20)] == [None, None]
    ids = await join(other, "c", 20)
    await site.put("policy", b"2", is_value=True)
    assert await join(site, "a", 0) == ids and ids[1] == ""
    assert await site.data.read("ns", ids[0], [digest(b"1")]) == [b"1"]
    assert await join(site, "next", 0) is None


@pytest.mark.shared
async def test_a_small_put_lists_little_of_a_large_bucket_and_nothing_stays_on_disk(
    shared_state, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalog, "PAGE", 2)
    site = Site(GatewaySettings(tmp_path, shared_state))
    await site.put("many", files := {str(n): str(n).encode() for n in range(100)})
    listed, real = [], catalog.Catalog._list
    monkeypatch.setattr(catalog.Catalog, "_list", lambda *given: listed.append(given[2:]) or real(*given))
    assert [await site.put("one", b"new"), await site.put("two", b"new")] == [1, 0]
    assert await site.read("one") == {"one": b"new"} and set(listed) == {(digest(b"new"),)}
    assert len(await site.read("many")) == len(files)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    await site.registry.aclose()


@pytest.mark.shared
async def test_keys_move_to_postgresql(shared_state, tmp_path):
    alone = Site(GatewaySettings(tmp_path, None))
    await alone.put("k/\udcff", {"a": b"1"})
    parts = await alone.open("k")
    await alone.registry.aclose()
    await move_rows(tmp_path, shared_state, print)
    site = Site(GatewaySettings(tmp_path / "cache", shared_state))
    assert await site.open("k") == parts
    await site.registry.aclose()

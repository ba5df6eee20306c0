"""How long objects and their chunks stay, on both kinds of store, with a clock that the test turns."""

import asyncio
import dataclasses
import urllib.request

import pytest

import aiokt as kt
from aiokt.wire.data.values import listing_of
from aiokt.wire.schema.data import new_object_id
from aiokt_gateway.data.collector import DataCollector
from aiokt_gateway.data.registry import LEASE
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import Hold, PodCopy
from aiokt_gateway.store.objects import open_objects
from support.sharers import digest

pytestmark = pytest.mark.anyio


class Site:
    def __init__(self, settings):
        self.now, self.jobs = 1000.0, set()
        self.objects = open_objects(settings)
        self.store = DataStore(settings, self.objects)
        self.registry = self.store.registry
        self.registry.clock = lambda: self.now
        self.collector = DataCollector(self.registry, self.objects, {"job": self.has_job}, lambda: True)

    async def has_job(self, hold):
        if hold.name == "unknown":
            raise kt.GatewayUnavailable("the database is away")
        return hold.name in self.jobs

    async def add(self, data, *holds):
        id, (listing, _) = new_object_id(), await listing_of(data, "msgpack")
        if missing := await self.store.begin("ns", id, listing.pack(), holds):
            await self.store.write("ns", id, missing, [data])
        assert not await self.store.commit("ns", id, flush=False)
        return id

    async def pass_time(self, seconds):
        self.now += seconds
        await self.collector.expire(self.now)

    async def ids(self):
        return set(await self.registry.read(data_tables.stored_ids, "ns"))

    async def usage(self):
        return await self.registry.read(data_tables.usage, "ns")


@pytest.fixture(params=["embedded", pytest.param("shared", marks=pytest.mark.shared)])
def settings(request, tmp_path, anyio_backend):
    shared = request.getfixturevalue("shared_state") if request.param == "shared" else None
    return GatewaySettings(tmp_path, shared, data_quota=100_000)


@pytest.fixture
async def site(settings):
    yield (site := Site(settings))
    await site.registry.aclose()


async def test_each_kind_of_hold_lasts_as_long_as_it_should(site):
    lease, site.jobs = site.registry.lease, {"runs"}
    holds = [lease("client", "renews"), lease("client", "died"), Hold("ttl", "", site.now + 50)]
    holds += [lease("job", name) for name in ("runs", "forgotten", "unknown")]
    renewed, _, brief, running, _, doubtful = [await site.add(b"x", hold) for hold in holds]
    assert (await site.store.open("ns", brief)).lasts == 50
    site.now += LEASE - 1
    with pytest.raises(kt.DataLost):  # before any collection
        await site.store.open("ns", brief)
    await site.registry.renew("ns", "renews")
    await site.pass_time(2)
    assert await site.ids() == {renewed, running, doubtful}
    site.jobs.clear()
    await site.pass_time(LEASE + 1)
    assert await site.ids() == {doubtful}


async def test_a_job_keeps_what_its_client_deletes_and_a_chunk_stays_while_any_object_lists_it(site):
    client = site.registry.lease("client", "a")
    kept, twin, lone = [await site.add(data, client) for data in (b"same", b"same", b"lone")]
    await site.store.keep("ns", [kept], [site.registry.lease("job", "j")], None)
    await site.registry.delete("ns", kept)
    await site.registry.release("ns", "client", "a")
    await site.collector.sweep("ns", older_than=-5)
    assert await site.store.read("ns", kept, [digest(b"same")]) == [b"same"]
    assert await site.objects.data("ns").absent([digest(b"lone")])
    for id in twin, lone:
        with pytest.raises(kt.DataLost):
            await site.store.keep("ns", [id], [site.registry.lease("job", "j")], None)
    await site.registry.release("ns", "job", "j")
    assert await site.usage() == 0


async def test_a_copy_to_the_store_that_outlasts_a_lease_leaves_its_job_a_hold(site):
    id, (listing, _) = new_object_id(), await listing_of(b"slow", "msgpack")
    maker = Hold("client", "a", site.now + 10 * LEASE)
    await site.store.publish("ns", id, listing.pack(), [maker], PodCopy("s", "a", "a", site.now))

    async def relay(*_):
        await site.pass_time(LEASE + 1)
        return [b"slow"]

    await site.store.keep("ns", [id], [site.registry.lease("job", "not yet added")], relay)
    await site.registry.release("ns", "client", "a")
    assert await site.store.read("ns", id, [digest(b"slow")]) == [b"slow"]


async def test_a_new_pod_asks_the_store_before_the_pods_that_it_has_replaced(site):
    id = await site.add(b"x", site.registry.lease("client", "a"))
    for service, name in ("s", "old"), ("s", "new"), ("other", "foreign"), ("s", "newer"):
        pod = PodCopy(service, name, name, site.now)
        opened = await site.store.open("ns", id, pod=pod, siblings={"new", "newer", name})
    assert [each.replica for each in opened.holders] == ["new", "foreign", "", "old"]


async def test_the_quota_is_exact_over_two_gateways(site, settings):
    other = Site(dataclasses.replace(settings, data=settings.data / "other")) if settings.shared else site
    adding = [
        each.add(bytes([n]) * 20_000, Hold("ttl", "", 2000.0)) for n, each in enumerate([site, other] * 4)
    ]
    outcomes = await asyncio.gather(*adding, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["LimitExceeded"] * 4 + ["str"] * 4
    if other is not site:
        await other.registry.aclose()


async def test_an_upload_that_was_not_finished_cannot_be_kept_or_read(site):
    await site.add(b"secret", hold := site.registry.lease("client", "a"))
    id, (listing, _) = new_object_id(), await listing_of(b"secret", "msgpack")
    await site.store.begin("ns", id, listing.pack(), [hold])
    with pytest.raises(kt.DataLost, match="not been sent whole"):
        await site.store.keep("ns", [id], [site.registry.lease("job", "j")], None)
    with pytest.raises(kt.DataLost):
        await site.store.read("ns", id, list(listing.sizes))


async def test_pods_keep_their_turns_and_hear_what_is_gone(site):
    id = await site.add(b"x", site.registry.lease("client", "a"))

    async def first_holder(name):
        return (await site.store.open("ns", id, pod=PodCopy("s", name, name, site.now))).holders[0].replica

    assert [await first_holder(name) for name in "abcdba"] == ["", "a", "a", "b", "a", ""]
    confirm = data_tables.confirm_copies, "ns"
    assert await site.registry.write(*confirm, "a", [], [id], site.now) == []
    assert await first_holder("b") == ""
    assert await site.registry.delete("ns", id) == {("ns", id): {"s"}}
    assert await site.registry.write(*confirm, "b", [id], [], site.now) == [id]


@pytest.mark.shared
async def test_a_bucket_gives_links(shared_state, tmp_path):
    site = Site(GatewaySettings(tmp_path, shared_state))
    id = await site.add(b"linked", site.registry.lease("client", "a"))
    assert (await site.store.open("ns", id)).has_links
    (url,) = await site.store.links("ns", id, [digest(b"linked")])
    assert await asyncio.to_thread(lambda: urllib.request.urlopen(url).read()) == b"linked"
    await site.registry.aclose()

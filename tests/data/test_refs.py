"""What a ref costs, how long it lives, and who may use it."""

import asyncio
import contextlib
import pickle
import sys
import threading
from types import SimpleNamespace

import numpy
import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt._client.data.access import DataAccess
from aiokt.wire import codecs
from aiokt.wire.data.values import listing_of
from aiokt.wire.schema.data import new_object_id
from aiokt_pod.worker import refs as worker_refs
from support.callers import python
from support.sharers import Sharer, digest, noise

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def caller(machine):
    """A client whose token may only call."""
    owner = default_client()
    token = await owner._operate("tokens.create", {"name": "caller", "scope": "call"})
    async with kt.AsyncClient((await owner._session()).address.url, token) as client:
        yield client


async def test_workers_map_one_copy_and_no_write_shows_in_another_call(sharer):
    ref = await kt.ref_async(array := numpy.arange(1_200_000))
    assert [await sharer.add_one(ref) for _ in range(2)] == [array.sum() + len(array)] * 2
    assert (await ref.get_async() == array).all()
    if sys.platform == "linux":
        files = await sharer.backing_files(ref)
        assert len(files) == 3 and all("/sha256/" in each for each in files)


@pytest.mark.parametrize("value", [None, b"", {}, numpy.zeros(0), [numpy.zeros(600_000)] * 2], ids=type)
async def test_empty_values_and_repeated_chunks(sharer, caller, value):
    for client in None, caller:
        ref = await kt.ref_async(value, client=client)
        assert repr(await ref.get_async()) == repr(await sharer.echo(ref)) == repr(value)


async def test_a_ref_goes_with_its_client_unless_it_has_a_ttl(sharer, tmp_path):
    async with kt.AsyncClient() as client:
        owned, lasting = await kt.ref_async("a", client=client), await kt.ref_async("b", 600, client=client)
    with pytest.raises(kt.DataLost, match="client that made it has closed"):
        await sharer.echo(owned)
    assert await sharer.echo(lasting) == "b"

    script = """
        import asyncio, pathlib, pickle, aiokt as kt
        from aiokt._client.data import leases
        leases._RELEASE_TIMEOUT = None
        ref = asyncio.run(kt.ref_async("a"))
        assert asyncio.run(ref.get_async()) == ref.get() == "a"  # it outlasts its loop
        pathlib.Path("refs").write_bytes(pickle.dumps([ref, kt.ref("b", ttl=600)]))
    """
    await asyncio.to_thread(python, tmp_path, script)
    owned, lasting = pickle.loads((tmp_path / "refs").read_bytes())
    assert await lasting.get_async() == "b"
    with pytest.raises(kt.DataLost):
        await owned.get_async()


async def test_a_ref_with_a_ttl_of_for_ever_can_be_deleted():
    ref = await kt.ref_async("a", sys.maxsize)
    await ref.delete_async()
    with pytest.raises(kt.DataLost):
        await ref.get_async()


async def test_a_ref_that_a_service_made_can_be_used_through_any_client(sharer):
    ref = await sharer.make_ref(10, ttl=600)
    async with kt.AsyncClient((await default_client()._session()).address.url, "no token") as stranger:
        for use in ref.get_async, ref.delete_async:
            with pytest.raises(kt.AuthError):
                await use(client=stranger)
    assert await asyncio.to_thread(ref.get, client=default_client()) == noise(10)


class ThreadsWithGpus(threading.local):
    """Stands for `torch.cuda`."""

    gpu = 0

    def is_initialized(self):
        return True

    def current_device(self):
        return self.gpu

    @contextlib.contextmanager
    def device(self, gpu):
        before, self.gpu = self.gpu, gpu
        yield
        self.gpu = before


async def test_a_ref_is_decoded_for_the_gpu_of_the_thread_that_wants_it(machine, monkeypatch):
    ref, gpus = await kt.ref_async("tensor"), ThreadsWithGpus()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=gpus))
    monkeypatch.setattr(codecs, "decode", lambda *_: gpus.gpu)

    def in_a_thread():
        with gpus.device(2):
            return ref.get(), worker_refs.with_values([ref], {}, SimpleNamespace(allows_pickle=False))

    gpus.gpu = 1
    value, arguments = await asyncio.to_thread(in_a_thread)
    assert (await ref.get_async(), value, await arguments) == (1, 2, ((2,), {}))


async def test_a_deleted_ref_leaves_the_disks_of_pods(sharer, machine):
    ref = await sharer.make.options(by_ref=True)(100_000, seed=5)
    ((directory, _),) = machine.pods("sharer").values()
    chunk = digest(noise(100_000, seed=5))
    assert list(directory.rglob(chunk))
    await ref.delete_async()
    await default_client()._operate("data.review", {"name": "sharer"})  # a deletion waits only briefly
    assert not list(directory.rglob(chunk))


async def test_no_pickle_is_loaded_unasked(sharer):
    ref = await kt.ref_async(slice(3), serialization="pickle")
    with pytest.raises(kt.SerializationError, match="allowed_serialization"):
        await sharer.echo(ref)
    (given,) = await sharer.echo([ref])
    with pytest.raises(kt.SerializationError, match='serialization="pickle"'):
        await given.get_async()
    assert await given.get_async(serialization="pickle") == await ref.get_async() == slice(3)


async def test_the_quota_refuses_before_anything_is_sent_and_deleting_makes_room(machine):
    large = numpy.arange(15 << 20, dtype="u8")
    first = await kt.ref_async(large, namespace="tight")
    with pytest.raises(kt.LimitExceeded, match=r"tight holds 120 MiB .* quota of 200 MiB.*--data-quota"):
        await kt.ref_async(large, namespace="tight")
    await (await kt.ref_async(large, namespace="other")).delete_async()
    await first.delete_async()
    await (await kt.ref_async(large, namespace="tight")).delete_async()


async def test_a_pod_refuses_what_its_cache_cannot_hold_and_evicts_copies_first(deploy, sharer):
    cramped = await deploy("cramped", env_vars={"AIOKT_DATA_CACHE": "5M"})
    for seed in range(3):
        ref = await sharer.make.options(by_ref=True)(3_000_000, seed)
        assert await cramped.digest(ref) == digest(noise(3_000_000, seed))
    own = await cramped.make.options(by_ref=True)(3_000_000, seed=9)
    with pytest.raises(kt.LimitExceeded, match="AIOKT_DATA_CACHE"):
        await cramped.digest(ref)
    assert await own.get_async() == noise(3_000_000, seed=9)
    await own.delete_async()

    # A client that closes frees its room at once, and does so again if it is used again.
    client = kt.AsyncClient()
    make = (await kt.Cls.from_name_async("cramped", client=client)).make.options(by_ref=True)
    for seed in range(3):
        async with client:
            ref = await make(3_000_000, seed)
        with pytest.raises(kt.DataLost):
            await ref.get_async(client=default_client())


async def test_a_ref_does_not_cross_namespaces(sharer):
    foreign = await kt.ref_async("secret", namespace="other")
    with pytest.raises(kt.AuthError):
        await sharer.echo(foreign)
    with pytest.raises(kt.DataLost):
        await sharer.echo(kt.Ref(foreign._state | {"namespace": "default"}))


@pytest.mark.parametrize("thief", ["a caller", "another namespace"])
async def test_to_know_a_hash_is_not_to_have_the_data(caller, thief):
    secret = noise(100_000, seed=6)
    ref, own = await kt.ref_async(secret), await kt.ref_async("own", client=caller)
    access = DataAccess("default", caller) if thief == "a caller" else DataAccess("other", default_client())
    listing, _ = await listing_of(secret, "msgpack")
    claim, digests = {"id": new_object_id(), "ttl": 60.0}, [digest(secret)]
    assert (await access.gateway("data.begin", claim | {"listing": listing.pack()}))["missing"] == digests
    assert await access.gateway("data.commit", claim) == digests
    for id in claim["id"], own._id:
        with pytest.raises((kt.DataLost, kt.ProtocolError)):
            await access.gateway("data.read", {"id": id, "digests": digests})
    assert await ref.get_async() == secret


async def test_a_service_with_no_token_takes_and_gives_refs_but_makes_none(machine):
    sealed = await kt.cls(Sharer, name="sealed").to_async(kt.Compute().serving(token_scope=None))
    assert await sealed.echo(await sealed.echo.options(by_ref=True)(await kt.ref_async(7))) == 7
    with pytest.raises(kt.AuthError, match="token_scope"):
        await sealed.make_ref(10)
    with pytest.raises(kt.AuthError, match="token_scope"):
        await sealed.digest_files("any")


async def test_a_target_in_this_process_gets_values_too(machine):
    handle = kt.testing.handle(Sharer)
    handle.async_ = True
    assert await (await handle.echo.options(by_ref=True)(await kt.ref_async(7))).get_async() == 7


@pytest.mark.parametrize("ttl", [0, -1, "60", True, float("nan"), float("inf")])
async def test_a_bad_ttl_is_refused(ttl):
    with pytest.raises(ValueError, match="ttl must be"):
        await kt.ref_async(1, ttl)

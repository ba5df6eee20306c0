"""Refs and keys, on two replicas."""

import asyncio

import pytest

import aiokt as kt
from support import sharers
from support.callers import small
from support.faults.copies import copy_of
from support.sharers import digest, noise

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]

SIZE = 9_000_000  # three chunks
GIVEN = noise(SIZE, seed=1)


@pytest.fixture(scope="module")
async def sharer(backend):
    with copy_of(sharers) as module:
        async with kt.AsyncClient() as brief:
            given = await kt.ref_async(GIVEN, client=brief)
            sharer = await kt.cls(module.Sharer).to_async(small(replicas=2), init_args={"given": given})
    yield sharer
    await sharer.teardown()


async def test_an_argument_arrives_as_its_value_and_deeper_as_a_ref(sharer):
    data = noise(SIZE)
    ref, tail = await kt.ref_async(data), await kt.ref_async(b"tail")
    assert await sharer.digest(ref, also=tail) == digest(data + b"tail")
    assert await sharer.digest_async.map([ref] * 6) == [digest(data)] * 6
    assert list((await sharer.digest.broadcast(ref)).values()) == [digest(data)] * 2
    assert await sharer.echo({"deep": [ref]}) == {"deep": [ref]}
    assert await sharer.digest_nested([ref, tail]) == [digest(data), digest(b"tail")]
    assert await ref.get_async() == data

    await ref.delete_async()
    await ref.delete_async()
    with pytest.raises(kt.DataLost, match="deleted"):
        await ref.get_async()


async def test_a_result_stays_in_its_pod_and_goes_from_there_to_others(sharer):
    ref = await sharer.make.options(by_ref=True)(SIZE, seed=2)
    assert isinstance(ref, kt.Ref)
    assert {await sharer.where(ref) for _ in range(4)} == {ref._state["replica"]}
    assert list((await sharer.digest.broadcast(ref)).values()) == [digest(noise(SIZE, seed=2))] * 2
    assert await ref.get_async() == noise(SIZE, seed=2)

    made = await asyncio.gather(sharer.make_ref(1000, seed=3), sharer.make_ref(1000, seed=3, ttl=600))
    assert [await each.get_async() for each in made] == [noise(1000, seed=3)] * 2
    assert ["replica" in each._state for each in made] == [True, False]


async def test_services_use_keys_with_no_set_up(sharer, tmp_path):
    key = sharer.service_name
    (tmp_path / "given").write_bytes(GIVEN)
    await kt.put_async(key, tmp_path, contents=True)
    await sharer.put_files(key, {"stored": b"1"})
    await sharer.put_files(f"{key}/pod", {"made": (made := noise(SIZE, seed=5))}, locale="local")
    assert [entry["locale"] for entry in await kt.ls_async(key)] == ["store", "local", "store"]
    assert list((await sharer.digest_files.broadcast(f"{key}/pod")).values()) == [{"made": digest(made)}] * 2
    await kt.get_async(f"{key}/pod/made", tmp_path)
    assert (tmp_path / "made").read_bytes() == made
    await kt.rm_async(f"{key}/pod", recursive=True)
    expected = {"given": digest(GIVEN), "stored": digest(b"1")}
    assert list((await sharer.digest_files.broadcast(key)).values()) == [expected] * 2
    await kt.rm_async(key, recursive=True)


async def test_refs_in_init_args_and_replays_outlive_their_client_and_reach_later_pods(sharer, client):
    assert list((await sharer.get_kept.broadcast()).values()) == [digest(GIVEN)] * 2
    ref = await sharer.make.options(by_ref=True)(SIZE, seed=4)
    await sharer.keep.options(replay=True).broadcast(ref)
    await ref.delete_async()
    await client.terminate_replica(sharer.service_name, ref._state["replica"])
    await client.scale(sharer.service_name, 2)
    kept = await sharer.get_kept.broadcast()
    assert ref._state["replica"] not in kept and list(kept.values()) == [digest(noise(SIZE, seed=4))] * 2

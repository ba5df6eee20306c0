"""Damaged chunks, lost pods and lost gateways cost time, or give DataLost. Never a wrong value."""

import asyncio
import os
import signal

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt._client.data import arguments
from support.sharers import digest, noise

pytestmark = pytest.mark.anyio

SIZE = 9_000_000


def damage(root, data):
    """Changes one byte of the last chunk, in every file under `root` that has it."""
    files = list(root.rglob(digest(data[8 << 20 :])))
    assert files
    for file in files:
        with file.open("r+b") as chunk:
            chunk.write(bytes([data[8 << 20] ^ 1]))


def pod_of(machine, replica):
    return next((pod, path) for pod, (path, _) in machine.pods().items() if path.name.endswith(replica))


@pytest.fixture(scope="module")
async def trio(deploy):
    return await deploy("trio", replicas=3)


async def replicas_of(handle):
    return [handle.options(replica=name) for name in await handle.get_kept.broadcast()]


async def test_a_damaged_chunk_in_the_store_is_found_and_sending_it_again_mends_it(machine, sharer):
    ref = await kt.ref_async(data := noise(SIZE, seed=1))
    damage(machine.home.data, data)
    for use in sharer.digest, kt.Ref.get_async:
        with pytest.raises(kt.DataLost, match="the store: its chunk"):
            await use(ref)
    await kt.ref_async(data)
    assert await sharer.digest(ref) == digest(data)


async def test_a_damaged_chunk_in_a_pod_is_fetched_elsewhere(machine, trio):
    first, second, third = await replicas_of(trio)
    ref, data = await first.make.options(by_ref=True)(SIZE, seed=2), noise(SIZE, seed=2)
    await second.digest(ref)
    damage(pod_of(machine, ref._state["replica"])[1], data)
    assert await third.digest(ref) == digest(data)
    assert await ref.get_async() == data


async def test_a_value_outlives_a_gateway_and_its_maker_but_not_its_only_holder(machine, trio, sharer):
    first, second, _ = await replicas_of(trio)
    copied, sole = [await first.make.options(by_ref=True)(SIZE, seed) for seed in (3, 4)]
    await second.digest(copied)
    await machine.replace_gateway()
    maker, _ = pod_of(machine, sole._state["replica"])
    await default_client().terminate_replica("trio", sole._state["replica"], force=True)
    await maker.exited()
    assert await sharer.digest(copied) == digest(noise(SIZE, seed=3))
    for use in sharer.digest, kt.Ref.get_async:
        with pytest.raises(kt.DataLost, match=sole._state["replica"]):
            await use(sole)


async def test_a_result_waits_for_the_next_gateway_to_announce_it(machine, sharer, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    making = asyncio.ensure_future(sharer.read_file.options(by_ref=True)(str(gate)))
    writer = await asyncio.to_thread(gate.open, "wb")
    async with machine.outage(signal.SIGKILL):
        with writer:
            writer.write(b"late")
    assert await (await making).get_async() == b"late"


async def test_a_large_broadcast_goes_through_the_store_and_is_kept_only_to_replay(trio, monkeypatch):
    session, sent = await default_client()._session(), []
    monkeypatch.setattr(session.caller, "same_host", False)
    encode = arguments.encode_call
    monkeypatch.setattr(
        arguments, "encode_call", lambda refs, *a, **k: sent.extend(refs) or encode(refs, *a, **k)
    )
    data = noise(SIZE, seed=5)
    assert set((await trio.digest.broadcast(data, also=b"!")).values()) == {digest(data + b"!")}
    await trio.keep.options(replay=True).broadcast(data)
    plain, replayed = sent
    with pytest.raises(kt.DataLost):
        await plain.get_async()
    assert await replayed.get_async() == {"args": [data], "kwargs": {}}
    with pytest.raises(kt.WorkerCrashed):
        await trio.crash()
    assert set((await trio.get_kept.broadcast()).values()) == {digest(data)}

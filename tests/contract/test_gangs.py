"""Distributed calls, and every way that a gang can fail."""

import asyncio
import contextlib
import hashlib
import json
import os
import random
import signal

import httpx
import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt.wire.schema.quantities import parse_quantity
from aiokt_gateway.routing.gang import STUCK_AFTER
from support.cutter import Cutter
from support.ledger import status_when
from support.ranks import Ranks
from support.terminals import Terminal
from support.web import http_client

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400)]


async def deploy(name, kind, num_proc, **init_args):
    compute = kt.Compute(cpus="10m").distribute(kind, workers=2, num_proc=num_proc)
    return await kt.cls(Ranks, name=name).to_async(compute, init_args=init_args)


@pytest.fixture(scope="module")
async def plain(backend):
    return await deploy("plain", "spmd", 2)


@pytest.fixture(scope="module")
async def collective(backend):
    return await deploy("collective", "pytorch", 2)


async def each(gang, field):
    return [who[field] for who in await gang.who()]


async def begin(stream, ranks=4):
    assert sorted([await anext(stream) for _ in range(ranks)]) == [(rank, "begun") for rank in range(ranks)]


async def restarts(gang):
    status = await default_client().status(gang.service_name)
    return sum("restarting every rank" in event.text for event in status.events)


async def test_results_come_in_rank_order_and_variables_precede_the_import(plain):
    places = await plain.place("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "POD_IP")
    addresses = places[0][1]
    assert len(addresses) == 2
    assert places == [(f"{r}", addresses, f"{r % 2}", f"{r // 2}", "4", addresses[r // 2]) for r in range(4)]


async def test_generators_and_logs_name_their_rank(plain, capfd):
    items = [item async for item in plain.steps(300)]
    assert sorted(items, key=lambda item: item[0]) == [(r, step) for r in range(4) for step in range(300)]
    assert [item async for item in plain.steps(0)] == []
    await plain.options(stream_logs=True).say()
    lines = "".join(capfd.readouterr()).splitlines()
    for rank in range(4):
        [line] = [line for line in lines if f"hello from {rank}" in line]
        assert f"rank {rank}" in line


async def test_plain_calls_overlap_and_reach_every_rank_in_one_order(plain):
    await asyncio.gather(plain.wait_until_opened(), plain.open())
    await asyncio.gather(*map(plain.note, range(50)))
    first, *others = await plain.note(50)
    assert (sorted(first), others) == (list(range(51)), [first] * 3)


async def test_workers_chooses_pods_and_state_is_each_ranks_own(plain):
    assert await plain.add(restart_procs=True) == [1] * 4
    assert await plain.add(10, workers=[1]) == [11, 11]
    assert await plain.add(workers="any") == [2, 2]
    for workers, told in ([0, 10], "Worker index 10 out of range"), (["nowhere"], "Invalid worker spec"):
        with pytest.raises(ValueError, match=told):
            await plain.add(workers=workers)
    with pytest.raises(ValueError, match="affinity"):
        await plain.options(affinity="key").add()
    for option in "partial", "replay":
        with pytest.raises(ValueError, match="is for replicas"):
            await plain.add.options(**{option: True}).broadcast()
    with pytest.raises(ValueError, match="is for replicas"):
        await plain.session().__aenter__()
    assert await plain.add(0, workers="ready") == [2, 2, 11, 11]


async def test_large_arguments_and_results(plain):
    blob = random.Random(0).randbytes(9_000_000)
    expected = [(hashlib.sha256(blob).hexdigest(), blob[: 3_000_000 + rank]) for rank in range(4)]
    assert await plain.echo(blob) == expected


async def test_an_argument_is_uploaded_once(backend, plain):
    if backend != "local":
        pytest.skip("the proxy that counts bytes needs a plain address")
    address = await default_client()._locator.locate(plain.namespace)
    blob = random.Random(0).randbytes(3_000_000)  # too small for shared memory
    async with Cutter(httpx.URL(address.url).port) as proxy:
        client = kt.AsyncClient(url=proxy.url, token=address.token, namespace=plain.namespace)
        async with client:
            gang = await kt.Cls.from_name_async(plain.service_name, client=client)
            assert len(await gang.echo(blob)) == 4
    assert len(blob) < proxy.uploaded < 1.1 * len(blob)


async def test_an_http_call_is_answered_by_every_chosen_rank(plain):
    async with await http_client(plain) as http:
        http.headers["Accept"] = "application/x-ndjson"
        for body, ranks in ({}, "0123"), ({"workers": [1]}, "23"):
            assert [place[0] for place in (await http.post("/Ranks/place", json=body)).json()] == list(ranks)
        streamed = await http.post("/Ranks/steps", json={"args": [1]})
        assert sorted(map(json.loads, streamed.text.splitlines())) == [[rank, 0] for rank in range(4)]
        refused = await http.post("/Ranks/place", json={"workers": [2]})
        assert (refused.status_code, "out of range" in refused.text) == (400, True)


async def test_a_crash_in_a_plain_gang_costs_only_that_rank(plain):
    before = await each(plain, "process")
    with pytest.raises(kt.WorkerCrashed, match="rank 1 "):
        await plain.one_fails(1, "exit")
    assert [old == new for old, new in zip(before, await each(plain, "process"), strict=True)] == [1, 0, 1, 1]


async def test_a_plain_gang_restarts_for_a_cancelled_call_only_once_the_others_have_ended(plain):
    before, restarted = await each(plain, "process"), await restarts(plain)
    job = await plain.wait_until_released.spawn()
    await anext(job.logs())
    async with plain.hang() as stream:
        await begin(stream)
    await plain.pause(STUCK_AFTER + 0.5)
    assert await each(plain, "process") == before
    await plain.release()
    assert await job.result() == [0, 1, 2, 3]
    await status_when(plain.service_name, lambda status: f"(restart {restarted + 1})" in str(status.events))
    assert not set(before) & set(await each(plain, "process"))


async def test_two_gangs_run_side_by_side(collective):
    other = await deploy("beside", "pytorch", 1)
    assert await asyncio.gather(collective.all_reduce(), other.all_reduce()) == [[6] * 4, [1] * 2]
    await other.teardown()


async def test_an_error_that_every_rank_raises_loses_no_state(collective):
    before = await collective.who()
    with pytest.raises(ValueError, match="bad batch"):
        await collective.all_raise(lag=1.2)
    assert await collective.who() == before


@pytest.mark.parametrize(
    ("how", "error", "told"),
    [("raise", ValueError, "(?s)bad shard.*rank 3"), ("exit", kt.WorkerCrashed, "rank 3 .* code 3")],
)
async def test_a_rank_fails_while_the_others_wait_in_a_collective(collective, how, error, told):
    before, restarted = await each(collective, "process"), await restarts(collective)
    with pytest.raises(error, match=told) as caught:
        await collective.one_fails(3, how)
    assert how == "exit" or "in one_fails" in caught.value.remote_traceback
    assert await collective.all_reduce() == [6] * 4
    assert not set(before) & set(await each(collective, "process"))
    assert await restarts(collective) == restarted + 1


async def test_ranks_that_block_their_loop_in_a_collective_are_ended_too(collective):
    with pytest.raises(ValueError, match="bad shard"):
        await collective.one_fails_on_the_loop(1, "raise")
    assert await collective.all_reduce() == [6] * 4


async def test_a_rank_that_dies_between_calls_restarts_them_all(collective):
    restarted = await restarts(collective)
    before = await each(collective, "process")
    with contextlib.suppress(kt.WorkerCrashed):  # if the answer is slower than the exit
        await collective.exit_soon(2)
    await status_when(
        collective.service_name, lambda status: f"(restart {restarted + 1})" in str(status.events)
    )
    assert await collective.all_reduce() == [6] * 4
    assert not set(before) & set(await each(collective, "process"))
    assert await restarts(collective) == restarted + 1


async def test_a_cancel_ends_stuck_ranks(collective):
    async with collective.hang() as stream:
        await begin(stream)
    assert await collective.all_reduce() == [6] * 4


@pytest.mark.parametrize(
    "call",
    ["kt.Cls.from_name('collective').stall()", "asyncio.run(kt.cls(name='collective').stall(async_=True))"],
)
async def test_ctrl_c_ends_the_caller_and_its_stuck_ranks(collective, call):
    def interrupt():
        with Terminal(call) as terminal:
            for _ in range(4):
                terminal.until("stalling")
            terminal.type("\x03")
            terminal.until("KeyboardInterrupt")
            assert terminal.process.wait(60) == -signal.SIGINT

    before = await each(collective, "process")
    await asyncio.to_thread(interrupt)
    assert await collective.options(timeout=25).all_reduce() == [6] * 4  # sooner than a session expires
    assert not set(before) & set(await each(collective, "process"))


async def test_a_lost_pod_is_named_and_the_gang_forms_again(backend, collective, request):
    before = await collective.who()
    victim = before[3]
    async with collective.hang() as stream:
        await begin(stream)
        if backend == "local":
            os.kill(victim["server"], signal.SIGKILL)  # the other ranks hear of it before the gateway does
        else:
            path = f"/api/v1/namespaces/{collective.namespace}/pods/{victim['pod']}"
            await asyncio.to_thread(request.getfixturevalue("installation").api.delete, path)
        with pytest.raises(kt.WorkerMembershipChanged, match=f"{victim['pod']} left") as caught:
            await anext(stream)
    assert caught.value.is_critical
    assert await collective.all_reduce() == [6] * 4
    assert await each(collective, "pod") == [who["pod"] for who in before]


async def test_a_redeploy_keeps_the_pods_and_waits_for_the_slowest_rank(collective):
    pods = await each(collective, "server"), await each(collective, "pod")
    async with collective.linger(1.5) as stream:
        items = [await anext(stream)]
        await deploy("collective", "pytorch", 2, label="second")
        items += [item async for item in stream]
    assert sorted(item for item in items if item[1] != "begun") == [(rank, "first") for rank in range(4)]
    assert await collective.all_reduce() == [6] * 4
    assert await each(collective, "label") == ["second"] * 4
    assert (await each(collective, "server"), await each(collective, "pod")) == pods


async def test_a_constructor_fails_while_the_others_wait_for_it(collective):
    before = await each(collective, "label")
    with pytest.raises(kt.StartupError, match="on rank 2: KeyError"):
        await deploy("collective", "pytorch", 2, label="broken", fails_on=2)
    assert await collective.all_reduce() == [6] * 4
    assert await each(collective, "label") == before


async def test_a_pod_that_does_not_fit_is_left_out_or_named_as_missing(backend, request):
    if backend == "local":
        pytest.skip("local pods always fit")
    nodes = request.getfixturevalue("installation").api.find("/api/v1/nodes")["items"]
    if len(nodes) > 1:
        pytest.skip("it fills a cluster of one node")
    memory = f"{int(0.51 * parse_quantity(nodes[0]['status']['allocatable']['memory']) / 2**20)}Mi"

    def compute(**quorum):
        return kt.Compute(cpus="10m", memory=memory).distribute(workers=2, **quorum)

    gang = await kt.cls(Ranks, name="short").to_async(compute(quorum_workers=1))
    assert [place[2] for place in await gang.place("WORLD_SIZE")] == ["1"]
    await gang.teardown()
    with pytest.raises(kt.ServiceTimeoutError, match=r"no quorum.*Missing: .*unmet-\w+-\d \(.*memory"):
        await kt.cls(Ranks, name="unmet").to_async(compute(quorum_timeout=10))

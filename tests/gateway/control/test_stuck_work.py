"""Abandoned calls on a local gateway: beside others, in gangs, on the way out, and as `kt` shows them."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.ledger import status_when
from support.stubborn import Mixed, Stubborn, abandon, begun, gate, when

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


async def kill_gateway():
    process = LocalHome(kt.config.home).gateway().process
    process.signal(signal.SIGKILL)
    await process.exited()


async def command(*words):
    return await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-m", "aiokt.cli", *words], text=True
    )


async def test_a_call_that_is_waited_for_keeps_its_worker_and_the_next_gateway_replaces_it(client):
    remote = await kt.cls(Stubborn, name="shared").to_async(
        kt.Compute().serving(concurrency=2, cancel_grace=0)
    )
    pid, jobs = await remote.pid(), [await begun(await remote.hang.spawn()) for _ in range(2)]
    await kill_gateway()
    for job in jobs:
        await job.cancel()
    await status_when("shared", lambda status: status.state == "unavailable", client)
    assert await (await remote.pid.spawn()).result() != pid

    await abandon(remote, 2)
    await status_when("shared", lambda status: status.replicas[0].abandoned == 2, client)
    large = bytes(100_000)
    assert list((await remote.echo.broadcast(large)).values()) == [large]

    async with gate(remote) as (closed, open_gate):
        wanted = await begun(await remote.hang.spawn(closed))
        await abandon(remote)
        waiting = await remote.echo.spawn("last")
        await when("shared", lambda status: status.queued and status.replicas[0].abandoned)
        await client.stacks("shared")  # by now the pod has heard that something waits
        await open_gate()
        # The second may get the slot that comes free, or a new worker.
        assert (await wanted.result(), await waiting.result()) == (1, "last")


async def test_calls_that_wait_for_a_thread_move_to_the_next_worker(client):
    remote = await kt.cls(Mixed).to_async(kt.Compute().serving(cancel_grace=0))
    pid, task = await remote.pid(), await begun(await remote.idle.spawn())
    await abandon(remote, 32)
    await status_when("mixed", lambda status: status.state == "unavailable", client)
    large = bytes(3_000_000)
    waiting = asyncio.gather(remote.pid(), remote.options(timeout=600).echo(large), remote.pid.broadcast())
    job = await remote.echo.spawn("job")
    while len(await client.calls("mixed")) < 37:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    (stacks,) = (await client.stacks("mixed")).values()
    assert " more:\n" in stacks  # threads with the same stack are told together
    assert f"in the call {task.id}:" in stacks and "in _for_ever\n" in stacks
    assert not waiting.done()

    await task.cancel()
    fresh, echoed, everyone = await waiting
    assert list(everyone.values()) == [fresh]
    assert (fresh != pid, echoed == large, await job.result()) == (True, True, "job")
    assert (await job.status(), job.attempts) == ("succeeded", 1)

    job = await begun(await remote.hold_the_gil.spawn())
    await job.cancel()
    await status_when("mixed", lambda status: status.replicas[0].abandoned, client)
    assert await remote.pid() != fresh
    assert any("in hold_the_gil" in event.text for event in (await client.status("mixed")).events)


async def test_a_service_that_only_abandoned_calls_keep_scales_to_zero(client):
    compute = kt.Compute().serving(cancel_grace=0)
    compute.autoscale(window="1s", scale_down_delay="0s", scale_to_zero_pod_retention_period="1s")
    await abandon(await kt.cls(Stubborn, name="elastic").to_async(compute))
    status = await status_when("elastic", lambda status: not status.replicas, client)
    assert any("outlasted cancel_grace" in event.text for event in status.events)


async def test_kt_shows_every_rank_though_one_holds_the_gil_and_force_does_not_wait(client):
    gang = await kt.cls(Stubborn, name="gang").to_async(kt.Compute().distribute(workers=2, num_proc=1))
    hung = await begun(await gang.hang.spawn(workers=[0]))
    holding = await begun(await gang.hold_the_gil.spawn(workers=[1]))
    stacks, shown = await asyncio.gather(command("stack", "gang", "--json"), command("status", "gang"))
    first, second = sorted(json.loads(stacks).items(), key=lambda item: item[0][-1])
    assert first[0].endswith(" rank 0") and f"in the call {hung.id}:" in first[1]
    assert second[0].endswith(" rank 1") and "holds the GIL" in second[1] and "in hold_the_gil" in second[1]
    rows = [line.split()[:2] for line in shown.splitlines()]
    assert [hung.id, "hang"] in rows and [holding.id, "hold_the_gil"] in rows

    with pytest.raises(ValueError, match="has no replica 'nobody'"):
        await client.stacks("gang", "nobody")
    await command("terminate-replica", "gang", second[0].split()[0], "--force")
    with pytest.raises(kt.TransientError):
        await holding.result()
    assert len(await gang.pid()) == 2


async def test_without_a_grace_a_worker_stays_until_force_is_used(client):
    remote = await kt.cls(Stubborn, name="patient").to_async(kt.Compute().serving(concurrency=1))
    pid, job = await remote.pid(), await begun(await remote.hang.spawn())
    await job.cancel()
    with pytest.raises(kt.CallTimeout):
        await remote.options(timeout=1.5).pid()
    await kill_gateway()
    status = await status_when("patient", lambda status: status.replicas[0].abandoned, client)
    assert status.state == "unavailable" and "cancel_grace" in status.cause
    assert status.replicas[0].in_flight == 1

    token = await client._operate("tokens.create", {"name": "caller", "scope": "call"})
    async with kt.AsyncClient(client._public_url, token) as caller:
        with pytest.raises(kt.AuthError):
            await (await caller.job(job.id)).cancel(force=True)
        with pytest.raises(kt.AuthError):
            await caller.stacks("patient")
        await command("jobs", "cancel", job.id, "--force")
        assert await remote.pid() != pid
        assert "in hang" in str((await client.status("patient")).events)
        seen = str([await caller.status("patient"), await caller.services()])
        assert "is stuck" in seen and "in hang" not in seen

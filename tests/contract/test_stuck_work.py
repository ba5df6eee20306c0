"""Seeing and stopping calls that hang, and deploying beside a job."""

import pytest

import aiokt as kt
from support.callers import small
from support.ledger import status_when
from support.stubborn import Stubborn, abandon, begun, gate

pytestmark = pytest.mark.anyio

COMPUTE = small().serving(concurrency=2, cancel_grace=0, drain_timeout=0)


@pytest.fixture(scope="module")
async def stubborn(backend):
    handle = await kt.cls(Stubborn).to_async(COMPUTE)
    yield handle
    await handle.teardown()


async def test_abandoned_calls_are_seen_and_cost_their_worker_once_another_waits(stubborn, client):
    name, pid = stubborn.service_name, await stubborn.pid()
    await abandon(stubborn)
    status = await status_when(name, lambda status: status.replicas[0].abandoned)
    assert (status.state, status.cause, await stubborn.pid()) == ("ready", None, pid)

    job = await begun(await stubborn.options(request_id="stuck-job").hang.spawn())
    first, second = await client.calls(name)
    assert [(call.method, call.abandoned) for call in (first, second)] == [
        ("hang_streaming", True),
        ("hang", False),
    ]
    assert (second.request_id, second.replica) == ("stuck-job", status.replicas[0].name)
    assert first.age >= second.age > 0
    ((worker, stacks),) = (await client.stacks(name)).items()
    assert worker == second.replica
    assert "in the call stuck-job:" in stacks and f"in the abandoned call {first.request_id}:" in stacks

    await job.cancel()
    status = await status_when(name, lambda status: status.state == "unavailable")
    assert (status.replicas[0].state, status.replicas[0].abandoned) == ("unhealthy", 2)
    assert "cancel_grace" in status.cause

    assert await stubborn.pid() != pid
    status = await status_when(name, lambda status: status.state == "ready")
    (event,) = [event.text for event in status.events if "call stuck-job:" in event.text]
    assert "in hang_streaming\n    threading.Event().wait()" in event
    assert await client.calls(name) == []


async def test_a_job_outlasts_a_deploy_on_its_own_revision(stubborn, client):
    pid = await stubborn.pid()
    await stubborn.to_async(COMPUTE, if_changed=True)
    assert (await stubborn.pid(), (await client.status(stubborn.service_name)).revision) == (pid, 1)

    async with gate(stubborn) as (closed, open_gate), stubborn.hang_streaming() as call:
        job = await begun(await stubborn.hang.spawn(closed))
        await anext(call)
        await stubborn.to_async(COMPUTE, {"version": 2}, if_changed=True)
        with pytest.raises(kt.PodTerminatedError, match="DrainTimeout"):
            await anext(call)
        assert await stubborn.pid() != pid
        await open_gate()
        assert (await job.result(), await stubborn.hang(closed)) == (1, 2)


async def test_force_ends_a_job_s_worker(stubborn, client):
    pid, job = await stubborn.pid(), await begun(await stubborn.hang.spawn())
    await job.cancel(force=True)
    assert (await job.status(), await client.calls(stubborn.service_name)) == ("cancelled", [])
    assert (fresh := await stubborn.pid()) != pid
    await job.cancel(force=True)
    assert await stubborn.pid() == fresh

"""What else meets a change of local gateway: limits, windows, other deaths, terminals and polite stops."""

import asyncio
import contextlib
import importlib.util
import signal
import sys

import httpx
import pytest

import aiokt as kt
from aiokt._client.client import default_client
from support.callers import session_of
from support.faults import informant
from support.faults.copies import copy_of
from support.faults.informant import ANSWER, Trail
from support.faults.machine import Machine
from support.faults.proxy import Proxy, client_behind
from support.faults.waiting import in_flight, status_when
from support.ledger import ready
from support.terminals import Terminal

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def targets():
    with copy_of(informant) as module:
        yield module


@pytest.fixture(scope="module")
def trail(tmp_path_factory):
    return Trail(tmp_path_factory.mktemp("trail"))


@pytest.fixture(scope="module")
async def machine():
    async with Machine.scratch() as machine:
        yield machine


@pytest.fixture
def deploy(machine, targets, trail):
    async def deploy(name, compute=None, target="Informant", **arguments):
        return await kt.cls(getattr(targets, target), name=name).to_async(
            compute or kt.Compute(), init_args={"folder": str(trail.folder), **arguments}
        )

    return deploy


@pytest.fixture
async def service(machine, deploy):
    """Most tests share it. Its `concurrency` is 2."""
    with contextlib.suppress(kt.ServiceNotFound):
        return await kt.Cls.from_name_async("shared")
    return await deploy("shared", kt.Compute().serving(concurrency=2))


@pytest.fixture
async def http(machine, service):
    headers = {"X-Aiokt-Token": machine.home.owner_token()}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
        yield http


def over_http(http, service):
    return lambda *args: http.post(service.endpoint("in_thread"), json={"args": args})


async def started(trail, method, key, gate):
    call = asyncio.ensure_future(method(key, gate))
    await trail.until(key, "started")
    return call


async def test_threads_of_http_calls_that_died_with_the_gateway_count_towards_concurrency(
    machine, service, http, trail
):
    requests = [await started(trail, over_http(http, service), key, key) for key in "ab"]
    async with machine.outage():
        for request in requests:
            with pytest.raises(httpx.TransportError):
                await request
        later = asyncio.gather(service.call("c", "c"), service.call("d", "c"))
    await status_when("shared", lambda status: ready(status) and (status.queued, in_flight(status)) == (2, 2))
    trail.open("a")
    await status_when("shared", lambda status: status.queued == 1)
    await trail.until("c", "started")
    assert not trail.count("d", "started")
    trail.open("b")
    await trail.until("d", "started")
    trail.open("c")
    await later
    order = [f"{key} {event}" for key, event in trail.events() if key in "abcd"]
    assert order[2:6] == ["a ended", "c started", "b ended", "d started"]


async def test_a_workers_first_call_waits_for_the_next_gateway(machine, service, deploy, trail):
    outer = await deploy("outer", inner=service)
    call = asyncio.create_task(outer.relay("first", first="first"))
    await trail.until("outer-first", "started")
    async with machine.outage():
        trail.open("first")
        await trail.until("outer-first", "calling")
        await refuse_dials(machine, 5)  # more than a client elsewhere would make
    assert (await call)[0] == f"{ANSWER} first"
    assert trail.count("first", "started") == trail.count("outer-first", "started") == 1
    await outer.teardown()


async def refuse_dials(machine, count):
    """Stand on the dead gateway's port, and hang up on that many."""
    dials = asyncio.Semaphore(0)

    def hang_up(_, writer):
        writer.transport.abort()
        dials.release()

    async with await asyncio.start_server(hang_up, "127.0.0.1", machine.home.gateway().port):
        for _ in range(count):
            await dials.acquire()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
async def test_collectives_that_reached_only_one_rank_meet_their_partners(machine, deploy, trail):
    compute = kt.Compute().distribute("pytorch", workers=2)
    gang = await deploy("torch", compute, "TorchInformant")
    await machine.replace_gateway()  # puts proxies before the pods
    loss = machine.links("torch")[1].lose("up", b"sum-1")
    sums = asyncio.gather(*(gang.all_reduce(f"sum-{number}", number) for number in (1, 10, 100)))
    await loss.wait()
    await trail.until("sum-1", "started")
    await machine.replace_gateway()
    assert await sums == [[3, 3], [30, 30], [300, 300]]
    assert [calls for _, calls in await gang.state()] == [3, 3]
    await gang.teardown()


async def test_a_debuggers_prompt_survives(machine, service):
    script = "print('gave', kt.Cls.from_name('shared').stop_in_debugger(1))"
    with Terminal(script) as terminal:
        await asyncio.to_thread(terminal.prompt)
        async with machine.outage():
            terminal.type("number += 1\n")
        await asyncio.to_thread(terminal.prompt)
        assert await asyncio.to_thread(terminal.command, "p number") == "2"
        terminal.type("continue\n")
        await asyncio.to_thread(terminal.until, "gave 2")


async def test_a_stopping_gateway_serves_until_it_leaves_and_waits_only_for_http(
    machine, service, http, trail
):
    call = await started(trail, service.call, "python", "python")
    request = await started(trail, over_http(http, service), "http", "http")
    gateway = machine.home.gateway().process
    async with machine.no_start():
        gateway.signal(signal.SIGTERM)
        await machine.until_logged("draining")
        # These two wait for room, which the request makes as it ends.
        later = asyncio.gather(service.in_thread("late-python"), over_http(http, service)("late-http"))
        await status_when("shared", lambda status: status.queued == 2)
        trail.open("http")
        assert (await request).json() == "http"
        assert (await later)[1].json() == "late-http"
        async with asyncio.timeout(20):  # less than a drain
            await gateway.exited()
        assert not call.done()
    trail.open("python")
    assert (await call)[0] == f"{ANSWER} python"
    assert [trail.count(key, "started") for key in ("python", "late-python", "late-http")] == [1, 1, 1]


async def test_a_stopping_gateway_finishes_a_command_that_cannot_be_repeated(machine, service, trail):
    command = f"cd {trail.folder}; echo bash started >> events; until [ -e bash.open ]; do sleep 0.02; done"
    running = asyncio.create_task(service.compute.run_bash_async(f"{command}; echo finished"))
    await trail.until("bash", "started")
    gateway = machine.home.gateway().process
    gateway.signal(signal.SIGTERM)
    await asyncio.wait([running], timeout=1)  # a gateway that waited for nothing would have left by then
    trail.open("bash")
    assert "finished" in str(await running)
    await gateway.exited()


async def test_a_pod_that_dies_with_the_gateway_loses_its_calls_and_none_runs_again(machine, service, trail):
    calls = [await started(trail, service.call, key, key) for key in ("ran", "running")]
    async with machine.outage():
        trail.open("ran")
        await trail.until("ran", "ended")
        [pod] = machine.pods("shared")
        await asyncio.to_thread(pod.kill_session)
        unsent = asyncio.create_task(service.call("after-the-pod"))
    for call in calls:
        with pytest.raises(kt.CallLost, match="ended while there was no gateway"):
            await call
    await unsent
    assert [trail.count(key, "started") for key in ("ran", "running", "after-the-pod")] == [1, 1, 1]


OWNER = """
import asyncio, sys
import aiokt as kt

def owned():
    return "here"

async def main():
    async with kt.fn(owned).ephemeral(kt.Compute()) as service:
        print(service.service_name, flush=True)
        await asyncio.Event().wait()

if __name__ == "__main__":
    asyncio.run(main())
"""


async def test_clients_that_miss_their_time_lose_calls_and_services_and_others_keep_them(
    machine, service, targets, trail, monkeypatch, tmp_path
):
    (tmp_path / "owner.py").write_text(OWNER)
    async with contextlib.AsyncExitStack() as stack:
        owner = await asyncio.create_subprocess_exec(sys.executable, "owner.py", cwd=tmp_path, stdout=-1)
        stack.push_async_callback(owner.wait)
        stack.callback(lambda: owner.returncode is None and owner.kill())
        kept = await stack.enter_async_context(
            kt.cls(targets.Informant).ephemeral(kt.Compute(), init_args={"folder": str(trail.folder)})
        )
        state, abandoned = await kept.state(), (await owner.stdout.readline()).split()[-1].decode()
        front = await stack.enter_async_context(Proxy())
        late = await kt.Cls.from_name_async(
            "shared", client=await stack.enter_async_context(client_behind(front))
        )
        calls = [await started(trail, late.call, key, key) for key in ("late-ended", "late-running")]

        monkeypatch.setenv("AIOKT_SESSION_LINGER", "6")  # in which `kept` must be back
        stack.enter_context(stall := contextlib.ExitStack())
        stall.enter_context(front.stalled())
        async with machine.outage():
            owner.kill()
            trail.open("late-ended")
            await trail.until("late-ended", "ended")
        await trail.until("late-running", "cancelled")
        await status_when("shared", lambda status: not in_flight(status))
        while abandoned in [status.name for status in await default_client().services()]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert await kept.state() == state

        monkeypatch.undo()
        await machine.replace_gateway()  # which knows of them only what the pod says
        stall.close()
        for call in calls:
            with pytest.raises(kt.CallLost, match="gave up waiting"):
                await call
        assert [trail.count(key, "started") for key in ("late-ended", "late-running")] == [1, 1]
        assert await kept.state() == state


async def test_with_no_gateway_for_the_window_both_ends_give_up(machine, service, trail, monkeypatch):
    monkeypatch.setenv("AIOKT_RESUME_WINDOW", "1")
    await machine.replace_gateway()
    monkeypatch.undo()
    async with kt.AsyncClient() as client:
        service = await kt.Cls.from_name_async("shared", client=client)
        call = await started(trail, service.call, "forsaken", "never")
        async with machine.outage():
            with pytest.raises(kt.CallLost, match="may or may not have run"):
                await call
            await trail.until("forsaken", "cancelled")
        await asyncio.gather(*(service.call(f"room-{n}") for n in range(2)))
        assert not in_flight(await client.status("shared"))
    assert trail.count("forsaken", "started") == 1


async def test_a_gateway_that_a_later_one_has_fenced_stands_back(machine, service, http, trail):
    earlier, state = machine.home.gateway(), await service.state()
    endpoint = service.endpoint("state")
    async with kt.AsyncClient(url=earlier.url, token=machine.home.owner_token()) as behind:
        await default_client().aclose()
        earlier.process.signal(signal.SIGSTOP)
        try:
            for name in "gateway.json", "gateway.lock":  # as on a cluster, where nothing keeps a second out
                (machine.home.root / name).unlink()
            assert await service.state() == state
            call = await started(trail, service.call, "fenced", "fenced")
            earlier.process.signal(signal.SIGCONT)
            await status_when("shared", lambda status: "has stood back" in str(status.cause), behind)
            refusal = await http.post(endpoint)
            assert refusal.status_code == 503 and "later gateway" in refusal.text
            earlier.process.signal(signal.SIGTERM)
            await earlier.process.exited()
        finally:
            await asyncio.to_thread(earlier.process.kill)
    trail.open("fenced")
    await call
    assert await service.state() == [state[0], state[1] + 1]


async def test_only_a_waiting_client_starts_the_next_gateway(machine, service, trail):
    first = machine.home.gateway().process
    call = await started(trail, service.call, "waiting", "waiting")
    first.signal(signal.SIGKILL)
    await first.exited()
    trail.open("waiting")
    await call

    await default_client().aclose()  # its session has owned a service
    await service.state()
    second, session = machine.home.gateway().process, await session_of(service)
    second.signal(signal.SIGKILL)
    await asyncio.wait([session.task])
    assert machine.home.gateway().process == second != first


async def test_a_waiting_client_starts_no_gateway_after_kt_local_stop(machine, service, trail):
    gateway, session = machine.home.gateway().process, await session_of(service)
    call = await started(trail, service.call, "stopped", "never")
    stop = await asyncio.create_subprocess_exec(sys.executable, "-m", "aiokt.cli", "local", "stop")
    assert await stop.wait() == 0
    with pytest.raises(kt.TransientError):
        await call
    await asyncio.wait([session.task])
    assert machine.home.gateway().process == gateway and not gateway.alive() and not machine.pods()


async def test_the_owner_of_a_service_starts_no_gateway_after_ctrl_c(machine, targets):
    """It would after a kill. A running call would do too, but the gateway would first drain it."""
    async with kt.cls(targets.Informant).ephemeral(kt.Compute(), init_args={"folder": ""}) as owned:
        gateway, session = machine.home.gateway().process, await session_of(owned)
        gateway.signal(signal.SIGINT)
        await gateway.exited()
        await asyncio.wait([session.task])
        assert machine.home.gateway().process == gateway and not machine.pods()

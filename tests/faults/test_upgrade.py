"""A real installation of the last release is upgraded, with its services running and a client of its own."""

import asyncio
import contextlib
import signal
from functools import partial
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt._client.connection.local import _start
from aiokt._cluster.api import path_to
from support.callers import small
from support.cluster import fresh_namespaces
from support.cluster_names import health_by_name
from support.faults import informant
from support.faults.cluster_pods import begin_to_stop_cluster_gateway, kill_cluster_gateway
from support.faults.copies import copy_of
from support.faults.last_release import LastRelease
from support.faults.machine import Machine
from support.faults.waiting import status_when
from support.ledger import ready

pytestmark = [pytest.mark.anyio, pytest.mark.early, pytest.mark.timeout(400)]

NEEDLESS_STOP = 1.0  # seconds; a gateway that waited for nothing would have hung up by then


class LocalGateways:
    """The test starts each next gateway, since the earlier release's client would start one of its own."""

    def __init__(self, machine):
        self._machine = machine

    async def _replace(self, number):
        async with self._machine.outage(number):
            await asyncio.to_thread(_start, self._machine.home)

    async def upgrade(self):
        await self._replace(signal.SIGTERM)

    async def kill(self):
        await self._replace(signal.SIGKILL)

    @contextlib.asynccontextmanager
    async def stopping(self):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._replace(signal.SIGTERM))
            await self._machine.until_logged("draining")
            yield


class ClusterGateways:
    def __init__(self, installation):
        self._installation = installation

    async def upgrade(self):
        await asyncio.to_thread(self._installation.kt, "install")

    async def kill(self):
        await asyncio.to_thread(kill_cluster_gateway, self._installation)

    @contextlib.asynccontextmanager
    async def stopping(self):
        name = await asyncio.to_thread(begin_to_stop_cluster_gateway, self._installation)
        yield
        path = path_to("Pod", self._installation.install_namespace, name)
        while await asyncio.to_thread(self._installation.api.find, path):  # noqa: ASYNC110
            await asyncio.sleep(0.2)


@pytest.fixture
def release(tmp_path_factory):
    return LastRelease(tmp_path_factory.mktemp("release"))


@pytest.fixture(params=["local", pytest.param("kubernetes", marks=pytest.mark.cluster)])
async def gateways(request, release, tmp_path, monkeypatch):
    if request.param == "local":
        async with Machine.scratch() as machine:
            yield LocalGateways(machine)
        return
    with fresh_namespaces(request.getfixturevalue("kubeconfig"), tmp_path) as fresh:
        release.kt(fresh.environment, "install", "--namespace", fresh.namespace)
        for name, value in fresh.settings.items():
            monkeypatch.setenv(name, value)
        yield ClusterGateways(fresh)
        await default_client().aclose()


async def until_served(*names):
    for name in names:
        await status_when(name, ready)


@pytest.fixture
def targets():
    with copy_of(informant) as module:
        yield module


@pytest.fixture
async def earlier(release, gateways, targets):
    async with release.client(Path(targets.__file__).parent) as evaluate:
        yield evaluate


async def open_gate(service, gate):
    """With an operation, which a stopping gateway takes even for a pod that cannot resume calls."""
    await service.compute.run_bash_async(f"touch {gate}.open")


async def test_an_upgrade_keeps_services_jobs_and_clients(gateways, earlier, targets, capsys):
    def earlier_call(service, call):
        return asyncio.create_task(earlier(f"await (await service({service!r})).{call}"))

    async def deploy(name):
        return await kt.cls(targets.DistantInformant, name=name).to_async(small())

    # The earlier gateway, with a client of each release.
    await earlier(
        "await kt.cls(fault_informant.DistantInformant, name='old').to_async(kt.Compute(cpus='10m'))"
    )
    job = await earlier("(await (await service('old')).in_thread.spawn('job', 'job')).id")
    old = await kt.Cls.from_name_async("old")
    await old.until("job", "started")
    assert "epoch" not in (await default_client()._session()).welcome
    new = await deploy("new")
    assert [item async for item in new.stream("stream", 2)] == ["item 0.", "item 1."]
    assert await new.in_thread.map("ab") == ["a", "b"]
    await new.teardown()
    with pytest.raises(kt.VersionMismatchError, match="has no keep_state or preload"):
        await kt.fn(print).to_async(kt.Compute().serving(preload=["decimal"]))
    with pytest.raises(kt.VersionMismatchError, match=r"has no kt\.report"):
        await kt.fn(print).to_async(kt.Compute().serving(balance="reported"))
    with pytest.raises(kt.VersionMismatchError, match="has no routes"):
        await kt.fn(print).to_async(kt.Compute().serving(routes=["example.test"]))
    assert [line async for line in default_client().logs("old", tail=0)] == []
    for option in {"since": "1h"}, {"request_id": "id"}, {"events": True}:
        with pytest.raises(kt.Error, match=f"earlier release, whose logs have no {next(iter(option))}"):
            await anext(default_client().logs("old", **option))
    state = await old.state()

    async def open_session():
        async with old.session():
            pass

    need_new_pods = open_session, old.state.options(replay=True).broadcast
    [pod] = await old.state.broadcast()
    need_a_new_gateway = old.state.options(replica=pod), old.state.options(partial=True).broadcast
    for feature in *need_new_pods, *need_a_new_gateway:
        with pytest.raises(kt.VersionMismatchError, match="gateway is of an earlier release"):
            await feature()

    await gateways.upgrade()
    await until_served("old")
    assert await earlier_call("old", "state()") == await old.state() == state
    assert "epoch" in (await default_client()._session()).welcome
    if isinstance(gateways, ClusterGateways):
        assert await asyncio.to_thread(health_by_name, old) == "healthy"
    assert [await feature() for feature in need_a_new_gateway] == [state, {pod: state}]
    client = default_client()
    for feature in (
        *need_new_pods,
        partial(client.calls, "old"),
        partial(client.stacks, "old"),
        partial(kt.cls(targets.DistantInformant, name="old").to_async, small().serving(cancel_grace=1)),
        partial(kt.cls(targets.DistantInformant, name="old").to_async, small().serving(balance="reported")),
    ):
        with pytest.raises(kt.VersionMismatchError, match=f"kt terminate-replica old {pod}"):
            await feature()
    await open_gate(old, "job")
    assert await earlier(f"await (await kt.AsyncClient().job({job!r})).result()") == "job"
    assert await old.until("job", "started") == 1

    new = await deploy("new")
    assert await earlier("[item async for item in (await service('new')).stream('s', 1)]") == ["item 0."]

    def start_unresumable(service, key):
        """This release's client calls the earlier pod, and the earlier client this release's."""
        if service is old:
            return asyncio.create_task(old.call(key, key))
        return earlier_call("new", f"call({key!r}, {key!r})")

    for service in old, new:  # one at a time, so that each alone keeps the gateway
        call = start_unresumable(service, "stop")
        await service.until("stop", "started")
        async with gateways.stopping():
            await asyncio.wait([call], timeout=NEEDLESS_STOP)
            await open_gate(service, "stop")
            assert (await call)[0] == f"{informant.ANSWER} stop"
        await until_served("old", "new")

    async def outlast_a_stop():
        async with gateways.stopping():
            pass

    for key, end_gateway in ("kill", gateways.kill), ("outlast", outlast_a_stop):
        calls = [start_unresumable(service, key) for service in (old, new)]
        for service in old, new:
            await service.until(key, "started")
        await end_gateway()
        for call in calls:
            with pytest.raises(kt.CallLost):
                await call
        await until_served("old", "new")
        for service in old, new:
            await service.until(key, "cancelled")
            assert await service.until(key, "started") == await service.until("stop", "started") == 1
    assert await old.state() == [state[0], state[1] + 3]

    for name, is_warned in ("new", False), ("old", True):
        await deploy(name)
        assert ("pods that run an earlier aiokt" in capsys.readouterr().err) == is_warned

    lost = await old.in_thread.spawn("forced", "forced")
    await old.until("forced", "started")
    await deploy("old")
    assert f"would end the job {lost.id}, so the present ones stay" in capsys.readouterr().err
    await client.terminate_replica("old", (await client.status("old")).replicas[0].name, force=True)
    with pytest.raises(kt.TransientError):
        await lost.result()

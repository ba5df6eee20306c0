"""Services among what a real cluster has: drains, quotas, queues and images that lack things."""

import asyncio
import contextlib

import pytest

import aiokt as kt
from aiokt._cluster.api import path_of
from support.groups import pod_template
from support.kube import evict, existing, objects_of, until
from support.resident import Resident

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]


@pytest.fixture
async def client(cluster):
    async with kt.AsyncClient() as client:
        yield client


async def ready(client, name):
    return sorted(each.name for each in (await client.status(name)).replicas if each.state == "ready")


@contextlib.asynccontextmanager
async def called_throughout(remote):
    async def call():
        while True:
            await remote.say()
            await asyncio.sleep(0.05)

    calling = asyncio.create_task(call())
    try:
        yield
        assert not calling.done(), calling.exception()
    finally:
        calling.cancel()


async def test_a_drain_takes_one_replica_at_a_time_and_successors_start_at_once(cluster, client):
    def may_be_disrupted():
        [budget] = objects_of(cluster, "drained", "PodDisruptionBudget")
        return budget["status"]["disruptionsAllowed"]

    async def has_two_besides(name):
        return len(found := await ready(client, "drained")) == 2 and name not in found and found

    remote = await kt.cls(Resident, name="drained").to_async(
        kt.Compute(cpus="10m", replicas=2).serving(drain_timeout=60)
    )
    first, second = await ready(client, "drained")
    [budget] = objects_of(cluster, "drained", "PodDisruptionBudget")
    cluster.api.delete(path_of(budget | {"kind": "PodDisruptionBudget"}))
    await until(lambda: objects_of(cluster, "drained", "PodDisruptionBudget"))
    await until(may_be_disrupted)
    async with called_throughout(remote), remote.options(replica=first).hold() as held:
        await anext(held)
        assert (evict(cluster, first), evict(cluster, second)) == (True, False)
        await until(lambda: has_two_besides(first))  # while the first still drains
        async with remote.options(replica=second).hold() as held:
            await anext(held)
            terminating = asyncio.create_task(client.terminate_replica("drained", second))
            await until(lambda: has_two_besides(second))
            assert not terminating.done()
    await client.terminate_replica("drained", second, force=True)
    await terminating
    await client.scale("drained", 1)
    await until(lambda: not objects_of(cluster, "drained", "PodDisruptionBudget"))
    await remote.teardown()


async def test_a_service_that_fills_its_quota_rolls_and_says_at_once_that_it_cannot_grow(
    cluster, client, priority_class
):
    def compute(version, **pace):
        options = {
            "replicas": 2,
            "priority_class_name": priority_class,
            "env_vars": {"VERSION": version},
            "launch_timeout": 600,
        }
        return kt.Compute(cpus="10m", **options).serving(**pace)

    # Other tests' pods may be about, and the scope leaves out all that have no class.
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": [priority_class]}
    quota = {"hard": {"pods": "2"}, "scopeSelector": {"matchExpressions": [scope]}}
    with existing(cluster.api, "ResourceQuota", cluster.namespace, "full", spec=quota) as place:
        await until(lambda: cluster.api.find(place)["status"].get("used"))
        remote = await kt.cls(Resident, name="full").to_async(compute(1))
        async with called_throughout(remote):
            await kt.cls(Resident, name="full").to_async(
                compute(2, max_unavailable=1), init_args={"word": "rolled"}
            )
        assert [word for word, _ in (await remote.say.broadcast()).values()] == ["rolled"] * 2
        await client.scale("full", 1)
        with pytest.raises(kt.ServiceTimeoutError, match="exceeded quota: full"):
            await client.scale("full", 3)  # one more fits
        await remote.teardown()


async def test_a_gang_says_that_it_waits_in_its_queue_and_starts_once_admitted(cluster, client):
    """Kueue does not run here, so the test sets its gate, and lifts it."""
    gated = pod_template(schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    compute = kt.Compute(cpus="10m", queue_name="research", service_template=gated)
    compute.distribute("spmd", workers=2)

    async def cause():
        with contextlib.suppress(kt.ServiceNotFound):
            return (await client.status("queued")).cause

    deploying = asyncio.create_task(kt.cls(Resident, name="queued").to_async(compute))
    assert "waiting in queue 'research'" in await until(cause)
    workload, *pods = await until(
        lambda: (found := objects_of(cluster, "queued", "StatefulSet", "Pod"))[2:] and found
    )
    assert workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    for pod in pods:
        cluster.api.patch(path_of(pod | {"kind": "Pod"}), {"spec": {"schedulingGates": None}})
    gang = await deploying
    assert len(await gang.say()) == 2
    await gang.teardown()


async def test_pip_install_works_in_an_image_with_neither_pip_nor_ensurepip(cluster):
    """So it is with Ubuntu's Python. Here both are hidden, wherever the image keeps them."""
    places = [
        "/usr/lib/python3/dist-packages",
        "/usr/lib/python3.11/ensurepip",
        "/usr/local/lib/python3.11/site-packages",
        "/usr/local/lib/python3.11/ensurepip",
    ]
    mounts = [{"name": "nothing", "mountPath": place} for place in places]
    hiding = pod_template(
        volumes=[{"name": "nothing", "emptyDir": {}}], containers=[{"volumeMounts": mounts}]
    )
    compute = kt.Compute(cpus="10m", image=kt.Image().pip_install(["cronsim"]), service_template=hiding)
    async with kt.cls(Resident, name="pipless").ephemeral(compute) as remote:
        imports = [f"python -c 'import {name}'" for name in ("cronsim", "pip")]
        assert [code for code, *_ in await remote.compute.run_bash_async(imports)] == [0, 1]

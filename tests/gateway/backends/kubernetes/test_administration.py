"""What an administrator does with kubectl, to a service or to the gateway, while calls are running."""

import asyncio
import json
from dataclasses import replace

import pytest

import aiokt as kt
from aiokt._backup.archive import reading
from aiokt._cluster.api import path_of, path_to
from aiokt._cluster.lookups import namespace_token
from aiokt._cluster.manifests import enrolment
from aiokt._cluster.rollout import find_obstacle, gateway_pods, is_ready
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.cluster import GATEWAY_NAME
from support.faults.cluster_pods import lose_gateway_data
from support.forwarding import forwarded
from support.kube import FIRST_ROLE, RESTART, delete_pod, edit, log_of, objects_of, until
from support.resident import Resident

pytestmark = [pytest.mark.anyio, pytest.mark.cluster, pytest.mark.early]

SET_ENV = {"spec": {"template": {"spec": {"containers": [{"name": "aiokt", "env": [{"name": "X"}]}]}}}}


@pytest.fixture(scope="module")
async def resident(cluster):
    return await kt.cls(Resident, name="resident").to_async(kt.Compute(cpus="10m").serving(concurrency=4))


def gateways(cluster):
    return gateway_pods(cluster.api, cluster.install_namespace)


async def edit_and_see_it_put_back(cluster, service, kind, changes, event):
    async def events():
        async with kt.AsyncClient() as client:
            return [each for each in (await client.status(service)).events if event in each.text]

    def workload():
        return objects_of(cluster, service, kind)[0]

    await until(lambda: "aiokt.dev/original" in workload()["metadata"].get("annotations", ()))
    before, earlier = workload(), await events()
    edit(cluster, kind, cluster.namespace, before["metadata"]["name"], changes)

    async def was_told():
        return await events() != earlier

    await until(was_told)
    await until(lambda: workload()["spec"] == before["spec"])
    await until(lambda: (now := workload())["status"]["observedGeneration"] == now["metadata"]["generation"])


@pytest.mark.parametrize(
    ("changes", "event"),
    [
        (RESTART, "edited from outside (spec.template), and is put back"),
        ({"spec": {"replicas": 3}}, "scaled to 3 from outside, and is put back"),
        (SET_ENV, "edited from outside (spec.template), and is put back"),
        ({"spec": {"paused": True}}, "edited from outside (spec.paused), and is put back"),
    ],
    ids=["restart", "scale up", "set env", "pause"],
)
async def test_an_edit_of_a_deployment_is_put_back_and_its_pod_stays(cluster, resident, changes, event):
    name = resident.service_name
    async with resident.until_released() as stream:
        pod = await anext(stream)
        await edit_and_see_it_put_back(cluster, name, "Deployment", changes, event)
        await until(lambda: [each["metadata"]["name"] for each in objects_of(cluster, name, "Pod")] == [pod])
        await resident.release()
        assert await anext(stream) == "released"


async def test_a_deployment_scaled_to_zero_is_put_back_and_its_call_ends_well(cluster, resident):
    async with resident.until_released(3) as stream:
        pod = await anext(stream)
        changes = {"spec": {"replicas": 0}}
        await edit_and_see_it_put_back(cluster, resident.service_name, "Deployment", changes, "scaled to 0")
        assert await anext(stream) == "released"
    assert (await resident.say())[1] != pod


async def test_edits_of_a_gangs_stateful_set_are_put_back_and_its_ranks_stay(cluster):
    gang = await kt.cls(Resident, name="gang").to_async(kt.Compute(cpus="10m").distribute("spmd", workers=2))
    before = await gang.surroundings()
    for changes, event in (RESTART, "(spec.template)"), ({"spec": {"replicas": 3}}, "scaled to 3"):
        await edit_and_see_it_put_back(cluster, gang.service_name, "StatefulSet", changes, event)
    await until(lambda: len(objects_of(cluster, gang.service_name, "Pod")) == 2)
    assert await gang.surroundings() == before
    await gang.teardown()


async def test_a_second_gateway_only_waits(cluster, resident):
    def scale(replicas):
        edit(cluster, "Deployment", cluster.install_namespace, GATEWAY_NAME, {"spec": {"replicas": replicas}})

    def waiter():
        for pod in gateways(cluster):
            running = any("running" in each["state"] for each in pod["status"].get("containerStatuses", ()))
            is_second = pod["metadata"]["uid"] != first["metadata"]["uid"]  # the first may have waited too
            if is_second and running and "Waiting for the gateway that is using" in log_of(cluster, pod):
                return pod

    [first] = gateways(cluster)
    async with resident.until_released() as stream:
        pod = await anext(stream)
        scale(2)
        assert not is_ready(await until(waiter))
        assert find_obstacle(cluster.api, cluster.install_namespace) is None
        scale(1)
        await until(
            lambda: [each["metadata"]["uid"] for each in gateways(cluster)] == [first["metadata"]["uid"]]
        )
        await resident.release()
        assert await anext(stream) == "released"
    delete_pod(cluster, pod)
    await until(
        lambda: [each for each in objects_of(cluster, resident.service_name, "Pod") if is_ready(each)]
    )
    assert (await resident.say())[1] != pod


async def test_a_stopping_gateway_serves_through_its_service_and_a_forwarded_port(cluster, resident):
    async def is_stopping():
        return await resident.gateway_health() == "stopping"

    [old] = (pod["metadata"]["name"] for pod in gateways(cluster))
    url = f"/{cluster.namespace}/{resident.service_name}/Resident"
    headers = {"X-Aiokt-Token": namespace_token(cluster.api, cluster.namespace)}
    with forwarded(cluster) as http, http.stream("POST", f"{url}/until_released", headers=headers) as held:
        lines = held.iter_lines()
        next(lines)
        cluster.api.delete(path_to("Pod", cluster.install_namespace, old))
        await until(is_stopping)
        http.post(f"{url}/release", headers=headers).raise_for_status()
        assert 'data: "released"' in list(lines)
    await until(lambda: find_obstacle(cluster.api, cluster.install_namespace) is None)
    assert (await resident.say())[0] == "hello"


async def test_a_call_and_a_job_outlast_a_gateway_that_starts_without_its_rights(cluster, resident):
    async def is_running():
        return await job.status() == "running"

    binding = enrolment(cluster.install_namespace, cluster.namespace)[1]
    [old] = (pod["metadata"]["name"] for pod in gateways(cluster))
    job = await resident.name_once_released.spawn()
    await until(is_running)
    async with resident.until_released() as stream:
        pod = await anext(stream)
        cluster.api.delete(path_of(binding))
        try:
            cluster.api.delete(path_to("Pod", cluster.install_namespace, old))
            await until(lambda: find_obstacle(cluster.api, cluster.install_namespace) is None)
            [new] = gateways(cluster)
            assert f"Cannot read the namespace {cluster.namespace}" in log_of(cluster, new)
        finally:
            cluster.api.apply(binding)
        await resident.release()
        assert await anext(stream) == "released"
    assert await job.result() == pod
    [same] = gateways(cluster)
    assert (same["metadata"]["uid"], same["status"]["containerStatuses"][0]["restartCount"]) == (
        new["metadata"]["uid"],
        0,
    )


async def test_the_first_releases_role_is_enough_and_a_lost_volume_is_mended(cluster, resident, tmp_path):
    """Both need a new gateway, so they share one."""

    async def command(*words):
        return json.loads((await asyncio.to_thread(cluster.kt, *words, "--json")).stdout)

    async def warnings():
        return {each["check"]: each["detail"] for each in await command("check") if each["state"] != "ok"}

    role, file = enrolment(cluster.install_namespace, cluster.namespace)[0], tmp_path / "backup.zip"
    job = await resident.say.spawn()
    _, pod = await job.result()
    await command("backup", str(file))
    cluster.api.apply(role | {"rules": FIRST_ROLE})
    try:
        await asyncio.to_thread(lose_gateway_data, cluster)
        await until(lambda: find_obstacle(cluster.api, cluster.install_namespace) is None)
        assert await resident.say() == ("hello", pod)
        found = await warnings()
        assert "kubectl are not put back" in found["enrolment"] and "pods gave them back" in found["files"]
        assert "do not answer at <service>.<namespace>" in found["enrolment"]
        delete_pod(cluster, pod)
        await until(lambda: pod not in str(objects_of(cluster, resident.service_name, "Pod")))
        assert (await resident.say.options(retries=3)())[1] != pod

        await resident.teardown()
        [restored] = (await command("restore", str(file)))["results"]
        assert (restored["state"], await job.result()) == ("restored", ("hello", pod))
        assert (await resident.say())[0] == "hello"
        await kt.cls(Resident, name="resident").to_async(kt.Compute(cpus="11m"), init_args={"word": "again"})
        assert (await resident.say())[0] == "again"
        [gateway] = gateways(cluster)
        assert gateway["status"]["containerStatuses"][0]["restartCount"] == 0
        assert 3 <= log_of(cluster, gateway).count("RBAC refuses") <= 4  # three watches, and a repair
    finally:
        cluster.api.apply(role)

    with reading(file) as backup:
        saved = backup.service(backup.services[0])
    spec, on_host = saved.serving.spec, {"spec": {"template": {"spec": {"hostNetwork": True}}}}
    serving = replace(saved.serving, spec=replace(spec, pod=replace(spec.pod, service_template=on_host)))
    async with kt.AsyncClient() as client:
        with pytest.raises(kt.AuthError, match="hostNetwork"):
            edited = replace(saved, name="edited", serving=serving)
            await client._operate("restore.service", {"saved": dataclass_codec.dump(edited)})

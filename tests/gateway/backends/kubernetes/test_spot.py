"""A spot service on a cluster whose nodes are made spot nodes and on-demand ones in turn."""

import asyncio
import contextlib

import pytest

import aiokt as kt
from aiokt._cluster.api import path_to
from support.kube import evict, objects_of, until
from support.resident import Resident

pytestmark = [pytest.mark.anyio, pytest.mark.cluster, pytest.mark.alone, pytest.mark.timeout(300)]

KEY = "kubernetes.azure.com/scalesetpriority"  # of the four, the one that comes with a taint


@contextlib.contextmanager
def only_spot_nodes(api):
    """Pods that run already stay."""
    nodes = api.request("GET", path_to("Node"))["items"]

    def mark(value, taints):
        for node in nodes:
            spec = {"taints": node["spec"].get("taints", []) + taints}
            api.patch(
                path_to("Node", None, node["metadata"]["name"]),
                {"metadata": {"labels": {KEY: value}}, "spec": spec},
            )

    mark("spot", [{"key": KEY, "value": "spot", "effect": "NoSchedule"}])
    try:
        yield
    finally:
        mark(None, [])


async def test_stand_ins_come_and_go_with_spot_capacity_and_a_preempted_job_runs_again(cluster):
    compute = kt.Compute(cpus="10m", replicas=2, spot=True).serving(min_on_demand=1)
    remote = await kt.cls(Resident, name="cheap").to_async(compute)
    async with kt.AsyncClient() as client:

        async def settles_at(*expected):
            async def found():
                replicas = (await client.status("cheap")).replicas
                return sorted((each.spot, each.state) for each in replicas) == list(expected) and replicas

            return await until(found)

        stood_in = (False, "ready"), (False, "ready"), (True, "pending")
        await settles_at(*stood_in)
        status = await client.status("cheap")
        assert (status.state, status.cause) == ("ready", None)
        assert all("No spot node can hold" in each.cause for each in status.replicas if each.spot)
        assert len(await remote.say.broadcast()) == 2
        [budget] = objects_of(cluster, "cheap", "PodDisruptionBudget")
        assert budget["spec"]["minAvailable"] == 1

        with only_spot_nodes(cluster.api):
            [spot] = [each.name for each in await settles_at((False, "ready"), (True, "ready")) if each.spot]
        async with contextlib.AsyncExitStack() as stack:
            # Calls go to the replica with the least load, so this leads the job to the spot one.
            [floor] = set(await remote.compute.pod_names_async()) - {spot}
            await anext(await stack.enter_async_context(remote.options(replica=floor).until_released()))
            job = await remote.name_once_released.options(retries=1).spawn()

            async def runs_on():
                return [
                    each.replica
                    for each in await client.calls("cheap")
                    if each.method == "name_once_released"
                ]

            assert await until(runs_on) == [spot]
            await until(lambda: evict(cluster, spot, seconds=1))
            await settles_at(*stood_in)
            assert await until(runs_on) != [spot]
            await remote.release.broadcast()
        assert await asyncio.wait_for(job.result(), 60) not in (spot, False)
    await remote.teardown()
    await until(lambda: not objects_of(cluster, "cheap", "Deployment", "PodDisruptionBudget"))

"""Which blobs a pod keeps."""

import os

import pytest

import aiokt as kt
from aiokt.wire.errors import StartupError
from aiokt.wire.host.home import LocalHome
from aiokt.wire.schema.spec import ImageSpec, ImageStep, PodSpec
from aiokt.wire.storage.blobs import digest_of
from support.callers import callees  # noqa: F401

pytestmark = pytest.mark.anyio


def edition(number):
    return f"def f(): return {number}"


def backdate(directory):
    """As if every blob so far had come long ago. Gives their names."""
    blobs = list(directory.rglob("sha256/*"))
    for path in blobs:
        os.utime(path, (0, 0))
    return {path.name for path in blobs}


def editions_held(pod):
    held = backdate(pod.directory)
    return [number for number in range(9) if digest_of(edition(number).encode()) in held]


async def test_an_old_revisions_blobs_go_with_its_workers_but_not_those_sent_for_the_next(pod):
    await pod.deploy(edition(1), "f")
    assert editions_held(pod) == [1]
    key = await pod.stage(edition(2), "f")
    coming = edition(3).encode()
    await pod.push({digest_of(coming): coming})
    await pod.operate("activate", key=key)
    await pod.until(lambda: not pod.state.leaving)
    assert (editions_held(pod), await pod.call("")) == ([2, 3], 2)


async def test_failed_loads_do_not_pile_up_or_cost_the_active_revision_its_blobs(pod):
    await pod.deploy(edition(1), "f")
    failing = {"pod": PodSpec(image=ImageSpec(steps=(ImageStep("bash", ("false",)),)))}
    for number in 2, 3:
        with pytest.raises(StartupError):
            await pod.stage(edition(number), "f", spec=failing)
        assert editions_held(pod) == [1, number]


async def test_a_local_pod_leaves_the_gateways_store_alone(callees):  # noqa: F811
    async with kt.testing.gateway() as client:
        root = LocalHome(kt.config.home).root
        await kt.cls(callees.Kit).to_async(kt.Compute(), init_args={"value": 0})
        blobs = backdate(root)
        for value in 1, 2:
            await kt.cls(callees.Kit).to_async(kt.Compute(), init_args={"value": value})
        await client.teardown("kit")  # so that the pod has done all that it will
        assert blobs and blobs < backdate(root)

"""Jobs on a local gateway that is killed or stopped, loses pods, and scales."""

import asyncio
import signal

import psutil
import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.chores import gated, noted
from support.ledger import status_when

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


async def stop_gateway(number=signal.SIGKILL):
    process = LocalHome(kt.config.home).gateway().process
    assert process.alive()
    process.signal(number)
    await process.exited()


async def pods_of(job, ranks=1):
    """Waits until the job has started."""
    pods = []
    async for line in job.logs():
        pods.append(line.replica)
        if len(pods) == ranks:
            return pods


def runs(folder):
    return sorted((folder / "runs").read_text().split())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
async def test_running_jobs_carry_on_without_the_gateway(client, tmp_path, number):
    remote = await kt.fn(gated).to_async(kt.Compute().serving(concurrency=3))
    meanwhile, later, unwanted, queued = [await remote.spawn(str(tmp_path), name) for name in "abcd"]
    for job in meanwhile, later, unwanted:
        await pods_of(job)
    waiting = asyncio.create_task(later.result())

    await stop_gateway(number)
    (tmp_path / "a").touch()
    assert await meanwhile.result() == 0
    assert await later.status() == "running"
    await unwanted.cancel()
    for name in "bcd":
        (tmp_path / name).touch()
    assert (await waiting, await queued.result(), await unwanted.status()) == (0, 0, "cancelled")
    assert runs(tmp_path) == list("abcd")
    for job in meanwhile, later:
        assert [line.text.split()[0] async for line in job.logs()] == ["started", "finished"]
    await status_when("gated", lambda status: not any(r.in_flight for r in status.replicas), client)


async def test_no_job_is_lost_or_repeated_whenever_the_gateway_dies(client, tmp_path):
    remote = await kt.fn(noted).to_async(kt.Compute(replicas=2).serving(concurrency=8))

    probes = tmp_path / "probes"
    probes.mkdir()

    async def run(number, folder=tmp_path):
        return await (await remote.spawn(str(folder), number)).result()

    tasks = [asyncio.create_task(run(number)) for number in range(600)]
    for number in 0, 150, 300:
        await tasks[number]
        await run(number, probes)  # that task may have ended before the last kill; this needs a gateway
        await stop_gateway()
    assert await asyncio.gather(*tasks) == list(range(600))
    assert runs(tmp_path) == sorted(map(str, range(600)))


@pytest.mark.parametrize("unseen", [False, True], ids=["watched", "with no gateway"])
async def test_a_job_whose_pod_is_lost_fails_or_is_retried(client, tmp_path, unseen):
    remote = await kt.fn(gated, name="lossy").to_async(kt.Compute())
    once = await remote.spawn(str(tmp_path), "once")
    twice = await remote.options(retries=1).spawn(str(tmp_path), "twice")
    await pods_of(once), await pods_of(twice)
    pod = psutil.Process(int((await remote.compute.run_bash_async("echo $PPID"))[0][1]))
    if unseen:
        await stop_gateway()
    pod.kill()
    with pytest.raises(kt.PodTerminatedError):
        await once.result()
    await pods_of(twice, 2)
    (tmp_path / "twice").touch()
    assert await twice.result() == 0
    assert runs(tmp_path) == ["once", "twice", "twice"]


async def test_a_gang_s_job_carries_on_too_and_its_failure_frees_the_ranks(client, tmp_path):
    compute = kt.Compute().distribute("spmd", workers=2, num_proc=1).serving(concurrency=1)
    gang = await kt.fn(gated, name="gang").to_async(compute)
    folder = str(tmp_path)
    good, bad, worse = (
        await gang.spawn(folder, "a"),
        await gang.spawn(folder, "b", 1),
        await gang.spawn(folder, "b", 0),
    )
    for job, name in (good, "a"), (bad, "b"):
        await pods_of(job, 2)
        await stop_gateway()
        (tmp_path / name).touch()
    assert await good.result() == [0, 1]
    for job in bad, worse:
        with pytest.raises(ArithmeticError):
            await job.result()
    assert await gang(folder, "a") == [0, 1]
    assert runs(tmp_path).count("a") == 4


async def test_jobs_wait_out_a_record_that_cannot_be_read_and_end_if_it_is_purged(client, tmp_path):
    jobs, records = {}, {}
    for name in "mended", "purged":
        remote = await kt.fn(noted, name=name).to_async(kt.Compute())
        await client.scale(name, 0)
        jobs[name] = await remote.spawn(str(tmp_path), name)
        records[name] = LocalHome(kt.config.home).services / "default" / name
    await stop_gateway()
    whole = records["mended"].read_bytes()
    for record in records.values():
        record.write_text("{}")
    assert [await job.status() for job in jobs.values()] == ["queued", "queued"]

    await client.teardown("purged", purge=True)
    assert await jobs["purged"].status() == "cancelled"
    await stop_gateway()
    records["mended"].write_bytes(whole)
    assert await jobs["mended"].status() == "queued"
    await client.scale("mended", 1)
    assert (await jobs["mended"].result(), runs(tmp_path)) == ("mended", ["mended"])


async def test_jobs_wake_a_service_and_hold_off_its_scale_down(client, tmp_path):
    compute = kt.Compute().serving(concurrency=1, drain_timeout=0.1)
    compute.autoscale(
        max_scale=2, target=2, window="1s", scale_down_delay="0s", scale_to_zero_pod_retention_period="0s"
    )
    remote = await kt.fn(gated, name="elastic").to_async(compute)
    await status_when("elastic", lambda status: not status.replicas, client)
    *jobs, third, fourth = [await remote.spawn(str(tmp_path), name) for name in "abcd"]
    assert await pods_of(jobs[0]) != await pods_of(jobs[1])
    await third.cancel(), await fourth.cancel()
    await status_when("elastic", lambda status: "draining" in [r.state for r in status.replicas], client)
    with pytest.raises(kt.CallTimeout):  # long past the drain_timeout
        await asyncio.gather(*(job.result(timeout=2.5) for job in jobs))
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    assert [await job.result() for job in jobs] == [0, 0]
    await status_when("elastic", lambda status: not status.replicas, client)

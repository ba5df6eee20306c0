"""Schedules and delayed jobs on a local gateway."""

import asyncio
import signal
from datetime import datetime
from itertools import pairwise

import pytest

import aiokt as kt
from aiokt._backup.archive import reading
from aiokt._backup.restoring import Restorer
from aiokt._backup.taking import take_backup
from aiokt._declared import rollout
from aiokt._declared.services_file import ServicesFile
from aiokt.wire.host.home import LocalHome
from support.chores import noted
from support.ledger import status_when
from support.trees import write_tree

pytestmark = pytest.mark.anyio

FILE = "services:\n  report:\n    fn: reports.py:report\n"


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


async def jobs_when(client, name, condition):
    while not condition(jobs := await client.jobs(name, limit=1000)):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return jobs


async def test_each_tick_runs_once_from_zero_and_through_a_kill_and_a_delay_keeps_nothing_awake(
    client, tmp_path
):
    compute = kt.Compute().autoscale(
        max_scale=1, window="1s", scale_down_delay="0s", scale_to_zero_pod_retention_period="0s"
    )
    remote = await kt.fn(noted).to_async(compute)
    later = await remote.options(delay=3600).spawn(str(tmp_path), "later")
    await status_when("noted", lambda status: not status.replicas, client)
    await remote.schedule("* * * * * *", name="often", args=[str(tmp_path), "tick"], overlap="allow")
    await jobs_when(client, "noted", lambda jobs: any(job.state == "succeeded" for job in jobs))

    process = LocalHome(kt.config.home).gateway().process
    process.signal(signal.SIGKILL)
    await process.exited()
    count = len(await client.jobs("noted", limit=1000))
    await jobs_when(client, "noted", lambda jobs: len(jobs) > count)
    await client.unschedule("often")
    jobs = [job for job in await client.jobs("noted", limit=1000) if job.id != later.id]
    ticks = sorted(datetime.fromisoformat(job.id.removeprefix("noted.often.")).timestamp() for job in jobs)
    assert {second - first for first, second in pairwise(ticks)} == {1}
    assert [await job.result() for job in jobs] == (tmp_path / "runs").read_text().split()
    assert await (await remote.options(delay=0.1).spawn(str(tmp_path), "soon")).result() == "soon"
    assert await later.status() == "queued"


async def test_a_file_s_schedules_follow_it_and_come_back_from_a_backup(client, tmp_path):
    async def deploy(schedules):
        write_tree(tmp_path, {"s.yaml": FILE + schedules, "reports.py": "def report(day): ...\n"})
        services = await asyncio.to_thread(ServicesFile(tmp_path / "s.yaml").services)
        outcome = await rollout.compare(client, services[0], always=False)
        await (deploying := rollout.Rollout(client, lambda *_: None)).run(services, [outcome], [])
        assert not deploying.errors
        return outcome.action, outcome.revision, [each.name for each in await client.schedules("report")]

    def restore():
        with reading(tmp_path / "backup.zip") as saved:
            return [each.state for each in Restorer(client, saved, ["report"], dry_run=False).services()]

    yearly = "    schedules:\n      yearly: {cron: 0 0 29 2 *, args: [1], timezone: Asia/Tokyo, retries: 1}\n"
    assert await deploy(yearly) == ("create", 1, ["yearly"])
    assert await deploy(yearly) == ("keep", 1, ["yearly"])
    remote = await kt.Fn.from_name_async("report")
    with pytest.raises(ValueError, match="bad minute"):
        await remote.schedule("60 * * * *", name="own")
    with pytest.raises(kt.LimitExceeded, match="64 KiB"):
        await remote.schedule("@daily", name="own", args=[bytes(70_000)])
    own = await remote.schedule("0 3 29 2 *", name="own", timezone="Asia/Tokyo", args=[2])
    assert [run.isoformat()[5:] for run in own.next_runs] == ["02-29T03:00:00+09:00"] * 3
    assert await deploy("") == ("reschedule", 1, ["own"])

    await asyncio.to_thread(take_backup, client, tmp_path / "backup.zip", secrets=False)
    await client.teardown("report")
    with pytest.raises(kt.JobNotFound, match="no schedule 'own'"):
        await client.unschedule("own")
    assert (await asyncio.to_thread(restore), await client.schedules("report")) == (["restored"], [own])

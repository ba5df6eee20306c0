"""What deploys do to running jobs, on a local gateway."""

import asyncio
import signal

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.callers import run_script
from support.ledger import status_when
from support.stubborn import Stubborn, begun, gate

pytestmark = pytest.mark.anyio

DRIVER = """
import sys
import aiokt as kt

def arguments():
    return sys.argv[1:]

if __name__ == "__main__":
    print(kt.fn(arguments).to(kt.Compute(), if_changed=True)())
"""


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


def gang(**options):
    return kt.Compute(**options).serving(drain_timeout=0).distribute(workers=2, num_proc=1)


async def test_a_gang_s_job_ends_only_for_a_change_that_has_no_room_and_says_so(client, capsys):
    remote = await kt.cls(Stubborn, name="gang").to_async(gang())
    pids = await remote.pid()
    async with gate(remote) as (closed, open_gate):
        job = await begun(await remote.hang.spawn(closed, workers=[1]))
        await remote.to_async(gang())
        assert f"would end the job {job.id}, so the present ones stay" in capsys.readouterr().err
        assert await remote.pid() == pids

        await remote.to_async(gang(env_vars={"NEW": "pods"}), {"version": 2})
        process = LocalHome(kt.config.home).gateway().process
        process.signal(signal.SIGKILL)
        await process.exited()
        assert not set(await remote.pid()) & set(pids)
        status = await status_when(
            "gang", lambda s: sum(r.state == "draining" for r in s.replicas) == 2, client
        )
        assert not any("will end" in event.text for event in status.events)
        await open_gate()
        assert await job.result() == [1]
    await status_when("gang", lambda status: len(status.replicas) == 2, client)

    job = await begun(await remote.hang.spawn(), ranks=2)
    await remote.to_async(gang(env_vars={"NEW": "pods"}), {"version": 3})
    assert f"this deploy will end the job {job.id} if" in capsys.readouterr().err
    with pytest.raises(kt.TransientError):
        await job.result()


async def test_equal_deploys_at_once_make_one_revision(client):
    remote = await kt.cls(Stubborn, name="twice").to_async(kt.Compute())
    await client.scale("twice", 0)
    first = asyncio.create_task(remote.to_async(kt.Compute(), {"version": 2}, if_changed=True))
    await status_when("twice", lambda status: len(status.revisions) == 2, client)
    await kt.cls(Stubborn, name="twice").to_async(kt.Compute(), {"version": 2}, if_changed=True)
    await first
    assert [each.state for each in (await client.status("twice")).revisions] == ["retired", "serving"]


async def test_a_program_s_arguments_count_by_what_they_say(client, tmp_path):
    for words, revision in (["a"], 1), (["a"], 1), (["b"], 2):
        done = await asyncio.to_thread(run_script, tmp_path, {"main.py": DRIVER}, "main.py", *words)
        assert (done.stdout, (await client.status("arguments")).revision) == (f"{words}\n", revision)

"""How a real pod treats workers that crash, block or fail their checks. Its clocks run fast."""

import asyncio
import os
import signal

import pytest

from aiokt.wire.errors import PodTerminatedError, ServiceHealthError, WorkerCrashed
from aiokt_pod.seat import WEDGED_BEATS
from aiokt_pod.usage import _from_proc, _from_ps
from support.pods import gone, result, running_pod

pytestmark = pytest.mark.anyio

BEAT = 0.05
SOURCE = """
import os, signal, subprocess, time
import aiokt_pod.worker.health
aiokt_pod.worker.health.INTERVAL = 0.05

class Model:
    def __init__(self, flags):
        self.flags, self.sick = flags, 0
        assert not os.path.exists(f"{flags}/broken"), "cannot start"
    def pid(self): return os.getpid()
    def child(self): return subprocess.Popen(["sleep", "999"]).pid
    def fall_sick(self, checks): self.sick = checks
    def check_health(self):
        if self.sick or os.path.exists(f"{self.flags}/sick"):
            self.sick -= 1
            raise OSError("no database")
    async def block(self):
        while not os.path.exists(f"{self.flags}/go"):
            time.sleep(0.01)
        return os.getpid()
    def die(self, events=None):
        if events:
            with open(events, "w") as file:
                file.write("oom_kill_disable 0\\noom_kill 4\\n")
        os.kill(os.getpid(), signal.SIGKILL)
"""


async def deploy(pod):
    await pod.deploy(SOURCE, "Model", init_args={"flags": str(pod.directory)})
    return await pod.call("pid")


@pytest.fixture
async def hasty_pod(tmp_path):
    async with running_pod(tmp_path, f"import aiokt_pod.seat; aiokt_pod.seat.BEAT = {BEAT}") as pod:
        yield pod


async def test_a_crash_is_reported_before_its_calls_fail_and_ends_the_workers_children(pod):
    await deploy(pod)
    child = await pod.call("child")
    request = pod.start("die")
    seen = []
    request.on_end = lambda _: seen.append(pod.state)
    with pytest.raises(WorkerCrashed, match="SIGKILL"):
        await result(request)
    assert (seen[0].workers, seen[0].restarts, seen[0].faults) == (0, 1, 0)
    await gone(child)


async def test_an_idle_crash_and_failed_restarts_are_faults(pod, tmp_path):
    pid = await deploy(pod)
    (tmp_path / "broken").touch()
    os.kill(pid, signal.SIGKILL)
    await pod.until(lambda: pod.state.faults >= 2)
    assert "cannot start" in pod.state.cause
    (tmp_path / "broken").unlink()
    await pod.until(lambda: pod.state.workers)
    assert await pod.call("pid") != pid


@pytest.mark.parametrize("name", ["memory.events", "memory.oom_control"])
async def test_a_kill_that_the_cgroup_counts_is_out_of_memory(tmp_path, name):
    (tmp_path / name).write_text("oom_kill_disable 0\noom_kill 3\n")
    prelude = f"import aiokt_pod.cgroup; aiokt_pod.cgroup._ROOT = {str(tmp_path)!r}"
    async with running_pod(tmp_path, prelude) as pod:
        await deploy(pod)
        with pytest.raises(PodTerminatedError) as caught:
            await pod.call("die", str(tmp_path / name))
        assert caught.value.oom_killed


async def test_a_blocked_loop_is_left_alone_while_its_caller_waits(hasty_pod, tmp_path):
    await hasty_pod.deploy(SOURCE, "Model", init_args={"flags": str(tmp_path)})
    request = hasty_pod.start("block")
    await hasty_pod.until(lambda: "blocking" in (hasty_pod.state.cause or ""))
    assert hasty_pod.state.workers == 0
    await asyncio.sleep(1.5 * WEDGED_BEATS * BEAT)
    (tmp_path / "go").touch()
    await result(request)
    await hasty_pod.until(lambda: hasty_pod.state.workers)
    assert hasty_pod.state.restarts == 0


async def test_a_blocked_loop_that_no_one_waits_on_is_restarted(hasty_pod, tmp_path):
    await hasty_pod.deploy(SOURCE, "Model", init_args={"flags": str(tmp_path)})
    request = hasty_pod.start("block")
    await hasty_pod.until(lambda: hasty_pod.state.cause)
    request.cancel()
    await hasty_pod.until(lambda: hasty_pod.state.restarts and hasty_pod.state.workers)


async def test_two_failed_checks_take_a_worker_out_and_three_restart_it(pod):
    pid = await deploy(pod)
    await pod.call("fall_sick", 2)
    await pod.until(lambda: pod.state.faults == 2 and pod.state.workers)
    assert any(not state.workers and "OSError: no database" in (state.cause or "") for state in pod.states)
    assert await pod.call("pid") == pid
    await pod.call("fall_sick", 3)
    await pod.until(lambda: pod.state.restarts and pod.state.workers)
    assert await pod.call("pid") != pid


async def test_the_first_check_is_part_of_the_load(pod, tmp_path):
    (tmp_path / "sick").touch()
    with pytest.raises(ServiceHealthError, match="no database"):
        await deploy(pod)


async def test_usage_counts_the_workers(tmp_path):
    async with running_pod(
        tmp_path, "import aiokt_pod.server; aiokt_pod.server._USAGE_INTERVAL = 0.1"
    ) as pod:
        await pod.deploy("held = b'x' * 200_000_000\ndef f(): pass", "f")
        await pod.until(lambda: pod.usage and pod.usage[-1]["memory"] > 200_000_000)


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs /proc")
def test_ps_agrees_with_proc():
    [(seconds, memory)], (exact_seconds, exact_memory) = (
        _from_ps([os.getpid()]),
        next(_from_proc([os.getpid()])),
    )
    assert seconds <= exact_seconds
    assert memory == pytest.approx(exact_memory, rel=0.2)

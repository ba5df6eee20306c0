"""How a real pod treats workers that crash, block or fail their checks. Its clocks run fast."""

import asyncio
import os
import signal

import pytest

from aiokt.wire.errors import PodTerminatedError, ServiceHealthError, WorkerCrashed
from aiokt_pod.supervisor.worker_supervisor import WEDGED_BEATS, restart_pause
from support.pods import gone, result, running_pod

pytestmark = pytest.mark.anyio

BEAT = 0.05
# The beat quickens only on a signal: before that, a worker that merely waits for a core would seem blocked.
QUICKENING = f"""
import signal, aiokt_pod.supervisor.worker_supervisor
signal.signal(signal.SIGUSR1, lambda *_: setattr(aiokt_pod.supervisor.worker_supervisor, "BEAT", {BEAT}))
"""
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
        print("blocked")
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
    async with running_pod(tmp_path, QUICKENING) as pod:
        await deploy(pod)
        yield pod


async def block_the_loop(hasty_pod):
    """Gives the call that blocks, once the pod has noticed."""
    request = hasty_pod.start("block")
    await hasty_pod.printed("blocked")
    hasty_pod.process.send_signal(signal.SIGUSR1)
    await hasty_pod.until(lambda: "blocking" in (hasty_pod.state.cause or ""))
    return request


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
    request = await block_the_loop(hasty_pod)
    assert hasty_pod.state.workers == 0
    await asyncio.sleep(1.5 * WEDGED_BEATS * BEAT)  # no event marks a restart that does not come
    (tmp_path / "go").touch()
    await result(request)
    await hasty_pod.until(lambda: hasty_pod.state.workers)
    assert hasty_pod.state.restarts == 0


async def test_a_blocked_loop_that_no_one_waits_on_is_restarted(hasty_pod):
    request = await block_the_loop(hasty_pod)
    request.cancel()
    await hasty_pod.until(lambda: hasty_pod.state.restarts and hasty_pod.state.workers)


async def test_failed_checks_take_a_worker_out_and_three_restart_it(pod):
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


def test_the_first_restart_is_immediate_and_crashing_calls_back_off_least(monkeypatch):
    monkeypatch.setattr("random.uniform", max)
    assert [restart_pause(streak, False) for streak in (0, 1, 2, 5000)] == [0, 0.1, 0.2, 30]
    assert restart_pause(5000, True) == 1


@pytest.mark.parametrize(
    "loop", ["worker_supervisor.WorkerSupervisor._watch", "process.WorkerProcess._explain"]
)
async def test_a_crash_of_the_servers_own_ends_the_pod_and_its_workers(tmp_path, loop):
    prelude = f"""
from aiokt_pod.supervisor import process, worker_supervisor
import signal
def crash(*_): raise RuntimeError("a bug")
def plant(*_): {loop} = crash
signal.signal(signal.SIGUSR1, plant)
"""
    async with running_pod(tmp_path, prelude) as pod:
        await pod.deploy("import os\ndef f(): os._exit(1)", "f")
        workers = pod.children()
        pod.process.send_signal(signal.SIGUSR1)
        await pod.http_status("/health")
        pod.start("").answer.add_done_callback(lambda answer: answer.exception())
        assert await pod.exit_code() == 1
        await gone(*workers)

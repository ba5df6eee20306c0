"""How a real pod drains and exits, and what it does without its gateway."""

import asyncio
import os
import shutil
import signal
import sys

import pytest

from aiokt.wire.calls.request import Failed
from aiokt.wire.errors import CallLost, PodTerminatedError
from aiokt.wire.schema.spec import Serving
from support.pods import MANAGED, gone, is_unstarted, result, running_pod

pytestmark = pytest.mark.anyio


async def test_the_gateway_can_say_that_a_pod_is_draining_and_take_it_back(pod):
    await pod.deploy(MANAGED, "Model")
    for draining in True, False:
        pod.dialer.caller.note("draining", draining)
        assert (await pod.call("until", "/"))[1] is draining


async def test_sigterm_drains(pod, tmp_path):
    await pod.deploy(MANAGED, "Model")
    running = pod.start("until_draining_and", str(tmp_path / "go"))
    await pod.printed("waiting")
    children = pod.children()
    pod.process.terminate()
    await pod.until(lambda: not pod.state.workers)
    assert await is_unstarted(pod.start("pid"))
    (tmp_path / "go").touch()
    assert await result(running) == "drained"
    assert await pod.exit_code() == 0
    assert (tmp_path / "stdout").read_text() == "entered\nwaiting\nexited\n"
    await gone(*children)


async def test_draining_ends_at_its_timeout(pod):
    await pod.deploy(MANAGED, "Model", spec={"serving": Serving(drain_timeout=0.1)})
    running = pod.start("until", "/never")
    await pod.printed("waiting")
    pod.dialer.caller.note("ending", "Evicted")
    await pod.call("pid")
    pod.process.terminate()
    with pytest.raises(PodTerminatedError) as caught:
        await result(running)
    assert caught.value.evicted
    await pod.printed("exited")
    assert await pod.exit_code() == 0


async def test_draining_ends_with_the_session(pod):
    await pod.deploy("import time\ndef f():\n print('waiting')\n time.sleep(999)", "f")
    running = pod.start("")
    await pod.printed("waiting")
    pod.process.terminate()
    pod.dialer.close(CallLost("closed"))
    assert isinstance(running.answer.exception(), Failed)
    assert await pod.exit_code() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the worker needs its GIL to notice")
async def test_a_killed_server_takes_a_blocked_worker_and_its_children_along(pod):
    source = """
        import ctypes, os, subprocess
        async def f():
            print(os.getpid(), subprocess.Popen(["sleep", "999"]).pid)
            ctypes.PyDLL(None).sleep(999)  # keeps the GIL
    """
    await pod.deploy(source, "f")
    request = pod.start("")
    await pod.until(lambda: pod.lines)
    request.cancel()
    pod.process.kill()
    await gone(*map(int, pod.texts[0].split()))


async def test_an_orphan_leaves_once_its_directory_is_gone(tmp_path):
    async with running_pod(tmp_path, AIOKT_POD_ORPHAN_TIMEOUT="999") as pod:
        await asyncio.to_thread(shutil.rmtree, tmp_path / "pod")
        assert await pod.exit_code() == 0


async def test_lines_written_with_no_gateway_reach_the_next(pod):
    source = """
        import os, signal
        signal.signal(signal.SIGUSR1, lambda *_: (print("alone"), os._exit(0)))
        def f(): return os.getpid()
    """
    await pod.deploy(source, "f")
    pid, link = await pod.call(""), pod.dialer.channel.carrier
    link.abort()
    await link.wait_closed()
    await pod.http_status("/health")  # by now the server has seen the link close
    os.kill(pid, signal.SIGUSR1)
    await gone(pid)
    await pod.connect()
    await pod.printed("alone")

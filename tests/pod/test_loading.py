"""Loading and replacing a real pod's workers."""

import asyncio
import dataclasses

import pytest

from aiokt._code import host
from aiokt.wire.errors import DeploySuperseded, StartupError, WorkerCrashed
from aiokt.wire.schema.spec import ImageSpec, ImageStep, PodSpec
from support.pods import MANAGED, gone, is_unstarted, result

pytestmark = pytest.mark.anyio

PID = "import os\ndef f(): return os.getpid()"


async def test_staged_workers_take_calls_only_once_activated(pod):
    key = await pod.stage("print('importing')\n" + PID, "f")
    assert pod.texts == ["importing"]
    assert (pod.state.staged, pod.state.active, pod.state.workers) == (key, None, 0)
    assert await is_unstarted(pod.start(""))
    assert [await pod.http_status(path) for path in ("/health", "/ready")] == [200, 503]
    await pod.operate("activate", key=key)
    assert await pod.http_status("/ready") == 200
    pid = await pod.call("")
    discarded = await pod.stage(PID, "f")
    await pod.operate("discard")
    with pytest.raises(ValueError, match="staged"):
        await pod.operate("activate", key=discarded)
    assert await pod.call("") == pid
    await pod.operate("restart")
    assert await pod.call("") != pid


async def test_the_spare_is_used_if_it_started_alike(pod):
    source = "import os\nseen = os.environ.get('COLOUR')\ndef f(): return os.getpid(), seen, hash('a')"
    await pod.deploy(source, "f")
    started = pod.children()
    await pod.deploy(source, "f", env={"COLOUR": "red"})
    pid, seen, first_hash = await pod.call("")
    assert (pid in started, seen) == (True, "red")
    hashes = set()
    for _ in range(2):
        await pod.deploy(source, "f", env={"PYTHONHASHSEED": "4242"})
        hashes.add((await pod.call(""))[2])
    assert len(hashes - {first_hash}) == 1


async def test_a_later_load_replaces_one_that_hangs(pod):
    hanging = asyncio.create_task(pod.stage("import os, time\nprint(os.getpid())\ntime.sleep(999)", "f"))
    await pod.until(lambda: pod.lines)
    await pod.deploy(PID, "f")
    with pytest.raises(DeploySuperseded):
        await hanging
    await gone(int(pod.texts[0]))


async def test_an_interpreter_that_is_not_there_is_named(pod):
    with pytest.raises(StartupError, match="/no/python"):
        await pod.stage(PID, "f", host=dataclasses.replace(host(None), python="/no/python"))


async def test_running_calls_end_on_the_old_worker_which_then_leaves(pod, tmp_path):
    await pod.deploy(MANAGED, "Model")
    old, running = await pod.call("pid"), pod.start("until", str(tmp_path / "go"))
    await pod.deploy(MANAGED, "Model")
    assert await pod.call("pid") != old
    (tmp_path / "go").touch()
    assert (await result(running))[0] == old
    await pod.printed("exited")
    await gone(old)


async def test_an_exclusive_load_waits_for_the_old_worker_to_exit(pod):
    await pod.deploy(MANAGED, "Model")
    await pod.deploy(MANAGED, "Model", exclusive=True)
    assert pod.texts == ["entered", "exited", "entered"]


async def test_an_exclusive_load_does_not_wait_for_a_stuck_call(pod):
    await pod.deploy(MANAGED, "Model")
    stuck = pod.start("until", "/never")
    await pod.printed("waiting")
    await pod.deploy(MANAGED, "Model", exclusive=True)
    with pytest.raises(WorkerCrashed, match="make room"):
        await result(stuck)


async def test_a_load_whose_files_cannot_be_put_in_place_leaves_no_checkout(pod):
    image = ImageSpec(steps=(ImageStep("bash", ("mkfifo pipe",)),))
    with pytest.raises(StartupError, match="Cannot put the service's files"):
        await pod.stage("def f(): pass", "f", spec={"pod": PodSpec(image=image)})
    assert [list(code.iterdir()) for code in pod.directory.rglob("code")] == [[]]

"""Loading, replacing and stopping a real pod's workers."""

import asyncio
import dataclasses
import os
import shutil
import signal
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from aiokt._code import host
from aiokt.wire.errors import (
    AuthError,
    CallLost,
    DeploySuperseded,
    PodTerminatedError,
    StartupError,
    WorkerCrashed,
)
from aiokt.wire.request import Failed
from aiokt.wire.spec import ImageSpec, ImageStep, PodSpec, Serving
from support.pods import NAME, gone, result, running_pod

pytestmark = pytest.mark.anyio

PID = "import os\ndef f(): return os.getpid()"
MANAGED = """
import asyncio, os
from aiokt._context import context

class Model:
    def __enter__(self): print("entered")
    def __exit__(self, *_): print("exited")
    def pid(self): return os.getpid()
    async def until(self, path):
        print("waiting")
        while not os.path.exists(path):
            await asyncio.sleep(0.01)
        return os.getpid(), context().draining
"""
GANG = tuple({"RANK": str(rank), "WORLD_SIZE": "4"} for rank in (2, 3))


async def http_status(pod, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with await asyncio.to_thread(opener.open, pod.url + path) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


async def assert_unstarted(request):
    with pytest.raises(Failed) as caught:
        await request.answer
    assert caught.value.unstarted


async def test_a_wrong_credential_is_refused_and_harms_no_session(pod):
    with pytest.raises(AuthError):
        await pod.connect("wrong")
    assert await pod.operate("exec", command="echo out; echo err >&2; exit 3") == [3, "out\n", "err\n"]


async def test_staged_workers_take_calls_only_once_activated(pod):
    key = await pod.stage("print('importing')\n" + PID, "f")
    assert [line[3] for line in pod.lines] == ["importing"]
    assert (pod.state.staged, pod.state.active, pod.state.workers) == (key, None, 0)
    await assert_unstarted(pod.start(""))
    assert [await http_status(pod, path) for path in ("/health", "/ready")] == [200, 503]
    await pod.operate("activate", key=key)
    assert await http_status(pod, "/ready") == 200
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
    started = [child.pid for child in psutil.Process(pod.process.pid).children()]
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
    await gone(int(pod.lines[0][3]))


async def test_an_interpreter_that_is_not_there(pod):
    with pytest.raises(StartupError, match="/no/python"):
        await pod.stage(PID, "f", host=dataclasses.replace(host(None), python="/no/python"))


@pytest.mark.parametrize("local", [True, False])
async def test_the_users_modules_may_have_the_names_of_ours(pod, local):
    source = "import msgpack\ndef f(x): return msgpack.MINE, x"
    files = dict.fromkeys(["aiokt.py", "aiokt_pod.py", "uvloop.py", "msgpack.py"], "MINE = 1")
    await pod.deploy(source, "f", files=files, host=host(None) if local else None)
    assert await pod.call("", {2}) == (1, {2})
    assert await pod.call("", 2, codec="json") == [1, 2]


async def test_a_local_worker_has_only_the_paths_that_it_is_given(pod):
    given = dataclasses.replace(host(None), path=tuple(p for p in sys.path if "python3" in p))
    await pod.deploy("import os, sys\ndef f(): return os.getcwd(), sys.path", "f", host=given)
    directory, path = await pod.call("")
    assert path[:-1] == [directory, *dict.fromkeys(given.path)]


async def test_a_script_is_main_without_running_its_guard(pod):
    source = """
        import asyncio, multiprocessing, os, sys
        importing = os.environ.get("AIOKT_IMPORTING"), asyncio.run(asyncio.sleep(0, "ran"))
        def square(x): return x * x
        def f():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return importing, sys.modules["__main__"].f is f, pool.apply_async(square, [3]).get(60)
        if __name__ == "__main__":
            raise AssertionError
    """
    await pod.deploy(source, "f", target={"script": "main.py", "module": None})
    assert await pod.call("") == (("1", "ran"), True, 9)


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
    assert [line[3] for line in pod.lines] == ["entered", "exited", "entered"]


async def test_an_exclusive_load_does_not_wait_for_a_stuck_call(pod):
    await pod.deploy(MANAGED, "Model")
    stuck = pod.start("until", "/never")
    await pod.printed("waiting")
    await pod.deploy(MANAGED, "Model", exclusive=True)
    with pytest.raises(WorkerCrashed, match="make room"):
        await result(stuck)


@pytest.mark.parametrize("target", [{}, {"script": "main.py", "module": None}], ids=["module", "script"])
async def test_a_pods_working_dir_is_where_workers_run(pod, target):
    spec = {"pod": PodSpec(working_dir=os.getcwd())}
    await pod.deploy("import os\ndef f(): return os.getcwd()", "f", target=target, spec=spec, host=None)
    assert await pod.call("") == os.getcwd()


async def test_the_gateway_can_say_that_a_pod_is_draining_and_take_it_back(pod):
    await pod.deploy(MANAGED, "Model")
    for draining in True, False:
        pod.dialer.caller.note("draining", draining)
        assert (await pod.call("until", "/"))[1] is draining


async def test_what_an_image_step_made_is_each_revisions_own(pod):
    source = "def f():\n with open('out/log', 'a') as log: log.write('x')\n return open('out/log').read()"
    image = ImageSpec(steps=(ImageStep("bash", ("mkdir out && printf made > out/log",)),))
    for _ in range(2):
        await pod.deploy(source, "f", spec={"pod": PodSpec(image=image)})
        assert await pod.call("") == "madex"


async def test_it_works_without_uvloop(tmp_path):
    (tmp_path / "uvloop.py").write_text("raise ImportError")
    async with running_pod(tmp_path, PYTHONPATH=str(tmp_path)) as pod:
        source = "import asyncio\nasync def f(x): return type(asyncio.get_running_loop()).__module__, x"
        await pod.deploy(source, "f", host=None)
        assert await pod.call("", bytes(500_000)) == ("asyncio.unix_events", bytes(500_000))
        pod.process.terminate()
        assert await pod.exit_code() == 0


async def test_sigterm_drains(pod, tmp_path):
    await pod.deploy(MANAGED, "Model")
    running = pod.start("until", str(tmp_path / "go"))
    await pod.printed("waiting")
    children = [child.pid for child in psutil.Process(pod.process.pid).children()]
    pod.process.terminate()
    await pod.until(lambda: not pod.state.workers)
    await assert_unstarted(pod.start("pid"))
    (tmp_path / "go").touch()
    assert (await result(running))[1] is True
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
    await gone(*map(int, pod.lines[0][3].split()))


async def test_an_orphan_leaves_once_its_directory_is_gone(tmp_path):
    async with running_pod(tmp_path, AIOKT_POD_ORPHAN_TIMEOUT="999") as pod:
        await asyncio.to_thread(shutil.rmtree, tmp_path / "pod")
        assert await pod.exit_code() == 0


async def test_lines_written_with_no_gateway_reach_the_next(pod):
    source = "import os, signal\nsignal.signal(signal.SIGUSR1, lambda *_: (print('alone'), os._exit(0)))\n"
    await pod.deploy(source + PID, "f")
    pid, link = await pod.call(""), pod.dialer.channel.carrier
    link.abort()
    await link.wait_closed()
    await http_status(pod, "/health")  # by now the server has seen the link close
    os.kill(pid, signal.SIGUSR1)
    await gone(pid)
    await pod.connect()
    await pod.printed("alone")


async def test_calls_go_to_the_least_loaded_worker(pod, tmp_path):
    await pod.deploy(MANAGED, "Model", processes=({}, {}))
    running = pod.start("until", str(tmp_path / "go"))
    [free] = {await pod.call("pid") for _ in range(5)}
    (tmp_path / "go").touch()
    assert (await result(running))[0] != free


async def test_lanes_reach_every_rank_and_failures_name_theirs(pod):
    source = """
        import asyncio, os
        from aiokt._context import context
        async def f(fault):
            print("hello")
            if fault and context().rank == 2:
                await asyncio.Event().wait()
            if fault == "crash":
                os._exit(7)
            return 1 / 0 if fault else (os.environ["RANK"], context().world_size)
    """
    await pod.deploy(source, "f", processes=GANG)
    request, sources = pod.start("", None, lanes=2, logs=1), []
    request.on_log = lambda source, _: sources.append(source)
    assert await result(request) == {2: ("2", 4), 3: ("3", 4)}
    assert sorted(sources) == [f"{NAME} rank 2", f"{NAME} rank 3"]
    assert sorted(line[1] for line in pod.lines) == [2, 3]
    with pytest.raises(ZeroDivisionError, match="rank 3"):
        await pod.call("", "raise", lanes=2)
    with pytest.raises(WorkerCrashed, match=r"rank 3 .* exited with code 7"):
        await pod.call("", "crash", lanes=2)
    await pod.until(lambda: pod.state.workers == 2)
    assert len(await pod.call("", None, lanes=2)) == 2


async def test_a_load_whose_files_cannot_be_put_in_place_leaves_no_checkout(pod):
    image = ImageSpec(steps=(ImageStep("bash", ("mkfifo pipe",)),))
    with pytest.raises(StartupError, match="Cannot put the service's files"):
        await pod.stage("def f(): pass", "f", spec={"pod": PodSpec(image=image)})
    assert [list(code.iterdir()) for code in pod.directory.rglob("code")] == [[]]

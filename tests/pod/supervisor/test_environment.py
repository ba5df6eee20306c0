"""What the code in a real pod's worker finds around it: modules, paths, variables and files."""

import dataclasses
import os
import sys

import pytest

from aiokt._code import host
from aiokt.wire.schema.spec import ImageSpec, ImageStep, PodSpec
from support.pods import running_pod

pytestmark = pytest.mark.anyio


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


@pytest.mark.parametrize("target", [{}, {"script": "main.py", "module": None}], ids=["module", "script"])
async def test_a_pods_working_dir_is_where_workers_run(pod, target):
    spec = {"pod": PodSpec(working_dir=os.getcwd())}
    await pod.deploy("import os\ndef f(): return os.getcwd()", "f", target=target, spec=spec, host=None)
    assert await pod.call("") == os.getcwd()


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


async def test_workers_see_none_of_the_servers_variables(pod):
    for env in {}, {"PYTHONHASHSEED": "1"}:  # in the spare, and in a worker that cannot be the spare
        await pod.deploy("import os\ndef f(): return list(os.environ)", "f", env=env, host=None)
        assert [name for name in await pod.call("") if name.startswith(("AIOKT_POD", "AIOKT_IMP"))] == []


async def test_thread_pools_follow_cpus_unless_an_image_step_sizes_them(pod):
    image = ImageSpec(steps=(ImageStep("env", env={"RAYON_NUM_THREADS": "7"}),))
    source = "import os\ndef f(): return os.environ['OMP_NUM_THREADS'], os.environ['RAYON_NUM_THREADS']"
    local = dataclasses.replace(host(None), env={})
    await pod.deploy(source, "f", spec={"pod": PodSpec(cpus="1", image=image)}, host=local)
    assert await pod.call("") == ("1", "7")

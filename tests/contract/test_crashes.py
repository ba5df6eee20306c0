"""Workers that die, and targets that cannot start."""

import asyncio

import pytest

import aiokt as kt
from support.callers import run_script
from support.mischief import Fragile

pytestmark = pytest.mark.anyio


async def deploy(**init_args):
    return await kt.cls(Fragile).to_async(kt.Compute(cpus="10m"), init_args=init_args)


@pytest.fixture(scope="module")
async def fragile(backend):
    return await deploy()


@pytest.mark.parametrize(("how", "told"), [("segfault", "SIGSEGV"), ("exit", "exited with code 3")])
async def test_a_crash_fails_the_workers_calls_and_the_next_works(fragile, how, told):
    pod, pid = await fragile.who()
    async with fragile.forever() as bystander:
        assert await anext(bystander) == "begun"
        with pytest.raises(kt.WorkerCrashed, match=told) as caught:
            await fragile.fail(how)
        with pytest.raises(kt.WorkerCrashed):
            await anext(bystander)
    assert caught.value.pod_name == pod
    same_pod, new_pid = await fragile.who()
    assert (same_pod, new_pid != pid) == (pod, True)


async def as_a_map(item, rows):
    return await item.starmap(rows, return_exceptions=True)


async def as_calls(item, rows):
    return await asyncio.gather(*(item(*row) for row in rows), return_exceptions=True)


async def as_jobs(item, rows):
    jobs = [await item.spawn(*row) for row in rows]
    outcomes = await asyncio.gather(*(job.result() for job in jobs), return_exceptions=True)
    for job in jobs:
        await job.status()
    assert min(job.attempts for job in jobs) == 2  # each shared the first crash, and ran again
    return outcomes


@pytest.mark.parametrize(("run", "count"), [(as_a_map, 40), (as_calls, 6), (as_jobs, 6)])
async def test_with_retries_only_the_item_that_kills_its_worker_fails(fragile, run, count):
    await fragile.arm()
    outcomes = await run(fragile.item.options(retries=1), [(n, 3, count) for n in range(count)])
    error = outcomes.pop(3)
    assert outcomes == [n for n in range(count) if n != 3]
    assert isinstance(error, kt.WorkerCrashed) and "shared" not in str(error)


async def test_without_retries_the_error_says_how_many_calls_shared_the_worker(fragile):
    await fragile.arm()
    with pytest.raises(kt.WorkerCrashed, match=r"code 3\. 7 calls shared the worker.*retries=1"):
        await fragile.item.starmap([(n, 3, 7) for n in range(7)])


@pytest.mark.parametrize(("how", "error"), [("exit", kt.WorkerCrashed), ("raise", KeyError)])
async def test_a_stream_keeps_what_came_before_its_failure(fragile, how, error):
    items = []
    with pytest.raises(error):
        async for item in fragile.stream_then_fail(how):
            items.append(item)
    assert items == ["first"]


@pytest.mark.parametrize("method", ["fail", "fail_async"])
@pytest.mark.parametrize("name", ["SystemExit", "CancelledError"])
async def test_what_would_stop_a_program_is_an_ordinary_error(fragile, method, name):
    before = await fragile.who()
    with pytest.raises(kt.RemoteError, match=name):
        await fragile.method(method)(name)
    assert await fragile.who() == before


@pytest.mark.parametrize(
    ("fault", "told"),
    [("raise", "KeyError: 'raise'"), ("SystemExit", "SystemExit"), ("segfault", "SIGSEGV")],
)
async def test_a_failing_constructor_fails_the_deploy_and_the_old_revision_serves(fragile, fault, told):
    before = await fragile.who()
    with pytest.raises(kt.StartupError, match=told) as caught:
        await deploy(fault=fault)
    assert "in __init__" in caught.value.remote_traceback
    assert await fragile.who() == before


def test_an_import_error_shows_where_it_was(backend, tmp_path):
    script = """
        import aiokt as kt
        if __name__ != "__main__":
            import only_on_my_laptop
        def f(): pass
        if __name__ == "__main__":
            kt.fn(f, name="unimportable").to(kt.Compute(cpus="10m"))
    """
    errors = run_script(tmp_path, {"main.py": script}, check=False).stderr
    assert "import only_on_my_laptop" in errors
    assert "StartupError: Importing main.py failed: ModuleNotFoundError" in errors


def test_a_script_with_no_guard_is_told_so(backend, tmp_path):
    script = """
        import aiokt as kt
        def f(): pass
        kt.fn(f, name="unguarded").to(kt.Compute(cpus="10m"))
    """
    done = run_script(tmp_path, {"main.py": script}, check=False)
    assert done.returncode == 1 and 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]
    assert "__main__" in done.stderr.partition("StartupError: Importing main.py failed")[2]

"""One pool, used by several projects and by many versions of each."""

import asyncio
import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path

import httpx
import pytest

import aiokt as kt
from aiokt._client.data import leases, snapshots
from support.command import Kt
from support.trees import write_tree

pytestmark = pytest.mark.anyio

WORK = """
import os, sys

from pool_helper import VALUE

def look(*_):
    print("looking")
    return VALUE, os.getpid(), "pool_extra" in sys.modules or os.path.exists("pool_extra.py")

def scaled(x):
    return x * VALUE

def count(n):
    yield from range(n)

def adder(n):
    return lambda: VALUE + n

def die():
    os._exit(3)

def size_of(path):
    return os.path.getsize(path)

async def read(fifo):
    import asyncio
    return await asyncio.to_thread(lambda: open(fifo).read()) + str(VALUE)
"""


@contextlib.contextmanager
def project(root, value, **more):
    write_tree(
        root, {"pyproject.toml": "", "pool_work.py": WORK, "pool_helper.py": f"VALUE = {value}\n"} | more
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        try:
            yield importlib.import_module("pool_work")
        finally:
            del sys.modules["pool_work"], sys.modules["pool_helper"]


async def until_gone(pid):
    with contextlib.suppress(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            await asyncio.sleep(0.02)


@pytest.fixture(scope="module")
async def owner():
    async with kt.testing.gateway() as client:
        yield client


@pytest.fixture(scope="module")
async def pool(owner):
    return await kt.pool("shared").to_async(kt.Compute().serving(token_scope=None))


async def test_every_way_to_run_a_function(pool, tmp_path, capsys):
    with project(tmp_path, 3, **{"large.bin": "x" * 5_000_000}) as work:
        scaled = (await kt.Pool.from_name_async("shared")).fn(work.scaled)
        assert await scaled(2) == 6
        assert await scaled(b"ab" * 2_000_000) == b"ab" * 6_000_000
        assert await scaled(await kt.ref_async(5)) == 15
        assert await scaled.map(range(4)) == [0, 3, 6, 9]
        assert await (await scaled.spawn(4)).result() == 12
        assert [each async for each in (await scaled.spawn_map(range(3))).results()] == [0, 3, 6]
        assert [each async for each in pool.fn(work.count)(3)] == [0, 1, 2]
        assert await pool.fn(work.size_of)("large.bin") == 5_000_000
        assert await pool.fn(work.adder(1))() == 4
        with pytest.raises(TypeError, match="unsupported operand"):
            await scaled(None)
        await pool.fn(work.look)()
        assert ") looking\n" in capsys.readouterr().out


async def test_projects_and_versions_stay_apart_and_old_ones_go(pool, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with project(tmp_path / "other", 100, **{"pool_extra.py": ""}) as work:
        other, reading = pool.fn(work.look), await pool.fn(work.read).spawn(str(fifo))
        value, first_pid, has_extra = await other()
        assert (value, has_extra) == (100, True)
        assert (await pool.fn(work.look)())[1] == first_pid
    with project(tmp_path / "edited", 0) as work:
        for version in range(5):
            (tmp_path / "edited/pool_helper.py").write_text(f"VALUE = {version}\n")
            value, _, has_extra = await pool.fn(work.look)()
            assert (value, has_extra) == (version, False)
    await until_gone(first_pid)
    assert (await other())[0] == 100
    await asyncio.to_thread(Path.write_text, fifo, "still ")
    assert await reading.result() == "still 100"


async def test_a_crash_or_broken_code_fails_only_its_own_calls(pool, tmp_path):
    with project(tmp_path, 1) as work:
        look = pool.fn(work.look)
        before = await look()
        with pytest.raises(kt.WorkerCrashed, match="exited with code 3"):
            await pool.fn(work.die)()
        (tmp_path / "pool_helper.py").write_text("VALUE = 1 / 0\n")
        with pytest.raises(kt.StartupError, match="ZeroDivisionError"):
            await pool.fn(work.scaled)(1)
        assert await look() == before


async def test_stored_work_keeps_its_code_after_its_client_and_nothing_else_does(pool, owner, tmp_path):
    with project(tmp_path, 7) as work:
        async with kt.AsyncClient() as brief:
            theirs = await kt.Pool.from_name_async("shared", client=brief)
            job = await theirs.fn(work.scaled).spawn(None)
        with pytest.raises(TypeError):
            await (job := await owner.job(job.id)).result()
        await pool.to_async(pool.compute)  # so that no process has the code
        await job.retry()
        with pytest.raises(TypeError, match="unsupported operand"):
            await job.result()
        await (look := pool.fn(work.look))()
        id = look._service.snapshot.name.id
        del look
        snapshots._latest.clear()
        gc.collect()
        with pytest.raises(kt.DataLost):
            while True:
                await owner._operate("data.open", {"id": id})
                await asyncio.sleep(0.02)


async def test_code_that_the_store_has_lost_is_sent_again_or_taken_from_another_caller(pool, owner, tmp_path):
    with project(tmp_path, 11) as work:
        async with kt.AsyncClient() as sleeper:
            theirs = await kt.Pool.from_name_async("shared", client=sleeper)
            lost = [theirs.fn(work.scaled), theirs.fn(work.look)]
            for function in lost:
                await function._resolve()
                await owner._operate("data.delete", {"id": function._service.snapshot.name.id})
            with pytest.raises(kt.DataLost, match="sends it again"):
                await lost[0](1)
            assert await theirs.fn(work.scaled)(1) == await lost[0](1) == 11

            await (ours := pool.fn(work.look))._resolve()
            _, seen = await asyncio.gather(lost[1](), ours(), return_exceptions=True)
            assert seen[0] == 11


async def test_dropping_code_does_not_wake_its_closed_client(pool, monkeypatch):
    async with kt.AsyncClient() as brief:
        await (function := (await kt.Pool.from_name_async("shared", client=brief)).fn(abs))._resolve()
        lease = leases.owner_for(brief, brief.namespace)
    monkeypatch.setattr(brief, "_session", lambda *_, **__: pytest.fail("which could start a gateway"))
    await leases.delete_early(lease, function._service.snapshot.name.id)


async def test_mounts_hide_what_a_project_has_there(owner, tmp_path):
    await kt.put_async("weights", write_tree(tmp_path / "key", {"w": "four"}), contents=True)
    mounts = {"model": "weights", "data/train": "weights", "one": "weights/w"}
    mounted = await kt.pool("mounted").to_async(kt.Compute(mounts=mounts))
    own = dict.fromkeys(["model/w", "model/hidden", "data/own", "one"], "1")
    with project(tmp_path / "project", 1, **own) as work:
        size_of = mounted.fn(work.size_of)
        assert await size_of.map(["model/w", "data/train/w", "one", "data/own"]) == [4, 4, 4, 1]
        with pytest.raises(FileNotFoundError):
            await size_of("model/hidden")
    await mounted.teardown()


async def test_a_token_that_may_only_call_can_neither_run_nor_read_code(pool, owner, tmp_path):
    token = await owner._operate("tokens.create", {"name": "caller", "scope": "call"})
    with project(tmp_path, 1) as work:
        scaled = pool.fn(work.scaled)
        job, batch = await scaled.spawn(1), await scaled.spawn_map([1], name="theirs")
        async with kt.AsyncClient(owner._public_url, token=token) as caller:
            theirs = (await kt.Pool.from_name_async("shared", client=caller)).fn(work.scaled)
            for attempt in theirs(1), theirs.spawn(1), theirs.spawn_map([1]):
                with pytest.raises(kt.AuthError, match="scope deploy"):
                    await attempt
            options = {"code": str(scaled._service.snapshot.name)}
            opening = {"name": "later-a-pool", "batch": "b", "method": "", "settings": {"options": options}}
            with pytest.raises(kt.AuthError, match="scope deploy"):
                await caller._operate("batches.open", opening)
            told = [await caller._operate("jobs.get", {"id": job.id})]
            told.append(await caller._operate("batches.get", {"batch": batch.name}))
            assert scaled._service.snapshot.name.id not in repr(told)
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}) as http:
        assert (await http.post(pool.endpoint(), json={})).status_code == 403


async def test_logging_config_filters_the_lines_of_calls(pool, tmp_path, capsys):
    shown = kt.LoggingConfig(level="warning", include_name=False)
    quiet = await kt.pool("quiet").to_async(kt.Compute(logging_config=shown), verbosity="error")
    await quiet.fn(print)("plain\nWARNING: shown")
    assert capsys.readouterr().out == "WARNING: shown\n"


async def test_a_services_file_and_kt(pool, tmp_path):
    write_tree(
        tmp_path, {"services.yaml": "services:\n  filed: {pool: true}\n", "f.py": "def f(x): return -x"}
    )
    command = Kt(tmp_path)
    await asyncio.to_thread(command, "deploy", "services.yaml")
    assert (await asyncio.to_thread(command, "call", "filed.f.py:f", "2")).stdout == "-2\n"

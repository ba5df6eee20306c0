import contextlib
import itertools
import shutil
import sqlite3
from pathlib import Path

import pytest

from aiokt.wire.host.home import write_document
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store import job_tables, move_source
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.log_runs import LogKey
from aiokt_gateway.store.move import move_rows
from aiokt_gateway.store.stores import open_jobs
from support.stored_logs import KEY as LOG
from support.stored_logs import history_of, kept, log_store, run_of

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

KEY = ServiceKey("default", "work")
SAMPLES = Path(__file__).parents[2] / "formats/samples"
EPOCH = 2**50  # later than the clock


async def move(data, shared):
    await move_rows(data, shared.shared, (said := []).append)
    return "\n".join(said)


async def live(settings, prefix=""):
    """Leaves jobs in every state, and logs."""
    async with contextlib.aclosing(open_jobs(settings)) as store, log_store(settings) as logs:
        names = [prefix + name for name in ("done", "retried", "running", "queued\0", "last")]
        done, retried, running, *_ = [await store.add(KEY, n, "m", JobSettings(), n.encode()) for n in names]
        for job in done, retried, running:
            await store.start(job, f"key-{job.id}", {"pod": "life"})
            await store.add_output(job, "stream", 3, [job.id])
        await store.end(done, "succeeded", b"result")
        await store.requeue(retried, f"key-{retried.id}", delay=None, ran=True)
        for source in "abc":
            logs.append(LOG, 1.0, run_of(prefix + source, 1, 2))
            await logs.write()


async def everything(settings, key=KEY, log=LOG):
    async with (
        contextlib.aclosing(open_jobs(settings)) as store,
        log_store(settings, clock=lambda: 0.0) as logs,
    ):
        found = await store.newest("default", None, 100)
        return (
            found,
            [(await store.output(job, 0), await store.output_seen(job, "stream")) for job in found],
            await store.page("default", None),
            await store.upcoming(key, 100, {}),
            await store.running(),
            (await history_of(logs, log)).snapshot,
            await kept(logs, log),
        )


def files(data):
    return {
        path.name: path.read_bytes() for path in data.iterdir() if path.is_file() and "-shm" not in path.name
    }


async def test_all_is_moved_and_goes_on_from_there(embedded, shared, connection, monkeypatch):
    await live(embedded)
    write_document(embedded.data / "epoch.json", {"epoch": EPOCH})
    expected, before = await everything(embedded), files(embedded.data)
    assert "Moved 5 jobs" in await move(embedded.data, shared)
    assert (await everything(shared), files(embedded.data)) == (expected, before)
    assert await connection.fetchval("SELECT min(epoch) FROM shards") > EPOCH

    await connection.execute("UPDATE shards SET epoch = epoch + 1")
    await live(shared, "later-")
    later, epochs = await everything(shared), await connection.fetch("SELECT * FROM shards")
    assert later[0][5:] == expected[0] and later[-1][:6] == expected[-1] and len(later[-1]) == 12
    assert later[1][2][0][1] > expected[1][2][0][1]  # the places of output
    assert "moved already" in await move(embedded.data, shared)
    assert (await everything(shared), await connection.fetch("SELECT * FROM shards")) == (later, epochs)

    monkeypatch.setattr(job_tables, "KEPT_BYTES", 0)
    async with contextlib.aclosing(open_jobs(shared)) as store:
        await store.forget_old(store.clock())
    assert tuple(await connection.fetchrow("SELECT sum(unfinished), sum(bytes) FROM queues")) == (8, 0)


async def test_a_move_that_is_interrupted_after_every_batch_ends_the_same(embedded, shared, monkeypatch):
    await live(embedded)
    monkeypatch.setattr(move_source, "_BATCH_ROWS", 2)
    calls, batch = itertools.count(1), move_source.MoveSource.batch

    async def every_second_batch(*arguments):
        if next(calls) % 2 == 0:
            raise InterruptedError
        return await batch(*arguments)

    monkeypatch.setattr(move_source.MoveSource, "batch", every_second_batch)
    for _ in range(12 + len(move_source.TABLES)):
        with pytest.raises(StoreError):
            await move(embedded.data, shared)
    assert "Moved 5 jobs" in await move(embedded.data, shared)
    assert await everything(shared) == await everything(embedded)


async def test_if_the_lone_gateway_ran_again_all_is_moved_anew_unless_others_have_run(
    embedded, shared, connection
):
    for prefix in "ab":
        await live(embedded, prefix)
        await move(embedded.data, shared)
        assert await everything(shared) == await everything(embedded)
    write_document(embedded.data / "epoch.json", {"epoch": EPOCH})
    await move(embedded.data, shared)
    assert await connection.fetchval("SELECT min(epoch) FROM shards") > EPOCH
    await connection.execute("UPDATE shards SET epoch = epoch + 1 WHERE number = 0")
    await live(embedded, "c")
    with pytest.raises(StoreError, match="gateways have used it since an earlier move"):
        await move(embedded.data, shared)


@pytest.mark.parametrize("how", ["begun there", "moved there"])
async def test_another_installation_is_refused_and_left_alone(embedded, shared, tmp_path, how):
    await live(embedded)
    if how == "begun there":
        await live(shared)
    else:
        await live(GatewaySettings(tmp_path / "other"))
        await move(tmp_path / "other", shared)
    before = await everything(shared)
    with pytest.raises(StoreError, match="another installation"):
        await move(embedded.data, shared)
    assert await everything(shared) == before


async def test_what_a_killed_gateway_left_in_its_journal_is_moved(embedded, shared, tmp_path_factory):
    async with contextlib.aclosing(open_jobs(embedded)) as store:
        job = await store.add(KEY, "a", "", JobSettings(), b"")
        left = shutil.copytree(embedded.data, tmp_path_factory.mktemp("left") / "data ?#%")
    before = files(left)
    await move(left, shared)
    assert ((await everything(shared))[0], files(left)) == ([job], before)


async def test_the_files_of_earlier_releases_are_moved(embedded, shared):
    shutil.copy(SAMPLES / "1/home/local/data/jobs.sqlite", embedded.data)
    shutil.copy(SAMPLES / "2/logs.sqlite", embedded.data)
    await move(embedded.data, shared)
    names = ServiceKey("default", "greeter"), LogKey("default", "greeter", "output")
    assert all(moved := await everything(shared, *names)) and moved == await everything(embedded, *names)


async def test_damaged_logs_are_left_out_and_what_else_cannot_be_read_is_refused(embedded, shared):
    with pytest.raises(StoreError, match="no directory"):
        await move(embedded.data / "absent", shared)
    assert "Moved 0 jobs" in await move(embedded.data, shared)
    await live(embedded)
    path = embedded.data / "logs.sqlite"
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))
    said = await move(embedded.data, shared)
    assert "logs are left out" in said and "Moved 5 jobs" in said
    with contextlib.closing(sqlite3.connect(embedded.data / "jobs.sqlite")) as later:
        later.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="a later release wrote it"):
        await move(embedded.data, shared)

import contextlib
import random
import shutil
import types

import pytest

import aiokt as kt
from aiokt.wire.codecs import plain
from aiokt.wire.schema.batches import BatchSettings
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import batch_tables, batches, job_tables
from aiokt_gateway.store.batches import TORN_DOWN, Advance, InputRun, ItemOutcome
from aiokt_gateway.store.database import Fence, StoreError, Superseded
from aiokt_gateway.store.move import move_rows
from aiokt_gateway.store.stores import batches_beside, open_jobs

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "work")


@contextlib.asynccontextmanager
async def opened(settings):
    async with contextlib.aclosing(open_jobs(settings, lambda: 1000.0)) as jobs:
        yield batches_beside(jobs, settings)


@pytest.fixture
async def store(settings):
    async with opened(settings) as store:
        yield store


def add(store, batch, first, count, last=False):
    run = InputRun(first, plain.pack([b"%d" % item for item in range(first, first + count)]))
    return store.add_inputs(KEY, batch.id, run, count, last=last)


async def filled(store, count, name="batch"):
    batch = await store.open(KEY, 1.0, name, "", BatchSettings())
    return (await add(store, batch, 0, count, last=True))[0]


def finish(store, batch, items, failing=(), retaken=None):
    outcomes = [ItemOutcome(item, item in failing, b"%d" % item) for item in items]
    return store.advance(batch, Advance(outcomes, b"checkpoint", retaken))


async def read(store, batch, ordered):
    place, outcomes = 0, []
    while (page := (await store.page(KEY, batch.id, place, ordered=ordered))[1]).place != place:
        place = page.place
        outcomes += page.outcomes
    assert all(data == b"%d" % item for item, _, data in outcomes)
    return [item for item, *_ in outcomes]


async def test_failures_are_read_a_page_at_a_time_and_not_once_they_are_retried(store):
    batch = await filled(store, 40)
    for first in range(0, 40, 10):
        batch = await finish(store, batch, range(first, first + 10), failing=range(0, 40, 2))
    for skip, limit in (0, 50), (0, 3), (3, 9), (5, 5), (19, 5), (20, 5):
        expected = [(item, b"%d" % item) for item in range(0, 40, 2)][skip : skip + limit]
        assert await store.failures(batch, skip, limit) == expected
    assert await store.failures(await store.retry(KEY, batch.id, 1.0, batch.steps), 0, 50) == []


async def rows(store):
    counts = (f"(SELECT count(*) FROM {table})" for table in ("batches", "batch_inputs", "batch_outcomes"))
    query = f"SELECT {', '.join(counts)}"
    return tuple((await store._database.run(lambda db: db.fetch(query)))[0])


async def test_every_write_may_be_repeated(store):
    batch = await store.open(KEY, 1.0, "a\0", "", BatchSettings())
    assert (await store.open(KEY, 1.0, "a\0", "", BatchSettings(retries=2))).id == batch.id
    taken = [(await add(store, batch, *run))[1] for run in [(0, 3), (0, 3), (4, 1), (3, 1, True), (4, 1)]]
    assert taken == [True, False, False, True, False]
    assert [(await store.inputs(batch, item)).first for item in range(4)] == [0, 0, 0, 3]

    after, again = [await finish(store, batch, [0, 1], failing=[1]) for _ in range(2)]
    assert after == again and (after.succeeded, after.failed, after.settings.retries) == (1, 1, 2)
    retried = await store.retry(KEY, batch.id, 1.0, after.steps)
    step, items = await store.to_retry(retried)
    assert (items, retried.failed, await read(store, batch, False)) == ([1], 0, [0])
    await finish(store, retried, [1, 2, 3], failing=[1], retaken=step)
    ended = await store.retry(KEY, batch.id, 1.0, after.steps)
    assert (ended.failed, await store.to_retry(ended), await store.busy()) == (1, (None, []), [])


async def test_pages_give_each_outcome_once_and_in_order_stop_at_a_gap(store, monkeypatch):
    for name, size in ("_BLOCK", 16), ("_PAGE_BYTES", 3000), ("_BLOCK_BYTES", 20), ("RUN_BYTES", 6):
        monkeypatch.setattr(batch_tables, name, size)
    batch, items = await filled(store, 50), [item for item in range(50) if item != 42]
    shuffled = random.Random(0).sample(items, len(items))
    for start in range(0, len(items), 10):
        batch = await finish(store, batch, shuffled[start : start + 10], failing=range(0, 50, 7))
    assert (await read(store, batch, True), sorted(await read(store, batch, False))) == (items[:42], items)
    await store.stop(KEY, batch.id, "cancelled")
    assert (await finish(store, batch, [42])).unfinished == 1
    assert await read(store, batch, True) == items


async def test_to_open_it_again_undoes_a_teardown_but_no_cancel(store):
    for how, then in (TORN_DOWN, None), ("cancelled", "cancelled"):
        batch = await filled(store, 1, how)
        await store.stop(KEY, batch.id, how)
        assert (await store.open(KEY, 2.0, how, "", BatchSettings())).stopped == then
        assert (await store.stop(KEY, batch.id, TORN_DOWN, unless_of=2.0)).stopped == then
    assert [batch.name for batch in await store.unfinished(KEY)] == [TORN_DOWN]


async def test_a_deleted_or_old_batch_leaves_no_row_and_a_busy_one_stays(store, monkeypatch):
    monkeypatch.setattr(batch_tables, "_ROWS_AT_A_TIME", 1)
    monkeypatch.setattr(batches, "UNFINISHED_LIMIT", 3)
    deleted, old, _ = [await filled(store, 2, name) for name in "abc"]
    with pytest.raises(kt.LimitExceeded, match="3 unfinished batches"):
        await filled(store, 1)
    for batch in deleted, old:
        await finish(store, batch, [0, 1], failing=[1])
    await store.delete(KEY, deleted.id)
    with pytest.raises(kt.JobNotFound):
        await store.page(KEY, deleted.id, 0, ordered=True)
    await store.forget_old(store.clock())
    assert await rows(store) == (2, 2, 2)
    store.clock = lambda: 1001.0 + job_tables.KEPT_FOR
    await store.forget_old(store.clock())
    assert (await rows(store), [each.name for each in await store.newest("default", None, 9)]) == (
        (1, 1, 0),
        ["c"],
    )


async def test_batches_leave_the_last_of_the_disk_and_use_what_a_deleted_one_has_freed(embedded, monkeypatch):
    async with opened(embedded) as store:
        large, batch = await filled(store, 50_000, "large"), await filled(store, 1)
        disk = types.SimpleNamespace(total=2**40, free=batch_tables.RESERVE - 100_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
        for write in filled(store, 1, "another"), finish(store, batch, [0]):
            with pytest.raises(StoreError, match=r"nearly full.*kt batches delete"):
                await write
        await store.delete(KEY, large.id)
        await store.remove_deleted()
        assert (await finish(store, batch, [0])).succeeded == 1


@pytest.mark.shared
async def test_a_batch_is_moved_whole_and_only_its_owner_goes_on_with_it(embedded, shared, connection):
    async with opened(embedded) as store:
        batch = await finish(store, await filled(store, 3), [2, 0])
    await move_rows(embedded.data, shared.shared, print)
    epoch = await connection.fetchval("SELECT min(epoch) FROM shards")
    async with opened(shared) as store:
        assert (await store.busy(), await store.checkpoint(batch)) == ([batch], b"checkpoint")
        with pytest.raises(Superseded):
            await finish(store.fenced(Fence(shard_of(*KEY), epoch - 1)), batch, [1])
        await finish(store.fenced(Fence(shard_of(*KEY), epoch)), batch, [1])
        assert await read(store, batch, True) == [0, 1, 2]
        assert (await filled(store, 1, "later")).number > batch.number

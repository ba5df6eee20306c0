"""What only the shared database does: fences, several stores at once, and outages."""

import asyncio
import contextlib
import dataclasses
import random
from functools import partial
from urllib.parse import urlsplit

import asyncpg
import pytest

import aiokt as kt
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import job_tables, log_tables
from aiokt_gateway.store.database import BEGINNING_AGAIN, WRITING_LOGS, StoreError, Superseded
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.postgres import lock_call
from aiokt_gateway.store.postgres_database import PostgresDatabase
from aiokt_gateway.store.schedules import Plan, StoredSchedule
from aiokt_gateway.store.stores import open_jobs
from support.faults.proxy import Proxy
from support.stored_logs import KEY as LOG
from support.stored_logs import history_of, kept, log_store, run_of, texts

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

KEY, OTHER = ServiceKey("default", "work"), ServiceKey("default", "other")
TAKE_OVER = f"UPDATE shards SET epoch = epoch + 1 WHERE number = {shard_of(*KEY)}"


def add(store, job_id, key=KEY, **settings):
    return store.add(key, job_id, "", JobSettings(**settings), job_id.encode())


def owner(store, key=KEY, epoch=0):
    return store.fenced(shard_of(*key), epoch)


@pytest.fixture
async def store(shared):
    async with contextlib.aclosing(open_jobs(shared)) as store:
        yield store


@pytest.fixture
async def proxy(shared):
    server = urlsplit(shared.shared.database_url)
    async with Proxy(server.port or 5432) as proxy:
        proxy.host = server.hostname
        netloc = f"{server.netloc.rpartition('@')[0]}@127.0.0.1:{proxy.port}"
        url = server._replace(netloc=netloc, query="sslmode=disable").geturl()
        proxy.settings = dataclasses.replace(
            shared, shared=dataclasses.replace(shared.shared, database_url=url)
        )
        yield proxy


@pytest.fixture
async def distant(proxy):
    """Another gateway's store, behind the proxy."""
    async with contextlib.aclosing(open_jobs(proxy.settings)) as store:
        await store.running()
        yield store


async def test_a_superseded_owner_changes_nothing_and_fails_no_other_write(store, connection):
    former, neighbour = owner(store), owner(store, OTHER)
    running, queued = await add(former, "running"), await add(former, "queued", timeout=-1.0)
    await former.start(running, "x", {})
    schedule = await former.schedules.put(StoredSchedule(KEY, ScheduleSpec("s", "* * * * *", ""), 60.0, 0.0))
    before = await store.page("default", None)
    await connection.execute(TAKE_OVER)
    *refused, accepted = await asyncio.gather(
        add(former, "new"),
        former.start(queued, "y", {}),
        former.requeue(running, "x", delay=0, ran=True),
        former.end(running, "succeeded", b""),
        former.cancel_all(KEY, b""),
        former.add_output(running, "x", 1, ["text"]),
        former.fail_overdue(b"", [KEY]),
        former.schedules.carry_out(schedule, Plan([60.0], 120.0, 61.0)),
        add(neighbour, "theirs", OTHER),
        return_exceptions=True,
    )
    assert [type(error) for error in refused] == [Superseded] * 8
    assert await former.page("default", accepted.number) == before
    with former.watching("default", [running.id]) as watch:
        await watch.changes()
        assert await owner(store, epoch=1).end(running, "succeeded", b"") and watch.changed


async def test_a_takeover_waits_for_a_write_but_not_for_ever_if_its_gateway_is_frozen(
    store, distant, proxy, connection
):
    frozen = proxy.lose("up", b"COMMIT")
    writing = asyncio.ensure_future(add(owner(distant), "late"))
    await frozen.wait()
    await connection.execute("SET lock_timeout = 50; UPDATE shards SET owner = NULL")
    with pytest.raises(asyncpg.LockNotAvailableError):
        await connection.execute(TAKE_OVER)
    await connection.execute("RESET lock_timeout; SET statement_timeout = '60s'")
    await connection.execute(TAKE_OVER)
    with pytest.raises(StoreError):
        await writing
    await add(owner(store, epoch=1), "next")
    assert [job.id for job in await distant.newest("default", None, 10)] == ["next"]


async def test_a_write_that_waits_for_a_takeover_is_superseded_by_it(store, connection):
    await store.running()
    async with connection.transaction():
        await connection.execute(TAKE_OVER)
        writing = asyncio.ensure_future(add(owner(store), "late"))
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        while not await connection.fetchval(waiting):
            pass
    with pytest.raises(Superseded):
        await writing


async def test_ids_and_the_queue_limit_are_exact_over_two_stores(store, distant, monkeypatch):
    monkeypatch.setattr(job_tables, "QUEUE_LIMIT", 60)
    names = [str(number) for number in range(50)]
    await store.running()
    # In opposite orders and for different services, so that each commit waits for the other.
    found = await asyncio.gather(
        *(add(store, n) for n in names), *(add(distant, n, OTHER) for n in names[::-1])
    )
    assert found[:50] == found[:49:-1]
    third = ServiceKey("default", "third")
    adding = [
        add(each, f"{side}{name}", third) for name in names for side, each in (("a", store), ("b", distant))
    ]
    outcomes = await asyncio.gather(*adding, return_exceptions=True)
    assert [type(each) for each in outcomes].count(kt.LimitExceeded) == 40
    assert (await store.upcoming(third, 0, {}))[1] == 60


async def test_two_commits_that_waited_for_each_other_take_turns(shared, connection):
    await connection.execute("CREATE TABLE pair (id bigint PRIMARY KEY, writer bigint)")
    await connection.execute("INSERT INTO pair VALUES (0, NULL), (1, NULL)")
    both_hold_one, tries = asyncio.Barrier(2), []

    async def write_both(writer, db):
        tries.append(writer)
        await db.fetch("UPDATE pair SET writer = ? WHERE id = ?", writer, writer)
        if tries.count(writer) == 1:
            await both_hold_one.wait()
        else:
            alone = "SELECT count(*) FROM pg_locks WHERE granted AND objid = ? AND pid = pg_backend_pid()"
            assert (await db.fetch(alone, BEGINNING_AGAIN))[0][0] == 1
        await db.fetch("UPDATE pair SET writer = ? WHERE id = ?", writer, 1 - writer)

    url = shared.shared.database_url
    async with (
        contextlib.aclosing(PostgresDatabase(url)) as a,
        contextlib.aclosing(PostgresDatabase(url)) as b,
    ):
        await asyncio.gather(a.run(partial(write_both, 0), [0]), b.run(partial(write_both, 1), [1]))
    assert len(tries) > 2 and await connection.fetchval("SELECT count(DISTINCT writer) FROM pair") == 1


async def test_totals_stay_right_while_two_stores_do_everything_at_once(
    store, distant, connection, monkeypatch
):
    monkeypatch.setattr(job_tables, "KEPT_BYTES", 100_000)
    keys = [ServiceKey(namespace, f"service-{n}") for namespace in ("a", "b") for n in range(4)]

    async def work(seed):
        chance = random.Random(seed)
        for number in range(8):
            key = chance.choice(keys)
            job = await add(chance.choice([store, distant]), f"{seed}-{number}", key)
            await chance.choice([store, distant]).start(job, "x", {})
            await chance.choice([store, distant]).add_output(job, "x", 1, [bytes(chance.randrange(1000))])
            if number < 7:
                await chance.choice([store, distant]).end(job, "succeeded", bytes(chance.randrange(1000)))
            if chance.random() < 0.1:
                await chance.choice([store, distant]).cancel_all(key, b"cancelled")
            await chance.choice([store, distant]).forget_old(store.clock())

    await asyncio.gather(*map(work, range(20)))
    await store.forget_old(store.clock())
    counted = await connection.fetchrow("SELECT sum(unfinished), sum(bytes) FROM queues")
    real = await connection.fetchrow(
        "SELECT count(*) - count(ended), sum(512 + 2 * length(id) + length(settings) + length(data) + "
        "coalesce((SELECT length(data) FROM arguments WHERE job = number), 0) + "
        "(SELECT sum(length(data)) FROM output WHERE job = jobs.number)) FILTER (WHERE ended IS NOT NULL) "
        "FROM jobs JOIN payloads ON job = number"
    )
    assert tuple(counted) == tuple(real) and 90_000 < real[1] <= 100_000


@pytest.mark.parametrize("outage", ["away", "frozen"])
async def test_an_outage_is_named_and_passes(distant, proxy, monkeypatch, outage):
    await add(distant, "before")
    with monkeypatch.context() as patch, proxy.stalled() if outage == "frozen" else contextlib.nullcontext():
        patch.setattr("aiokt_gateway.store.postgres.ANSWER_TIMEOUT", 0.3)
        if outage == "away":
            proxy.refuse()
        for _ in range(2):  # on the connection that was open, and on a new one
            for error in await asyncio.gather(
                add(distant, "during"), distant.running(), return_exceptions=True
            ):
                assert isinstance(error, StoreError) and f"PostgreSQL at 127.0.0.1:{proxy.port}: " in str(
                    error
                )
    if outage == "away":
        await proxy.listen()
    await add(distant, "after")
    assert [job.id for job in await distant.newest("default", None, 10)] == ["after", "before"]


async def test_a_connection_that_was_lost_before_a_commit_fails_nothing(distant, proxy):
    lost = proxy.lose("up", b"INSERT INTO payloads")
    adding = asyncio.ensure_future(add(distant, "a"))
    await lost.wait()
    proxy.cut()
    assert await distant.upcoming(KEY, 10, {}) == ([await adding], 1, None)


async def test_writes_whose_commits_went_unanswered_are_repeated_and_watchers_hear(store, distant, proxy):
    async def unanswered(write):
        lost = proxy.lose("down", b"COMMIT")
        writing = asyncio.ensure_future(write)
        await lost.wait()
        proxy.cut()
        with pytest.raises(StoreError):
            await writing

    await unanswered(add(distant, "a"))
    job = await store.get("default", "a")
    assert job == await add(distant, "a")
    await unanswered(distant.start(job, "x", {}))
    assert await distant.start(job, "x", {}) == b"a"
    await unanswered(distant.add_output(job, "x", 1, ["once"]))
    await distant.add_output(job, "x", 1, ["once"])
    with distant.watching("default", [job.id]) as watch:
        await watch.changes()
        await unanswered(distant.end(job, "cancelled", b""))
        assert not watch.changed
        await distant.forget_old(distant.clock())  # as a gateway does every second
        assert watch.changed
    assert ((await store.get("default", "a")).attempts, (await store.output(job, 0))[0]) == (1, ["once"])


async def test_logs_wait_out_an_outage_and_are_stored_once(proxy, shared):
    async with log_store(proxy.settings) as logs, log_store(shared) as others:
        await logs.write()
        logs.append(LOG, 1.0, run_of("a", 1, 1))
        lost = proxy.lose("down", b"COMMIT")
        writing = asyncio.ensure_future(logs.write())
        await lost.wait()
        proxy.refuse()
        await writing
        logs.append(LOG, 1.0, run_of("a", 2, 2))
        *lines, note = await kept(logs)
        assert lines == ["a1", "a2"] and "PostgreSQL" in note
        await proxy.listen()
        await logs.write()
        snapshot = (await history_of(others)).snapshot
        assert [run.last async for _, runs in others.read(snapshot) for run in runs] == [1, 2]


async def test_a_reader_misses_no_line_that_two_gateways_write_at_once(shared):
    async def write(logs, source):
        for number in range(1, 31):
            for each in source, "resent":
                logs.append(LOG, 1.0, run_of(each, number, number))
            await logs.write()

    async with log_store(shared) as one, log_store(shared) as other, log_store(shared) as reader:
        writing, read, start = asyncio.gather(write(one, "a"), write(other, "b")), [], 0
        while True:
            ended = writing.done()
            async for place, runs in reader.read((await history_of(reader)).snapshot, start):
                read, start = read + [(run.source, run.last) for run in runs], place + 1
            if ended:
                break
        await writing
    assert sorted(read) == [(source, n) for source in ("a", "b", "resent") for n in range(1, 31)]


async def test_logs_keep_one_size_limit_over_two_gateways(shared, connection, monkeypatch):
    monkeypatch.setattr(log_tables, "KEPT_BYTES", 500_000)

    async def flood(source):
        async with log_store(shared) as logs:
            for number in range(1, 21):
                logs.append(LOG._replace(service=source), 1.0, run_of(source, number, number, padding=50_000))
                await logs.write()
            return await texts((await history_of(logs, LOG._replace(service=source))).batches())

    assert [lines[-1] for lines in await asyncio.gather(flood("a"), flood("b"))] == ["a20", "b20"]
    counted, real = await connection.fetchrow("SELECT (SELECT sum(bytes) FROM logs), sum(bytes) FROM chunks")
    assert 400_000 < counted == real <= 500_000


async def test_no_job_waits_for_logs(store, shared, connection):
    async with log_store(shared) as logs:
        async with connection.transaction():
            await connection.execute(
                f"SET idle_in_transaction_session_timeout = 0; SELECT {lock_call(WRITING_LOGS)}"
            )
            logs.append(LOG, 1.0, run_of("a", 1, 1))
            writing = asyncio.ensure_future(logs.write())
            await add(store, "a")
            assert not await connection.fetchval("SELECT count(*) FROM chunks")
        await writing

import asyncio
import contextlib
import sqlite3

import pytest

import aiokt as kt
from aiokt.wire.protocol.frames import TEXT_LIMIT
from aiokt.wire.schema.backup import SavedJob
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import job_backups, job_tables
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.stores import open_jobs

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "work")


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def store(settings, clock):
    async with contextlib.aclosing(open_jobs(settings, clock)) as store:
        yield store


def add(store, job_id, key=KEY, **settings):
    return store.add(key, job_id, "", JobSettings(**settings), job_id.encode())


async def upcoming(store, taken=(), window=10):
    found, unfinished, _ = await store.upcoming(KEY, window, dict(taken))
    return [job.id for job in found], unfinished


async def test_a_job_starts_once_and_ends_once(store):
    job = await add(store, "a")
    assert await asyncio.gather(*(store.start(job, key, {"pod": "life"}) for key in "xy")) == [b"a", None]
    assert [(job.key, job.holders) for job in await store.running()] == [("x", {"pod": "life"})]
    assert [await store.end(job, state, state.encode()) for state in ("cancelled", "failed")] == [True, False]
    await store.requeue(job, "x", delay=0, ran=True)
    assert (await store.outcome(job), await upcoming(store)) == (b"cancelled", ([], 0))


async def test_a_retry_waits_and_a_job_that_never_ran_keeps_its_turn(store, clock):
    retried, unstarted, last = [await add(store, name) for name in "abc"]
    for job in retried, unstarted:
        await store.start(job, "x", {})
    await store.requeue(retried, "x", delay=5, ran=True)
    await store.requeue(unstarted, "x", delay=None, ran=False)
    assert await upcoming(store) == (["b", "c"], 2)
    clock.now += 5
    assert await upcoming(store, {last.number: 0}) == (["b", "a"], 3)
    assert [job.attempts for job in await store.newest("default", None, 10)] == [0, 0, 1]


async def test_namespaces_are_apart(store):
    await add(store, "a")
    await add(store, "a", ServiceKey("other", "work"))
    await store.cancel_all(KEY, b"")
    assert [job.state for job in await store.newest("other", None, 10)] == ["queued"]
    with pytest.raises(kt.JobNotFound):
        await store.get("third", "a")


async def test_a_full_queue_refuses_only_new_jobs(store, monkeypatch):
    monkeypatch.setattr(job_tables, "QUEUE_LIMIT", 2)
    first, _, refused, again = await asyncio.gather(*(add(store, n) for n in "abca"), return_exceptions=True)
    assert isinstance(refused, kt.LimitExceeded)
    assert (again, await upcoming(store)) == (first, (["a", "b"], 2))


async def test_ended_jobs_are_kept_for_seven_days(store, clock):
    await add(store, "waiting")
    await add(store, "late", timeout=1.0)
    clock.now += 2
    await store.fail_overdue(b"", [KEY])
    for days, kept in (6.9, ["late", "waiting"]), (0.2, ["waiting"]):
        clock.now += days * 86400
        await store.forget_old(clock.now)
        assert [job.id for job in await store.newest("default", "work", 10)] == kept


async def test_ended_jobs_share_a_size_and_the_namespace_with_most_makes_room(settings, clock, monkeypatch):
    async def finish(store, job_id, key=KEY):
        clock.now += 1
        job = await add(store, job_id, key)
        await store.end(job, "succeeded", bytes(600_000))
        await store.add_output(job, "stream", 1, [bytes(400_000)])
        await store.forget_old(clock.now)
        return job

    async def kept(store):
        return [job.id for each in ("default", "other") for job in await store.newest(each, None, 10)]

    monkeypatch.setattr(job_tables, "KEPT_BYTES", 3_500_000)
    async with contextlib.aclosing(open_jobs(settings, clock)) as store:
        await store.add(KEY, "waiting", "", JobSettings(), bytes(4_000_000))
        await finish(store, "theirs", ServiceKey("other", "work"))
        first, *_ = [await finish(store, str(number)) for number in range(20)]
        assert await kept(store) == ["19", "18", "waiting", "theirs"]
        await store.add_output(first, "stream", 2, [b"late"])
        with pytest.raises(kt.JobNotFound, match="until later ones fill"):
            await store.outcome(first)
    if settings.shared is None:
        assert (settings.data / "jobs.sqlite").stat().st_size < 9_000_000
    async with contextlib.aclosing(open_jobs(settings, clock)) as store:
        await finish(store, "20")
        assert await kept(store) == ["20", "19", "waiting", "theirs"]


async def test_the_latest_output_is_kept(store):
    job = await add(store, "a")
    for number in range(1, 7):
        await store.add_output(job, "stream", number, [[number, "pod", bytes(1_000_000)]])
    output, end = await store.output(job, 0)
    assert [batch[0] for batch in output] == [3, 4, 5, 6]
    assert (await store.output(job, end), await store.output_seen(job, "stream")) == (([], end), 6)


async def test_a_file_from_a_later_release_is_left_alone(embedded, tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "jobs.sqlite")) as later:
        later.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    async with contextlib.aclosing(open_jobs(embedded)) as store:
        with pytest.raises(StoreError, match="later release"):
            await add(store, "a")
    assert path.read_bytes() == before


async def all_pages(store, namespace, between=None):
    found, before = [], None
    while (page := await store.page(namespace, before))[0]:
        found, before = found + page[0], page[1]
        if between:
            await between()
    return found


async def test_pages_hold_each_earlier_job_of_one_namespace_once_whatever_happens_meanwhile(
    store, monkeypatch
):
    monkeypatch.setattr(job_backups, "_PAGE_JOBS", 2)
    first, *_ = [await add(store, name) for name in "abcde"]
    await add(store, "theirs", ServiceKey("other", "work"))
    later = iter("vwxyz")

    async def traffic():
        await add(store, next(later))
        await store.end(first, "succeeded", b"result")

    found = await all_pages(store, "default", traffic)
    assert [(job.id, job.payload) for job in found] == [*((n, n.encode()) for n in "edcb"), ("a", b"result")]


async def test_restored_jobs_are_older_than_any_other_replace_none_and_never_run(store, clock):
    clock.now = 10 * job_tables.KEPT_FOR
    await add(store, "live")

    def saved(job_id, state, ended):
        return SavedJob(job_id, "work", "", {}, state, 1.0, b"saved", ended=ended)

    page = [
        saved("live", "succeeded", clock.now),
        saved("unfinished", "running", None),
        saved("done", "succeeded", clock.now - 5),
        saved("ancient", "failed", clock.now - job_tables.KEPT_FOR - 1),
    ]
    expected = ["kept", "in doubt", "restored", "expired"]
    assert await store.restore("default", page, b"doubt", dry_run=True) == expected
    assert await store.restore("default", page, b"doubt", dry_run=False) == expected
    assert await store.restore("default", page, b"doubt", dry_run=False) == ["kept"] * 3 + ["expired"]
    found = await all_pages(store, "default")
    assert [(job.id, job.state, job.payload) for job in found] == [
        ("live", "queued", b"live"),
        ("unfinished", "failed", b"doubt"),
        ("done", "succeeded", b"saved"),
    ]
    assert found[-1] == page[2]
    assert (await upcoming(store), await store.running()) == ((["live"], 1), [])
    again = await store.retry(await store.get("default", "unfinished"))
    assert await store.start(again, "x", {}) == b"saved"


async def test_each_write_is_safe_to_repeat(store):
    for key in "xy":
        job = await add(store, "a")
        assert [await store.start(job, key, {}) for _ in range(2)] == [b"a", b"a"]
        for _ in range(2):
            await asyncio.gather(*(store.add_output(job, key, seen, [f"{key}{seen}"]) for seen in (1, 1, 2)))
        for _ in range(2):
            await store.requeue(job, key, delay=None, ran=key == "x")
    assert [await store.end(job, "cancelled", outcome) for outcome in (b"first", b"again")] == [True, True]
    assert await store.start(job, "y", {}) is None
    assert ((await store.get("default", "a")).attempts, await store.outcome(job)) == (1, b"first")
    assert (await store.output(job, 0))[0] == ["x1", "x2", "y1", "y2"]


async def test_work_is_applied_in_the_order_asked(store):
    names = [str(number) for number in range(600)]

    async def add_in_turn(name):
        await add(store, name)

    adding = list(map(add_in_turn, names))
    await asyncio.gather(*adding[:10], store.cancel_all(KEY, b""), *adding[10:])
    found, unfinished, _ = await store.upcoming(KEY, 1000, {})
    assert ([job.id for job in found], unfinished) == (names[10:], 590)


async def test_jobs_keep_their_order_and_their_turn_when_the_clock_steps_back(store, clock):
    await add(store, "a")
    clock.now -= 3600
    await add(store, "b")
    assert await upcoming(store) == (["a", "b"], 2)


async def test_a_window_full_of_low_priorities_holds_up_no_higher_job(store):
    jobs = {
        name: await add(store, name, options={"priority": int(name[1:])}) for name in ("a-5", "b-5", "c-5")
    }
    taken = {jobs[name].number: -5 for name in ("a-5", "b-5")}
    assert await upcoming(store, taken, window=2) == ([], 3)
    jobs |= {name: await add(store, name, options={"priority": int(name[1:])}) for name in ("d0", "e9", "f0")}
    assert await upcoming(store, taken, window=2) == (["e9", "d0"], 6)
    assert await upcoming(store, taken | {jobs["e9"].number: 9}, window=2) == (["d0"], 6)
    assert await upcoming(store, taken, window=6) == (["e9", "d0", "f0", "c-5"], 6)


async def test_a_delayed_job_is_no_load_until_it_is_due_and_its_timeout_counts_from_then(store, clock):
    job = await add(store, "a", delay=3600.0, timeout=60.0)
    assert (job, job.due) == (await store.get("default", "a"), 4600)
    clock.now += 3599
    await store.fail_overdue(b"", [KEY])
    assert await store.upcoming(KEY, 10, {}) == ([], 0, 4600)
    clock.now += 1
    assert await store.upcoming(KEY, 10, {}) == ([job._replace(due=None)], 1, None)


async def test_a_retry_is_a_new_job_with_the_same_arguments_and_is_safe_to_repeat(store, clock):
    job = await add(store, "a", timeout=5.0, delay=1.0, retries=2)
    await store.start(job, "x", {})
    await store.add_output(job, "x", 1, ["line"])
    await store.end(job, "failed", b"failure")
    assert [each.arguments for each in await all_pages(store, "default")] == [b"a"]
    clock.now += 100
    again, repeated = await store.retry(job), await store.retry(job)
    assert (again, again.attempts, again.deadline, again.settings.retries) == (repeated, 0, 1105, 2)
    await store.end(job, "succeeded", b"of the earlier attempt")
    await store.delete(again)  # it has not ended
    assert (await upcoming(store), (await store.output(again, 0))[0]) == ((["a"], 1), [])
    assert await store.start(again, "y", {}) == b"a"
    await store.end(again, "succeeded", b"result")
    assert await store.totals("default", "work") == {"succeeded": 1}
    await store.delete(again)
    assert await store.totals("default", None) == {}
    assert [row[0] for row in await store._fetch("SELECT bytes FROM kept")] == [0]


async def test_any_text_is_kept_as_it_is_and_what_is_no_text_fails_alone(store):
    longest = "".join(chr(0x20000 + number * 7919 % 40_000) for number in range(TEXT_LIMIT))
    names = ["a", "a\0", "a\0b", "a\1\2", "a\1\3", "'; --?$1\\", longest]
    adding = [store.add(KEY, name, name, JobSettings(request_id="\udcff\0"), b"") for name in names]
    *_, refused, _ = await asyncio.gather(
        *adding, store.add(KEY, "\udcff", "", JobSettings(), b""), add(store, "last"), return_exceptions=True
    )
    assert isinstance(refused, UnicodeEncodeError)
    found = [await store.get("default", name) for name in names]
    assert [(job.id, job.method, job.settings.request_id) for job in found] == [
        (n, n, "\udcff\0") for n in names
    ]
    assert await upcoming(store) == ([*names, "last"], 8)
    with pytest.raises(kt.JobNotFound):
        await store.get("default", "a\0c")
    with pytest.raises(OverflowError):
        await store.output(found[0], 2**63)


async def test_only_the_services_named_lose_their_overdue_jobs_and_watchers_hear(store, clock, monkeypatch):
    monkeypatch.setattr(job_tables, "AT_A_TIME", 2)
    other = ServiceKey("default", "other")
    running, *queued = [await add(store, name, timeout=1.0) for name in "abcd"]
    theirs = await add(store, "theirs", other, timeout=1.0)
    await store.start(running, "x", {})
    with store.watching("default", [job.id for job in (running, *queued, theirs)]) as watch:
        await watch.changes()
        clock.now += 2
        await store.fail_overdue(b"late", [KEY])
        assert await watch.changes() == set("bcd")
    assert [await store.outcome(job) for job in queued] == [b"late"] * 3
    assert sorted(await store.busy_services()) == [other, KEY]
    assert [len(await store.running(key.__eq__)) for key in (KEY, other)] == [1, 0]


async def test_large_and_small_payloads_that_share_commits_are_kept_apart(store):
    values = [bytes([number]) * size for number, size in enumerate([0, 5_000_000, 1, 4_000_000, 65_537])]
    added = await asyncio.gather(
        *(store.add(KEY, str(n), "", JobSettings(), v) for n, v in enumerate(values))
    )
    assert await asyncio.gather(*(store.start(job, "x", {}) for job in added)) == values
    await asyncio.gather(
        *(store.end(job, "succeeded", v) for job, v in zip(added, values[::-1], strict=True))
    )
    assert await asyncio.gather(*map(store.outcome, added)) == values[::-1]

import contextlib
import shutil
import sqlite3
import types

import pytest

from aiokt.wire.schema.status import dropped_lines
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import log_tables, logs
from aiokt_gateway.store.log_runs import LogKey
from support.stored_logs import KEY, history_of, kept, log_store, run_of, texts

pytestmark = pytest.mark.anyio

MIB = 1024**2
EVENTS, NEIGHBOUR = KEY._replace(kind="events"), KEY._replace(service="neighbour")
only_embedded = pytest.mark.parametrize("settings", ["embedded"], indirect=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs.sqlite"


@pytest.fixture
def disk(monkeypatch):
    usage = types.SimpleNamespace(total=100 * 1024 * MIB, free=50 * 1024 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage


@pytest.fixture
async def store(settings, disk):
    async with log_store(settings) as store:
        yield store


def numbered(source, first, last):
    return [f"{source}{n}" for n in range(first, last + 1)]


async def flood(store, key, count, *, writing=True):
    """Lines of 64 KiB."""
    for n in range(1, count + 1):
        store.append(key, 1.0, run_of("f", n, n, padding=65536))
        if writing:
            await store.write()


async def assert_only_its_latest(store, key, count, at_most):
    marker, *rest = await kept(store, key)
    assert 0 < len(rest) <= at_most and marker == dropped_lines(count - len(rest))
    assert rest == numbered("f", count - len(rest) + 1, count)


async def test_lines_that_are_sent_again_are_read_and_stored_once(settings, disk):
    async with log_store(settings) as store:
        store.append(KEY, 1.0, run_of("a", 1, 3))
    async with log_store(settings) as store:
        for run in run_of("a", 1, 3), run_of("b", 1, 1), run_of("a", 4, 5), run_of("a", 4, 5):
            store.append(KEY, 1.0, run)
        assert await kept(store) == ["a1", "a2", "a3", "b1", "a4", "a5"]
        await store.write()
        snapshot = (await history_of(store)).snapshot
        stored = [run[1:4] async for _, runs in store.read(snapshot) for run in runs]
        assert stored == [("a", 1, 3), ("b", 1, 1), ("a", 4, 5)] and not snapshot.waiting


@pytest.mark.parametrize("written", [True, False])
async def test_searches_are_exact_and_keep_to_their_service(store, written):
    store.append(KEY, 1.0, run_of("a", 1, 1, at=10.0, request_id="id-1"))
    store.append(KEY, 2.0, run_of("b", 1, 1, at=20.0, request_id="id-10"))
    store.append(KEY, 2.0, run_of("c", 1, 2, at=30.0, request_id="b1"))
    store.append(KEY._replace(namespace="other"), 3.0, run_of("d", 1, 1, at=30.0, request_id="id-1"))
    if written:
        await store.write()
    assert await kept(store, request_id="id-1") == ["a1"]
    assert await kept(store, request_id="b1") == ["c1", "c2"]  # and not the line that says so
    assert await kept(store, request_id="id-") == await kept(store, request_id="ID-1") == []
    assert await kept(store, since=20.0) == await kept(store, created=2.0) == ["b1", "c1", "c2"]
    assert await kept(store, replica="pod-b") == ["b1"]
    assert await store.latest(ServiceKey("default", "model")) == 2.0
    assert await store.latest(ServiceKey("default", "absent")) is None


async def test_lines_expire_and_at_last_so_does_their_name(settings, disk):
    now = [0.0]
    async with log_store(settings, clock=lambda: now[0]) as store:
        for now[0], source in (0.0, "a"), (100.0, "b"), (log_tables.KEPT_FOR + 1, "c"):
            store.append(KEY, 1.0, run_of(source, 1, 1))
            await store.write()
        assert await kept(store) == ["b1", "c1"]
        now[0] += log_tables.KEPT_FOR + 1
        await store.write()
        assert await store.latest(ServiceKey("default", "model")) is None


async def test_the_audit_log_does_not_expire(settings, disk):
    now, audit = [0.0], LogKey("default", "", "audit")
    async with log_store(settings, clock=lambda: now[0]) as store:
        for key in KEY, audit:
            store.append(key, 0.0, run_of("a", 1, 1))
        for now[0] in 0.0, 100 * log_tables.KEPT_FOR:
            await store.write()
        assert (await kept(store), await kept(store, audit)) == ([], ["a1"])


async def test_a_log_keeps_only_its_latest_sources(store, monkeypatch):
    monkeypatch.setattr(log_tables, "KEPT_SOURCES", 2)
    monkeypatch.setattr(logs, "_TIDY_EVERY", 0)
    for source in "abc":
        store.append(KEY, 1.0, run_of(source, 1, 1))
        await store.write()
    assert await kept(store) == ["b1", "c1"]


@pytest.mark.parametrize("limit", ["LOG_BYTES", "KEPT_BYTES", "WAITING_BYTES"])
async def test_a_flood_loses_its_own_oldest_lines_and_they_are_counted(store, monkeypatch, limit):
    monkeypatch.setattr(logs if limit == "WAITING_BYTES" else log_tables, limit, 2 * MIB)
    for key in EVENTS, NEIGHBOUR:
        store.append(key, 1.0, run_of("q", 1, 2))
    await flood(store, KEY, 60, writing=limit != "WAITING_BYTES")
    await store.write()
    await assert_only_its_latest(store, KEY, 60, at_most=32)
    assert await kept(store, EVENTS) == await kept(store, NEIGHBOUR) == ["q1", "q2"]


async def test_a_namespace_with_many_services_does_not_push_out_another(store, monkeypatch):
    monkeypatch.setattr(log_tables, "KEPT_BYTES", 2 * MIB)
    await flood(store, KEY, 10)
    for number in range(20):
        await flood(store, LogKey("busy", f"small-{number}", "output"), 3)
    assert await kept(store) == numbered("f", 1, 10)


@only_embedded
async def test_logs_take_a_tenth_of_a_small_disk_and_give_way_as_it_fills(settings, path, disk):
    disk.total, disk.free = 30 * MIB, 20 * MIB
    async with log_store(settings) as store:
        await flood(store, KEY, 60)
    assert 2 * MIB < path.stat().st_size <= 3 * MIB
    disk.free = MIB
    async with log_store(settings) as store:
        await store.write()
        await assert_only_its_latest(store, KEY, 60, at_most=16)
    assert path.stat().st_size <= MIB


@only_embedded
async def test_with_no_room_lines_wait_and_can_be_read(store, disk, caplog):
    disk.free = 100 * MIB
    store.append(KEY, 1.0, run_of("a", 1, 2))
    for _ in range(2):
        await store.write()
    assert (await history_of(store)).snapshot.waiting and await kept(store) == ["a1", "a2"]
    assert caplog.text.count("is nearly full") == 1
    disk.free *= 100
    await store.write()
    assert not (await history_of(store)).snapshot.waiting and await kept(store) == ["a1", "a2"]


@pytest.mark.parametrize("intact", [0, 4096], ids=["no database", "bad pages"])
@only_embedded
async def test_a_damaged_file_is_begun_anew(settings, path, disk, intact):
    async with log_store(settings) as store:
        store.append(KEY, 1.0, run_of("a", 1, 2))
    path.write_bytes(path.read_bytes()[:intact].ljust(path.stat().st_size, b"\xff"))
    async with log_store(settings) as store:
        store.append(KEY, 1.0, run_of("b", 1, 1))
        await store.write()
    async with log_store(settings) as store:
        assert await kept(store) == ["b1"]


@only_embedded
async def test_a_damaged_chunk_is_counted_as_missing(settings, path, disk):
    async with log_store(settings) as store:
        for number in 1, 2, 3:
            store.append(KEY, 1.0, run_of("line", number, number))
            await store.write()
    path.write_bytes(path.read_bytes().replace(b"\xa5line2", b"\xc1line2"))
    async with log_store(settings) as store:
        assert await kept(store) == ["line1", dropped_lines(1), "line3"]


@only_embedded
async def test_the_file_of_a_later_release_is_left_alone_and_readers_are_told(settings, path, disk):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    async with log_store(settings) as store:
        store.append(KEY, 1.0, run_of("a", 1, 1))
        line, note = await kept(store)
    assert line == "a1" and "a later release wrote it" in note and path.read_bytes() == before


async def test_a_long_log_is_read_in_batches_as_it_was_when_asked_for(store):
    await flood(store, KEY, 40)
    history = await history_of(store)
    store.append(KEY, 1.0, run_of("late", 1, 1))
    await store.write()
    sizes = [sum(len(line["text"]) for line in batch) async for batch in history.batches()]
    assert max(sizes) < MIB and await texts(history.batches()) == numbered("f", 1, 40)


async def test_a_flood_is_written_in_portions_whole_and_found_among(store):
    await flood(store, KEY, 150, writing=False)
    store.append(KEY, 1.0, run_of("a\0", 1, 1, request_id="wanted"))
    store.append(NEIGHBOUR, 1.0, run_of("q", 1, 1))
    await store.write()
    assert not (await history_of(store)).snapshot.waiting
    assert await kept(store) == [*numbered("f", 1, 150), "a\x001"]
    assert (await kept(store, request_id="wanted"), await kept(store, NEIGHBOUR)) == (["a\x001"], ["q1"])

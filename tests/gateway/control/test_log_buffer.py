import asyncio
import random

import pytest

from aiokt.wire.schema.status import dropped_lines
from aiokt_gateway.control import log_readers
from aiokt_gateway.control.log_buffer import LiveLog, LogBuffer, LogSource
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.log_runs import LogQuery
from support.stored_logs import KEY, log_store, run_of, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(tmp_path):
    async with log_store(GatewaySettings(tmp_path)) as store:
        yield store


@pytest.fixture
def log(store):
    return LiveLog(store, KEY, 1.0)


async def test_a_follower_that_falls_behind_is_told_how_many_lines_it_missed(log):
    with log.following() as everything, log.following(LogQuery(KEY, 1.0, replica="pod-quiet")) as quiet:
        log.append(run_of("quiet", 1, 1))
        for number in range(1, 1001):
            log.append(run_of("noisy", number, number, padding=65536))
        log.close()
        marker, *kept = await texts(everything)
        assert 0 < len(kept) <= 512 and marker == dropped_lines(1001 - len(kept))
        assert await texts(quiet) == ["quiet1"]


@pytest.mark.parametrize("pod_is_first", [True, False])
@pytest.mark.parametrize(
    ("first", "expected"), [(1, ["a4", "a5", "a6"]), (4, ["a4", "a5", "a6"]), (6, [dropped_lines(2), "a6"])]
)
async def test_a_follower_goes_on_from_its_position_and_is_told_of_a_gap(log, pod_is_first, first, expected):
    if pod_is_first:
        log.append(run_of("a", first, 6))
    with log.following(after={"a": 3}) as feed:
        await (history := await log.history()).keep_after({"a": 3})
        log.append(run_of("a", first, 6))
        log.append(run_of("b", 1, 1))
        log.close()
        assert await texts(history.batches()) + await texts(feed) == [*expected, "b1"]
    assert log.position == {"a": 6, "b": 1}


async def test_following_a_service_that_has_stopped_ends(log):
    log.close()
    with log.following() as feed:
        assert await texts(feed) == []


async def test_a_tail_has_the_latest_lines_of_all_replicas_and_can_be_resumed_anywhere(log, store):
    choose, lines = random.Random(0).choice, []
    for step in range(500):
        last = log.position.get(source := choose("abbc"), 0)
        log.append(run_of(source, last + 1, last + 2))
        lines += [f"{source}{last + 1}", f"{source}{last + 2}"]
        if step % 120 == 0:
            await store.write()
    for count in 0, 1, 199, 200, 201, 700, 1000, 5000:
        history, resumed = await log.history(), await log.history()
        await history.keep_last(count)
        await resumed.keep_after(history.position)
        expected = lines[max(0, 1000 - count) :]
        assert await texts(history.batches()) == await texts(resumed.batches()) == expected


async def test_a_long_tail_lets_other_tasks_run(log):
    log.append(run_of("a", 1, 1000))
    history = await log.history()
    other = asyncio.create_task(asyncio.sleep(0))
    await history.keep_last(5000)
    assert len(await texts(history.batches())) == 1000
    assert other.done()


async def test_the_next_gateway_takes_up_a_services_events_and_position_and_a_namesake_does_not(store):
    first, again, namesake = (LogBuffer(store, ServiceKey(*KEY[:2]), created) for created in (1.0, 1.0, 2.0))
    first.output.append(run_of("a", 1, 3))
    for number in range(60):
        first.event(str(number))
    await store.write()
    again.event("meanwhile")
    await again.recall()
    await namesake.recall()
    assert [event.text for event in again.events] == [*map(str, range(11, 60)), "meanwhile"]
    assert (again.output.position, namesake.output.position, list(namesake.events)) == ({"a": 3}, {}, [])


@pytest.mark.parametrize("numbering", [("", 1), ("\udcff", 1), ("a" * 65, 1), ("a", 0), ("a", 2**63)])
async def test_numbers_that_could_not_be_stored_are_refused(log, numbering):
    with pytest.raises(ValueError, match="no source"):
        LogSource(log, "pod").number_from(*numbering)


async def test_a_poller_gets_each_line_of_every_writer_once(store, monkeypatch):
    monkeypatch.setattr(log_readers, "_POLL_EVERY", 0)
    query = LogQuery(KEY, 1.0, since=0)
    store.append(KEY, 1.0, run_of("a", 1, 2))
    lines = log_readers.polled(store, query, (await store.snapshot(query)).position)
    for source, first, expected in ("a", 3, ["a3", "a4"]), ("b", 1, ["b1", "b2"]):
        store.append(KEY, 1.0, run_of(source, first, first + 1))
        await store.write()
        assert [line["text"] for line in await anext(lines)] == expected
    await lines.aclose()

import asyncio
import random

import pytest

from aiokt.wire.schema.status import LogLine, dropped_lines
from aiokt_gateway.control.log_buffer import LogBuffer

pytestmark = pytest.mark.anyio


async def texts(feed):
    return [line.text async for batch in feed for line in batch]


async def test_a_follower_that_falls_behind_is_told_how_many_lines_it_missed():
    log_buffer, long = LogBuffer(), LogLine("x" * 65536, "noisy", 0.0)
    with log_buffer.following() as everything, log_buffer.following("quiet") as quiet:
        log_buffer.write("quiet", [LogLine("first", "quiet", 0.0)])
        log_buffer.write("noisy", [long] * 1000)
        log_buffer.close()
        marker, *kept = await texts(everything)
        assert 0 < len(kept) <= 512 and marker == dropped_lines(1001 - len(kept))
        assert await texts(quiet) == ["first"]


def resent(log_buffer, source, first, last):
    log_buffer.number_from("pod", source, first)
    log_buffer.write("pod", [LogLine(f"{source}{n}", "pod", 0.0) for n in range(first, last + 1)])


@pytest.mark.parametrize("pod_is_first", [True, False])
@pytest.mark.parametrize(
    ("first", "expected"), [(1, ["a4", "a5", "a6"]), (4, ["a4", "a5", "a6"]), (6, [dropped_lines(2), "a6"])]
)
async def test_a_follower_goes_on_from_its_position_and_is_told_of_a_gap(pod_is_first, first, expected):
    log_buffer = LogBuffer()
    if pod_is_first:
        resent(log_buffer, "a", first, 6)
    with log_buffer.following(after={"a": 3}) as feed:
        resent(log_buffer, "a", first, 6)
        resent(log_buffer, "b", 1, 1)  # it has restarted under its name
        log_buffer.close()
        assert await texts(feed) == [*expected, "b1"]
    assert log_buffer.position() == {"a": 6, "b": 1}


async def test_following_a_service_that_has_stopped_ends():
    log_buffer = LogBuffer()
    log_buffer.close()
    with log_buffer.following() as feed:
        assert await texts(feed) == []


async def test_a_pod_that_died_twice_and_came_back_keeps_its_lines():
    log_buffer, line = LogBuffer(), LogLine("back", "gang-0", 0.0)
    log_buffer.bury("gang-0")
    log_buffer.bury("gang-0")
    log_buffer.write("gang-0", [line])
    for other in range(100):
        log_buffer.bury(f"other-{other}")
    assert await texts(log_buffer.tail(None, "gang-0")) == ["back"]


@pytest.mark.parametrize("count", [None, 0, 1, 199, 200, 201, 700, 1000, 5000])
async def test_a_tail_has_the_latest_lines_of_all_replicas_as_they_were_when_it_was_asked_for(count):
    log_buffer, choose = LogBuffer(), random.Random(0).choice
    for number in range(1000):
        replica = choose("abbc")
        log_buffer.write(replica, [LogLine(str(number), replica, float(number))])
    tail = log_buffer.tail(count, None)
    log_buffer.write("a", [LogLine("too late", "a", 1000.0)])
    first = 0 if count is None else max(0, 1000 - count)
    assert await texts(tail) == [str(number) for number in range(first, 1000)]


async def test_a_long_tail_lets_other_tasks_run():
    log_buffer = LogBuffer()
    for replica in "ab":
        log_buffer.write(replica, [LogLine("line", replica, 0.0)] * 1000)
    other = asyncio.create_task(asyncio.sleep(0))
    assert len(await texts(log_buffer.tail(1000, None))) == 1000
    assert other.done()

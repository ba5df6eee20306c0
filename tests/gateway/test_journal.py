import pytest

from aiokt.wire.status import LogLine, dropped_lines
from aiokt_gateway.control.journal import Journal

pytestmark = pytest.mark.anyio


async def texts(feed):
    return [line.text async for batch in feed for line in batch]


async def test_a_follower_that_falls_behind_is_told_how_many_lines_it_missed():
    journal, long = Journal(), LogLine("x" * 65536, "noisy", 0.0)
    with journal.following() as everything, journal.following("quiet") as quiet:
        journal.write("quiet", [LogLine("first", "quiet", 0.0)])
        journal.write("noisy", [long] * 1000)
        journal.close()
        marker, *kept = await texts(everything)
        assert 0 < len(kept) <= 512 and marker == dropped_lines(1001 - len(kept))
        assert await texts(quiet) == ["first"]


async def test_following_a_service_that_has_stopped_ends():
    journal = Journal()
    journal.close()
    with journal.following() as feed:
        assert await texts(feed) == []


def test_a_pod_that_died_twice_and_came_back_keeps_its_lines():
    journal, line = Journal(), LogLine("back", "gang-0", 0.0)
    journal.bury("gang-0")
    journal.bury("gang-0")
    journal.write("gang-0", [line])
    for other in range(100):
        journal.bury(f"other-{other}")
    assert journal.tail(None, "gang-0") == [line]

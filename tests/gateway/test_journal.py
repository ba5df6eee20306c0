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

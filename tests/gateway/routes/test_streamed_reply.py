"""Where a quiet event stream gets its comments, on a clock that the test moves."""

import asyncio

import pytest

from aiokt_gateway.routes.streamed_reply import StreamedReply
from support.stopped_loop import StoppedLoop

pytestmark = pytest.mark.anyio

EVENTS = b"content-type", b"text/event-stream; charset=utf-8"
COMMENT = b": keep-alive\n\n"
PAUSE = 15


async def sent_for(steps, *headers, **options):
    """A step is bytes to write, or seconds to let pass. Gives the headers, if sent, and the body."""
    sent = []

    async def send(message):
        sent.append(message)

    reply = StreamedReply(send, {"type": "http.response.start", "headers": list(headers)}, **options)
    reply._loop = clock = StoppedLoop()
    with reply:
        for step in steps:
            if isinstance(step, bytes):
                await reply.write(step)
            else:
                clock.advance(step)
                await asyncio.sleep(0)
    clock.advance(PAUSE)
    await asyncio.sleep(0)
    return sent and dict(sent[0]["headers"]), b"".join(message["body"] for message in sent[1:])


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
async def test_a_comment_comes_only_between_two_events(end):
    steps = b"data: a", PAUSE, end, PAUSE, end, PAUSE, PAUSE, b"data: b", PAUSE
    assert (await sent_for(steps, EVENTS))[1] == b"data: a" + 2 * end + 2 * COMMENT + b"data: b"


async def test_a_stream_that_is_never_quiet_for_long_gets_none():
    assert (await sent_for([b"data: a\n\n", PAUSE - 1] * 3, EVENTS))[1] == b"data: a\n\n" * 3


@pytest.mark.parametrize(
    ("headers", "buffering"),
    [
        ([(b"content-type", b"application/x-ndjson")], b"no"),
        ([EVENTS, (b"content-encoding", b"gzip")], b"no"),
        ([EVENTS, (b"content-length", b"9")], None),
        ([(b"x-accel-buffering", b"yes")], b"yes"),
    ],
)
async def test_other_bodies_are_left_as_they_are(headers, buffering):
    head, body = await sent_for([b"a\n\n", PAUSE], *headers)
    assert (head.get(b"x-accel-buffering"), body) == (buffering, b"a\n\n")


async def test_the_head_waits_for_the_first_item_unless_told_not_to():
    assert await sent_for([PAUSE], EVENTS) == ([], b"")
    assert (await sent_for([PAUSE], EVENTS, starts_unasked=True))[1] == COMMENT


async def test_an_event_waits_for_a_comment_that_a_slow_reader_holds_up():
    sent, reading = [], asyncio.Event()

    async def send(message):
        if message.get("body") == COMMENT:
            await reading.wait()
        sent.append(message.get("body"))

    reply = StreamedReply(send, {"type": "http.response.start", "headers": [EVENTS]})
    reply._loop = clock = StoppedLoop()
    with reply:
        await reply.start()
        clock.advance(PAUSE)
        asyncio.get_running_loop().call_soon(reading.set)
        await reply.write(b"", more=False)
    assert sent == [None, COMMENT, b""]

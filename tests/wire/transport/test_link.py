import asyncio
import random

import pytest
from websockets.frames import Frame, Opcode

from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.errors import Overloaded
from aiokt.wire.protocol.frames import CHUNK_SIZE, MESSAGE_LIMIT
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import SessionServer

pytestmark = pytest.mark.anyio


class Recorder(asyncio.Transport):
    def __init__(self):
        self.written, self.closing = b"", False

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closing

    def close(self):
        self.closing = True

    def resume_reading(self):
        pass

    def get_write_buffer_size(self):
        return 0


def listening(**options):
    link, messages = Link(**options), []
    link.connection_made(Recorder())
    link.deliver_to(messages.append)
    return link, messages


def feed(link, data):
    while data:
        room = link.get_buffer(-1)
        size = min(len(room), len(data))
        room[:size], data = data[:size], data[size:]
        link.buffer_updated(size)


@pytest.mark.parametrize("seed", range(20))
async def test_any_split_of_the_bytes_gives_the_same_messages(seed):
    chance = random.Random(seed)
    sizes = [0, 1, 125, 126, 32_750, 32_768, 65535, 65536, CHUNK_SIZE, 2 * CHUNK_SIZE]
    sent = [chance.randbytes(chance.choice(sizes)) for _ in range(12)]
    writer, _ = listening(dialer=seed % 2)
    for message in sent[:6]:
        writer.write(message[:20], memoryview(message)[20:])
    stream = writer.transport.written
    for message in sent[6:]:  # as another implementation writes them: masked, cut up, with pings between
        frames = [
            Frame(Opcode.BINARY, message[:3], fin=False),
            Frame(Opcode.PING, b""),
            Frame(Opcode.CONT, message[3:]),
        ]
        stream += b"".join(frame.serialize(mask=True) for frame in frames)
    reader, received = listening()
    while stream:
        size = chance.choice([1, 1, 2, 7, 5000, 100_000, 900_000])
        feed(reader, stream[:size])
        stream = stream[size:]
    assert received == sent
    assert reader.transport.written == Frame(Opcode.PONG, b"").serialize(mask=False) * 6


async def test_links_that_read_by_turns_keep_their_own_bytes():
    (first, firsts), (second, seconds) = listening(), listening()
    for one, other in zip(b"\x82\x03one" * 2, b"\x82\x08and more", strict=True):
        feed(first, bytes([one]))
        feed(second, bytes([other]))
    assert (firsts, seconds) == ([b"one"] * 2, [b"and more"])


async def test_of_too_many_links_that_have_not_greeted_the_oldest_makes_way():
    server = SessionServer(None, lambda host: None, silence_timeout=1)
    links = [listening()[0] for _ in range(513)]
    for link in links:
        server.enter(link)
    assert [link.transport.closing for link in links] == [True] + [False] * 512
    reader, told = listening()
    feed(reader, links[0].transport.written)
    error = unpack_failure(plain.unpack(told[0])["failure"])
    assert type(error) is Overloaded and "have not greeted" in str(error)


async def test_a_message_over_the_limit_is_refused_from_its_header():
    link, _ = listening()
    feed(link, b"\x82\x7f" + (MESSAGE_LIMIT + 1).to_bytes(8))
    assert link.transport.closing and "at most" in str(link.fault)


async def test_text_is_refused():
    link, messages = listening()
    feed(link, Frame(Opcode.TEXT, b"hello").serialize(mask=True))
    assert not messages and "binary" in str(link.fault)


async def test_a_handler_that_fails_ends_the_session_rather_than_lose_frames():
    reported, (link, _) = [], listening()
    link.deliver_to(lambda message: 1 / 0)
    loop = asyncio.get_running_loop()
    before = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: reported.append(type(context["exception"])))
    feed(link, Frame(Opcode.BINARY, b"hello").serialize(mask=True))
    loop.set_exception_handler(before)
    assert link.transport.closing and "ZeroDivisionError" in str(link.fault)
    assert reported == [ZeroDivisionError]

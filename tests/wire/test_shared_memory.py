import asyncio
import os
import random

import pytest

from aiokt.wire.errors import CallLost
from aiokt.wire.response import Response
from aiokt.wire.shared_memory import SHARE_FROM, Offer, claim, host_identity
from support.wire import Hop

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(host_identity() is None, reason="needs Linux")]


def memory_files():
    with open("/proc/self/maps") as maps, os.scandir("/proc/self/fd") as descriptors:
        return maps.read().count("memfd:aiokt"), sum("memfd:aiokt" in os.readlink(d) for d in descriptors)


async def test_a_large_value_goes_there_and_back_without_crossing_the_channel():
    before, tasks, carried = memory_files(), [], 0

    async def echo(response):
        response.finish(await response.arguments())

    hop = Hop(lambda callee, frame: tasks.append(asyncio.create_task(echo(Response(callee, frame)))))
    hop.caller.same_host = True
    parts = [b"document", random.Random(0).randbytes(SHARE_FROM + 1)]
    request = hop.call(parts, shared=True)
    while not request.answer.done():
        hop.tick()
        carried += sum(map(len, [*hop.outward, *hop.homeward]))
        hop.step()
        await asyncio.sleep(0)
    assert request.answer.result() == parts
    assert carried < 2000
    del request
    await asyncio.gather(*tasks)
    tasks.clear()
    await asyncio.to_thread(int)  # the pool's thread lets go of its last work
    assert memory_files() == before


def test_what_one_receiver_writes_no_other_sees():
    offer = Offer([memoryview(b"abc")])
    (mine,), (theirs,) = claim(offer.ticket, [3]), claim(offer.ticket, [3])
    del offer
    mine[0] = ord("X")
    assert (bytes(mine), bytes(theirs)) == (b"Xbc", b"abc")


def test_a_ticket_opens_only_its_own_file(tmp_path):
    offer = Offer([memoryview(b"abc")])
    pid, descriptor, secret = offer.ticket.split(":")
    with open(tmp_path / "private", "wb") as other:
        for ticket in f"{pid}:{descriptor}:{'0' * 32}", f"{pid}:{other.fileno()}:{secret}":
            with pytest.raises(CallLost):
                claim(ticket, [3])
    with pytest.raises(CallLost):
        claim(offer.ticket, [10**6])

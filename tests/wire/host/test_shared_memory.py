import asyncio
import contextlib
import os
import random
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from aiokt.wire.calls.request import Request
from aiokt.wire.calls.response import Response
from aiokt.wire.errors import CallLost
from aiokt.wire.host import shared_memory
from aiokt.wire.host.shared_memory import SHARE_FROM, SharedCopy, claim, host_identity
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from support.wire import Hop, echo

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(host_identity() is None, reason="needs Linux")]


def memory_files():
    """Those mapped or open, by name: a count would change when another test's garbage is collected."""
    places = [Path("/proc/self/maps").read_text()]
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            places.append(os.readlink(descriptor))
    return set(re.findall(r"memfd:aiokt-\w+", "\n".join(places)))


def until_spares_expire(*, at_once=False):
    for file in list(shared_memory._spares._files) if at_once else ():
        file.spare_until = 0
    for thread in threading.enumerate():
        if thread.name == "aiokt-spares":
            thread.join()


async def test_a_large_value_goes_there_and_back_without_crossing_the_channel():
    await asyncio.to_thread(until_spares_expire, at_once=True)  # those of other tests
    before, tasks, carried = memory_files(), [], 0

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
    assert memory_files() - before
    del request
    await asyncio.gather(*tasks)
    tasks.clear()
    # So that the pool's thread lets go of its last work.
    await asyncio.wrap_future(shared_memory._copiers().submit(int))
    await asyncio.to_thread(until_spares_expire)
    assert not memory_files() - before


def test_what_one_receiver_writes_no_other_sees():
    offer = SharedCopy([memoryview(b"abc")])
    (mine,), (theirs,) = claim(offer.ticket, [3]), claim(offer.ticket, [3])
    del offer
    mine[0] = ord("X")
    assert (bytes(mine), bytes(theirs)) == (b"Xbc", b"abc")


@pytest.fixture
def lasting_spares(monkeypatch):
    """None of other tests' spare files, and no timer to take this test's away."""
    monkeypatch.setattr(shared_memory, "_spares", shared_memory._Spares())
    shared_memory._spares._expiring = True


def fork(check):
    """Gives the pid of a child that exits with 0 if `check()` holds, and never returns into pytest."""
    if child := os.fork():
        return child
    try:
        os._exit(not check())
    finally:
        os._exit(2)


def offered(data):
    offer = SharedCopy([memoryview(data)])
    (part,) = claim(offer.ticket, [len(data)])
    offer.claimed()
    return offer.ticket, part


def test_a_file_is_filled_again_only_once_its_receivers_have_let_go(lasting_spares):
    first, kept = offered(b"first")
    second, dropped = offered(b"other")
    assert second != first
    del dropped
    third, longer = offered(b"third" * 5000)
    assert (third, bytes(kept), bytes(longer)) == (second, b"first", b"third" * 5000)
    del longer
    for seed, size in enumerate([5_000_000, 5_000_000, 4_999_999, 34_000_001, 34_000_001, 7, 7]):
        data = random.Random(seed).randbytes(size)
        ticket, part = offered(data)
        assert (ticket, bytes(part)) == (second, data)
        del part


def test_a_spare_is_kept_the_longer_the_larger_it_is(lasting_spares, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(shared_memory, "time", clock)
    _held = [offered(bytes(mib << 20)) for mib in (4, 40, 140)]
    for now, kept in (1.9, [4, 40, 140]), (2, [40, 140]), (20, [140]), (60, []):
        clock.monotonic = lambda now=now: now
        assert shared_memory._spares._drop_due() == bool(kept)
        assert [file.size >> 20 for file in shared_memory._spares._files] == kept


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_value(lasting_spares):
    held = [offered(b"first")[1]]
    wait, go = os.pipe()
    child = fork(lambda: os.read(wait, 1) and bytes(held[0]) == b"first")
    held.clear()
    offered(b"later")
    os.write(go, b"!")
    os.close(wait)
    os.close(go)
    assert os.waitpid(child, 0)[1] == 0


def test_a_ticket_opens_only_its_own_file(tmp_path):
    offer = SharedCopy([memoryview(b"abc")])
    pid, descriptor, secret = offer.ticket.split(":")
    with open(tmp_path / "private", "wb") as other:
        for ticket in f"{pid}:{descriptor}:{'0' * 32}", f"{pid}:{other.fileno()}:{secret}":
            with pytest.raises(CallLost):
                claim(ticket, [3])
    with pytest.raises(CallLost):
        claim(offer.ticket, [10**6])


async def there_and_back(parts):
    async with asyncio.TaskGroup() as tasks:
        caller = Caller()
        join(caller, Callee(lambda callee, frame: tasks.create_task(echo(Response(callee, frame)))))
        caller.same_host = True
        request = Request(caller, asyncio.get_running_loop().create_future())
        request.start("service", "method", "id", {"shared": True}, parts)
        return await request.answer


async def test_a_large_value_does_not_wait_for_the_programs_own_threads():
    parts, done = [bytes(SHARE_FROM)], threading.Event()
    busy = [asyncio.get_running_loop().run_in_executor(None, done.wait) for _ in range(32)]
    try:
        async with asyncio.timeout(10):
            assert await there_and_back(parts) == parts
    finally:
        done.set()
        await asyncio.gather(*busy)


@pytest.mark.parametrize("refused", ["aiokt-copy", "aiokt-spares"])
async def test_a_large_value_arrives_when_no_thread_can_start(monkeypatch, refused):
    """As in an `atexit` handler."""
    start = threading.Thread.start

    def start_unless_refused(thread):
        if thread.name.startswith(refused):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(shared_memory, "_spares", shared_memory._Spares())
    monkeypatch.setattr(threading.Thread, "start", start_unless_refused)
    shared_memory._copiers.cache_clear()
    parts = [random.Random(0).randbytes(SHARE_FROM)]
    assert await there_and_back(parts) == parts
    assert not shared_memory._spares._files  # nothing would ever free them


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own_to_copy_with():
    shared_memory.offer_soon([memoryview(b"parent")]).result()
    child = fork(lambda: shared_memory.offer_soon([memoryview(b"child")]).result(timeout=10))
    assert os.waitpid(child, 0)[1] == 0

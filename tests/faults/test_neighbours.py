"""One who floods, or never reads, costs the shared processes little memory and holds up no one else."""

import asyncio
import contextlib
import signal

import psutil
import pytest

import aiokt as kt
from aiokt.wire import codecs
from aiokt.wire.calls.operations import PEER
from aiokt.wire.codecs import plain
from support.faults.memory import MIB, growing_at_most
from support.faults.site import connected, start

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def nuisance(site, callees):
    remote = await kt.cls(callees.Kit, name="nuisance").to_async(kt.Compute())
    return remote.options(stream_logs=False)


async def all_goes_on(kit, capsys):
    """Every kind of work gets done, and its output arrives."""
    assert await kit.echo.map(range(200)) == list(range(200))
    assert [item async for item in kit.count(200)] == list(range(200))
    assert await kit.echo(bytes(3 * MIB)) == bytes(3 * MIB)
    assert await (await kit.echo.spawn(1)).result() == 1
    await kit.say.options(stream_logs=True)("heard")
    assert "heard" in capsys.readouterr().out


@pytest.mark.parametrize("ending", ["\n", ""], ids=["lines", "one endless line"])
async def test_a_service_that_floods_a_caller_and_a_follower_who_never_read(site, nuisance, capsys, ending):
    key = f"flood {ending!r}"
    async with site.session() as (caller, link):
        with growing_at_most(64, site.gateway, site.pod("nuisance")[0]):
            start(caller, PEER, "logs", plain.pack({"name": "nuisance", "follow": True}))
            flood = start(
                caller, "nuisance", "flood", codecs.encode_call((key, ending), {}, "msgpack"), logs=1
            )
            link.transport.pause_reading()
            await nuisance.until(f"{key} MiB", 128)
            await all_goes_on(site.kit, capsys)
            await nuisance.until(f"{key} MiB", await nuisance.mark(f"{key} MiB") + 1)  # it has not stopped
        await nuisance.mark(f"{key} released")
        link.transport.resume_reading()
        await flood.answer


async def test_callers_who_never_read_their_streams(site, nuisance, capsys):
    keys = [f"unread {number}" for number in range(8)]
    async with site.session() as (caller, link), connected(site.url) as (_, writer):
        with growing_at_most(64, site.gateway, site.pod("nuisance")[0]):
            link.transport.pause_reading()
            for key in keys:
                start(caller, "nuisance", "endless", codecs.encode_call((key, 60_000), {}, "msgpack"))
            body = codecs.encode_call(("http", 60_000), {}, "msgpack")
            fields = f"Content-Length: {len(body)}", "Content-Type: application/msgpack"
            writer.write(site.head("/default/nuisance/Kit/endless", *fields) + body)
            for key in *keys, "http":
                await nuisance.until(f"{key} yielded", 20)
            await all_goes_on(nuisance, capsys)
            assert max([await nuisance.times(f"{key} yielded") for key in (*keys, "http")]) < 1000
    await nuisance.until("http closed")


@pytest.mark.parametrize("which", ["worker", "pod server"])
async def test_a_service_that_never_reads(site, nuisance, capsys, which):
    pod = site.pod("nuisance")[0]
    deaf = psutil.Process(pod if which == "pod server" else await nuisance.pid())
    values = [bytes(size) for size in (60_000, 3 * MIB) for _ in range(100)]
    with contextlib.ExitStack() as stack, growing_at_most(64, site.gateway, pod):
        deaf.send_signal(signal.SIGSTOP)
        stack.callback(deaf.send_signal, signal.SIGCONT)
        calls = [asyncio.create_task(nuisance.size(value)) for value in values]
        await all_goes_on(site.kit, capsys)  # over the same connection
        assert not any(call.done() for call in calls)
    assert await asyncio.gather(*calls) == list(map(len, values))

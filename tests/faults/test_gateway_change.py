"""A local gateway is killed at each step of a call's life.

Each kind of call has a service, a client and proxies of its own, so one kill meets them all at the same step.
"""

import asyncio
import collections
import contextlib
import itertools
import re

import pytest

import aiokt as kt
from support.circles import Link
from support.faults import informant
from support.faults.copies import copy_of
from support.faults.informant import ANSWER, MIDDLE, Trail, digest, large
from support.faults.machine import Machine
from support.faults.proxy import Proxy, client_behind
from support.faults.waiting import PATIENCE, in_flight, status_when

pytestmark = pytest.mark.anyio

CONCURRENCY = 3
CHUNKED, SHARED = 3_200_000, 4_300_000  # bytes
TICKET = rb"\d+:\d+:[0-9a-f]{32}"  # for shared memory
# More items than a nested stream holds: 512 for each of its two calls, and as many again after a change.
UNREAD = 2500
RESUMING = rb"\xa6resume"
_numbers = itertools.count()


class Kind:
    """One way to call `service`, whose `width` processes each run the call."""

    def __init__(self, name, service, front, machine, trail, width):
        self.name, self.service, self.front, self.trail, self.width = name, service, front, trail, width
        self._machine = machine
        self.outer = None  # the service through which a nested call goes

    @property
    def links(self):
        return self._machine.links(self.service.service_name)

    def begin(self):
        self.key = f"{self.name}-{next(_numbers)}"
        self.keys = [self.key, f"{self.key}b"] if self.name == "map" else [self.key]

    async def call(self, gate=None, data=b"", size=0, **options):
        """Makes the call, and checks every answer."""
        service, arguments = (self.outer or self.service).options(**options), (gate, data, size)
        match self.name:
            case "plain":
                answers = [await service.call(self.key, *arguments)]
            case "map":
                answers = await service.call.starmap([(key, *arguments) for key in self.keys])
            case "broadcast":
                answers = list((await service.call.broadcast(self.key, *arguments)).values())
            case "spmd":
                answers = await service.call(self.key, *arguments)
            case "nested":
                answers = [await service.relay(self.key, *arguments)]
        expected = [[f"{ANSWER} {key}", digest(data), digest(large(size))] for key in self.keys]
        assert [[*answer[:2], digest(answer[2])] for answer in answers] == expected * self.width

    async def until(self, event):
        for key in self.keys:
            await self.trail.until(key, event, self.width)

    async def until_idle(self):
        await status_when(
            self.service.service_name,
            lambda status: not status.queued and not in_flight(status),
        )

    def assert_ran_once(self, ending="ended"):
        runs = dict.fromkeys(self.keys, self.width) | ({f"outer-{self.key}": 1} if self.outer else {})
        seen = collections.Counter(event for event in self.trail.events() if event[0] in runs)
        del seen[f"outer-{self.key}", "calling"]
        assert seen == {(key, event): times for key, times in runs.items() for event in ("started", ending)}

    def assert_printed_once(self, output):
        for key in [f"outer-{self.key}"] if self.outer else self.keys:
            by_source = collections.defaultdict(list)
            for source, word in re.findall(rf"^\((.+?)\) {key} (\w+)$", output, re.MULTILINE):
                by_source[source].append(word)
            assert list(by_source.values()) == [["begins", "ends"]] * self.width, key


@pytest.fixture(scope="module")
async def machine():
    async with Machine.scratch() as machine:
        yield machine


@pytest.fixture(scope="module")
async def deployed(machine, tmp_path_factory):
    trail = Trail(tmp_path_factory.mktemp("trail"))

    async def deploy(name, client, compute, **arguments):
        return await kt.cls(target, name=name).to_async(
            compute.serving(concurrency=CONCURRENCY),
            init_args={"folder": str(trail.folder), **arguments},
            client=client,
        )

    async def prepare(name, compute, width=1):
        front = await stack.enter_async_context(Proxy())
        client = await stack.enter_async_context(client_behind(front))
        kind = Kind(name, await deploy(name, client, compute), front, machine, trail, width)
        if name == "nested":
            kind.outer = await deploy("outer", client, kt.Compute(), inner=kind.service)
        return kind

    async with contextlib.AsyncExitStack() as stack:
        target = stack.enter_context(copy_of(informant)).Informant
        kinds = await asyncio.gather(
            *(prepare(name, kt.Compute()) for name in ("plain", "map", "nested")),
            prepare("broadcast", kt.Compute(replicas=2), 2),
            prepare("spmd", kt.Compute().distribute("spmd", workers=2), 2),
        )
        await machine.replace_gateway()  # puts proxies before the pods
        yield kinds


@pytest.fixture
async def kinds(deployed):
    for kind in deployed:
        await status_when(kind.name, lambda s, n=kind.width: [r.state for r in s.replicas] == ["ready"] * n)
        kind.begin()
    return deployed


@contextlib.asynccontextmanager
async def calling(kinds, capsys, **arguments):
    """Gives a function that starts a call of each kind. Each must then succeed, and run and print once."""
    async with asyncio.timeout(2 * PATIENCE), asyncio.TaskGroup() as tasks:
        yield lambda: [tasks.create_task(kind.call(**arguments)) for kind in kinds]
    output = capsys.readouterr().out
    for kind in kinds:
        await kind.until_idle()
        kind.assert_ran_once()
        kind.assert_printed_once(output)


async def all_set(events):
    async with asyncio.timeout(PATIENCE):
        for event in events:
            await event.wait()


async def all_reach(kinds, event):
    for kind in kinds:
        await kind.until(event)


def gate():
    return f"gate-{next(_numbers)}"


def lose(kinds, where, direction, pattern, **options):
    """`pattern` may name the call's key as {key}."""
    return [
        proxy.lose(direction, pattern.replace(b"{key}", kind.key.encode()), **options)
        for kind in kinds
        for proxy in {"client": [kind.front], "pods": kind.links, "last pod": kind.links[-1:]}[where]
    ]


async def test_unsent(machine, kinds, capsys):
    async with calling(kinds, capsys) as start, machine.outage():
        start()
        await asyncio.sleep(0)


ON_THE_WAY = {
    "call to the gateway": ({}, "client", "up", b"{key}", False),
    "call to the pods": ({}, "pods", "up", b"{key}", False),
    "arguments in chunks": ({"data": large(CHUNKED)}, "pods", "up", MIDDLE, False),
    "arguments in shared memory": ({"data": large(SHARED)}, "pods", "up", TICKET, False),
    "arguments in shared memory, claimed": ({"data": large(SHARED)}, "pods", "up", TICKET, True),
    "result to the gateway": ({}, "pods", "down", ANSWER.encode(), False),
    "result to the client": ({}, "client", "down", ANSWER.encode(), False),
    "result in chunks": ({"size": CHUNKED}, "client", "down", MIDDLE, False),
    "result in shared memory": ({"size": SHARED}, "pods", "down", TICKET, False),
    "result in shared memory, claimed": ({"size": SHARED}, "client", "down", TICKET, True),
}


@pytest.mark.parametrize("step", ON_THE_WAY)
async def test_on_the_way(machine, kinds, capsys, step):
    arguments, where, direction, pattern, passes = ON_THE_WAY[step]
    async with calling(kinds, capsys, **arguments) as start:
        losses = lose(kinds, where, direction, pattern, passes=passes)
        start()
        await all_set(losses)
        await machine.replace_gateway()


@pytest.mark.parametrize("data", [b"", large(CHUNKED)], ids=["small", "large"])
async def test_a_call_that_reached_only_some_pods_goes_on_to_the_others(machine, kinds, capsys, data):
    kinds = [kind for kind in kinds if kind.width > 1]
    async with calling(kinds, capsys, data=data) as start:
        # The end of large arguments follows their last chunk, in the same window.
        losses = lose(kinds, "last pod", "up", re.escape(data[-16:]) or b"{key}")
        start()
        await all_set(losses)
        for kind in kinds:
            await kind.trail.until(kind.key, "started")
        await machine.replace_gateway()


async def test_queued_behind_calls_that_still_take_up_the_workers(machine, kinds, capsys):
    trail, shut = kinds[0].trail, gate()

    async def assert_waits(kind):
        await status_when(kind.name, lambda status: status.queued == 1 + len(kind.keys))
        assert trail.count(f"before-{kind.key}", "started") == CONCURRENCY * kind.width
        assert not trail.count(kind.key, "started")

    async with calling(kinds, capsys) as start, asyncio.TaskGroup() as tasks:
        for kind in kinds:
            # One more than there is room for, since a broadcast waits only behind a queue.
            for _ in range(CONCURRENCY * (2 if kind.name == "broadcast" else 1) + 1):
                tasks.create_task(kind.service.call(f"before-{kind.key}", shut))
            await trail.until(f"before-{kind.key}", "started", CONCURRENCY * kind.width)
        start()
        await asyncio.gather(*map(assert_waits, kinds))
        await machine.replace_gateway()
        await asyncio.gather(*map(assert_waits, kinds))
        trail.open(shut)


async def until_attached(kinds):
    for kind in kinds:
        await status_when(kind.name, lambda s: s.replicas and all(r.in_flight for r in s.replicas))


@pytest.mark.parametrize("ends", ["under the next gateway", "while there is none"])
async def test_running(machine, kinds, capsys, ends):
    async with calling(kinds, capsys, gate=(shut := gate())) as start:
        start()
        await all_reach(kinds, "started")
        async with machine.outage():
            if ends == "while there is none":
                kinds[0].trail.open(shut)
                await all_reach(kinds, "ended")
        if ends == "under the next gateway":
            await until_attached(kinds)
            kinds[0].trail.open(shut)


async def test_more_kills_during_recovery(machine, kinds, capsys):
    async with calling(kinds, capsys, gate=(shut := gate()), size=CHUNKED) as start:
        start()
        await all_reach(kinds, "started")
        for where, direction, pattern in [
            ("pods", "down", rb"\xa4held"),  # as pods say what they hold
            ("pods", "up", RESUMING),
            ("pods", "down", MIDDLE),
        ]:
            async with machine.outage():
                losses = lose(kinds, where, direction, pattern)
                if pattern is MIDDLE:
                    kinds[0].trail.open(shut)
            await all_set(losses)
        await machine.replace_gateway()


async def test_streams(machine, kinds, capsys):
    """Of each kind: one with items on their way, one that ends meanwhile, and one that nobody reads."""
    kinds = [kind for kind in kinds if kind.name in ("plain", "spmd", "nested")]
    trail, during = kinds[0].trail, gate()

    async def read(kind, key, length, start=None, **pause):
        method = kind.outer.relay_stream if kind.outer else kind.service.stream
        async with method(key, length, **pause) as stream:
            await trail.until_open(start)
            items = [item if kind.width > 1 else (0, item) async for item in stream]
        for rank in range(kind.width):
            assert [item for source, item in items if source == rank] == [f"item {n}." for n in range(length)]
        assert trail.count(key, "started") == kind.width

    async with asyncio.TaskGroup() as tasks:
        for kind in kinds:
            tasks.create_task(read(kind, f"unread-{kind.key}", UNREAD, start=(after := f"{during}-after")))
            tasks.create_task(read(kind, f"paused-{kind.key}", 20, gate=during, pause_at=10))
            for key in f"unread-{kind.key}", f"paused-{kind.key}":
                await trail.until(key, "started", kind.width)
        losses = lose(kinds, "pods", "down", rb"item 1300\.")
        for kind in kinds:
            tasks.create_task(read(kind, kind.key, 2000))
        await all_set(losses)
        async with machine.outage():
            trail.open(during)
            for kind in kinds:
                await trail.until(f"paused-{kind.key}", "ended", kind.width)
                assert not trail.count(f"unread-{kind.key}", "ended")
        await until_attached(kinds)
        trail.open(after)
    output = capsys.readouterr().out
    for kind in kinds:
        kind.assert_ran_once()
        kind.assert_printed_once(output)


@pytest.mark.parametrize("when", ["on its way", "while there is no gateway", "under the next gateway"])
async def test_a_cancel_reaches_the_worker(machine, kinds, when):
    calls = [asyncio.create_task(kind.call("never")) for kind in kinds]

    async def cancel():
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)

    await all_reach(kinds, "started")
    if when == "on its way":
        losses = lose(kinds, "pods", "up", rb"\x92\x03")
        await cancel()
        await all_set(losses)
    async with machine.outage():
        if when == "while there is no gateway":
            await cancel()
    if when == "under the next gateway":
        await until_attached(kinds)
        await cancel()
    async with asyncio.timeout(25):  # sooner than a pod gives up on a client
        await all_reach(kinds, "cancelled")
    for kind in kinds:
        await kind.until_idle()
        kind.assert_ran_once("cancelled")


async def test_a_deadline_ends_the_call_in_the_worker_while_there_is_no_gateway(machine, kinds):
    def have_started():
        return all(kind.trail.count(key, "started") == kind.width for kind in kinds for key in kind.keys)

    for timeout in 2, 20:  # on a busy machine, the first may be over before they start
        for kind in kinds:
            kind.begin()
        each = [kind.call("never", timeout=timeout) for kind in kinds]
        calls = asyncio.gather(*each, return_exceptions=True)
        while not (calls.done() or have_started()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if not calls.done():
            break
    assert have_started()
    async with machine.outage():
        assert [type(error) for error in await calls] == [kt.CallTimeout] * len(kinds)
        await all_reach(kinds, "cancelled")
    for kind in kinds:
        await kind.until_idle()


async def test_a_deadlock_that_begins_under_one_gateway_is_broken_under_the_next(machine):
    link = await kt.cls(Link, name="link").to_async(kt.Compute().serving(concurrency=2))
    calls = asyncio.gather(*(link.sync_self(2) for _ in range(2)), return_exceptions=True)
    await status_when("link", lambda status: status.queued == 2 or calls.done())
    await machine.replace_gateway()
    assert sorted(type(outcome).__name__ for outcome in await calls) == ["Overloaded", "str"]
    await link.teardown()

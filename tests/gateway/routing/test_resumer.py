"""A seeded model of gateways that die at any step. `--fault-seed` picks other runs."""

import asyncio
import random

import pytest

from aiokt.wire.codecs import plain
from aiokt.wire.errors import CallLost, Overloaded, TransientError
from aiokt.wire.schema.resuming import Holdings
from aiokt.wire.schema.spec import Serving
from aiokt_pod.calls import held, replay
from support.failover import CONCURRENCY, INLINE_LIMIT, World, value

pytestmark = pytest.mark.anyio

RUNS = 25
WINDOW, CHUNK_SIZE = 16_384, 8192


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """So that values of a few frames wait for credit."""
    for module in "credit", "response":
        monkeypatch.setattr(f"aiokt.wire.calls.{module}.WINDOW", WINDOW)
        monkeypatch.setattr(f"aiokt.wire.calls.{module}.INLINE_LIMIT", INLINE_LIMIT)
    monkeypatch.setattr("aiokt.wire.calls.credit.CHUNK_SIZE", CHUNK_SIZE)


def some_call(chance, gang):
    items, size = chance.choice(
        [(0, 10), (0, 10), (0, WINDOW + CHUNK_SIZE), (2, 10), (12, 100), (3, WINDOW // 2)]
    )
    kinds = [{}, {}, {}, {"workers": "[0,2]"}] if gang else [{}, {}, {"affinity": "x"}, {"broadcast": True}]
    padding = chance.choice([0, 0, 0, WINDOW + CHUNK_SIZE])
    return {
        "items": items,
        "size": size,
        "lines": chance.choice([0, 3]),
        "padding": padding,
        "options": chance.choice(kinds),
    }


def lose_patience(world):
    for pod in world.pods:
        if world.gateway is None:
            pod.lose_gateway()
        pod.calls.expire_unclaimed()


async def play(seed, gang, faults):
    """Gives the world once it is at rest, and each call with its request and what its caller saw."""
    chance = random.Random(seed)
    world, calls, cancelled = World(chance, gang=gang), {}, set()
    for key in range(30):
        client, call = chance.choice(world.clients), some_call(chance, gang)
        if client.gateway is not None:
            request = client.start(key, **call)
            calls[key] = call, request, asyncio.create_task(client.read(request))
        for _ in range(chance.choice([0, 0, 3, 10, 60])):
            await world.step()
        if chance.random() < 0.4:
            world.kill_gateway() if world.gateway else world.start_gateway()
        elif world.gateway is None:
            world.start_gateway()
        if calls and chance.random() < 0.1:
            cancelled.add(victim := chance.choice(list(calls)))
            calls[victim][1].cancel()
            calls[victim][2].cancel()
        if faults and chance.random() < 0.1:
            chance.choice(faults)(world)
    if world.gateway is None:
        world.start_gateway()
    while await world.step():
        pass
    hung = [key for key, (_, _, reader) in calls.items() if not reader.done()]
    for task in [*world.tasks, *(reader for _, _, reader in calls.values())]:
        task.cancel()
    assert not hung, f"seed {seed}"
    return world, {
        key: (call, r, task.result()) for key, (call, r, task) in calls.items() if key not in cancelled
    }


def check_answer(world, key, call, request, seen):
    values, lines = seen
    expected = [value(key, index, call["size"]) for index in range(call["items"] or 1)]
    is_right = [lane == expected for lane in values.values()]
    assert is_right == [True] * len(is_right) and is_right
    assert all(text == [b"%d" % line for line in range(call["lines"])] for text in lines.values())
    assert len(lines) == (len(values) if call["lines"] else 0)
    if world.is_gang:
        assert sorted(values) == ([0, 2] if call["options"] else [0, 1, 2])
    elif "broadcast" in call["options"]:
        assert set(plain.unpack(request.summary).values()) <= set(values)
    else:
        assert len(world.runs[key]) == 1


def check_world(world):
    for key, pods in world.runs.items():
        assert len(pods) == len(set(pods)), f"call {key} ran twice on one pod"
    assert max(pod.most_running for pod in world.pods) <= CONCURRENCY
    for pod in world.pods:
        assert not pod.calls and not pod.worker.calls
        assert pod.calls.holdings == Holdings(expired=pod.calls.holdings.expired)
    assert not any(each.is_needed for pod, each in world.gateway.destinations.items() if pod.alive)
    assert not world.gateway.router.stats.open and not any(client.caller.calls for client in world.clients)


def seeds(request):
    first = request.config.getoption("--fault-seed") * RUNS
    return range(first, first + RUNS)


@pytest.mark.parametrize("gang", [False, True])
async def test_no_call_notices_that_gateways_die(request, gang):
    for seed in seeds(request):
        print("seed", seed)
        world, calls = await play(seed, gang, faults=[])
        for key, (call, sent, seen) in calls.items():
            assert not isinstance(seen, Exception), (key, seen)
            check_answer(world, key, call, sent, seen)
            assert len(world.runs[key]) == len(seen[0])
        check_world(world)
        if gang:
            orders = [
                [key for key in pod.order if key in calls and not calls[key][0]["options"]]
                for pod in world.pods
            ]
            assert orders[0] == orders[1] == orders[2]


async def test_nothing_runs_twice_when_pods_die_too_or_give_up_on_their_clients(request):
    errors = 0
    for seed in seeds(request):
        print("seed", seed)
        world, calls = await play(seed, gang=False, faults=[World.replace_pod, lose_patience])
        for key, (call, sent, seen) in calls.items():
            assert len(world.runs[key]) <= 1 or "broadcast" in call["options"]
            if isinstance(seen, Exception):
                assert isinstance(seen, TransientError)
                errors += 1
            else:
                check_answer(world, key, call, sent, seen)
        check_world(world)
    assert errors


SMALL = {"items": 0, "size": 10, "lines": 0, "padding": 0, "options": {}}


async def at_rest(world):
    while await world.step():
        pass
    return world


async def outcomes(world, client, requests):
    readers = [asyncio.create_task(client.read(request)) for request in requests]
    await at_rest(world)
    return [reader.result() for reader in readers]


async def test_max_queued_refuses_nothing_until_the_next_gateway_knows_its_room():
    world = await at_rest(World(random.Random(0), gang=False))
    world.serving, client = Serving(max_queued=1), world.clients[0]
    world.kill_gateway()
    world.start_gateway()
    world.gateway.reconcile()
    client.connect(world.gateway)
    for count, refused in (6, 0), (20, 13):
        requests = [client.start(key, **SMALL) for key in range(count)]
        client.channel.flush()
        world.gateway.channels[0].receive(client.channel.carrier.popleft())
        assert (
            sum(isinstance(seen, Overloaded) for seen in await outcomes(world, client, requests)) == refused
        )


async def test_a_half_started_call_that_comes_back_for_other_workers_fails_alone():
    world = await at_rest(World(random.Random(0), gang=True))
    client = world.clients[0]
    request = client.start(0, **SMALL)
    world.cut(to=world.pods[1].channel)
    while not world.runs:
        await world.step()
    world.kill_gateway()
    client.sent[request] = {"workers": "[7]"}, b""
    world.start_gateway()
    [lost] = await outcomes(world, client, [request])
    assert isinstance(lost, CallLost) and "out of range" in str(lost)
    [(values, _)] = await outcomes(world, client, [client.start(1, **SMALL)])
    assert sorted(values) == [0, 1, 2]


async def test_a_client_that_confirms_nothing_is_kept_waiting_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(held, "CLIENT_LIMIT", 2000)
    world = await at_rest(World(random.Random(0), gang=False))
    deaf, other = world.clients
    deaf.caller.on_note = lambda *_: None
    requests = [deaf.start(key, **SMALL) for key in range(200)]
    [(values, _)] = await outcomes(world, other, [other.start("other", **SMALL)])
    assert values[None] == [value("other", 0, 10)] and 4 <= len(world.runs) < 50

    deaf.caller.on_note = deaf.take_note
    deaf.take_note("receipt", None)
    assert [seen[0][None] for seen in await outcomes(world, deaf, requests)] == [
        [value(n, 0, 10)] for n in range(200)
    ]


async def test_lines_that_a_pod_could_not_keep_are_counted(monkeypatch):
    monkeypatch.setattr(replay, "LOG_LIMIT", 400)
    world = await at_rest(World(random.Random(0), gang=False))
    client = world.clients[0]
    reader = asyncio.create_task(client.read(client.start(0, **SMALL | {"lines": 10})))
    while not world.runs:
        await world.step()
    world.cut(to=client.channel)
    world.kill_gateway()
    await at_rest(world)
    world.start_gateway()
    await at_rest(world)
    [lines] = reader.result()[1].values()
    assert lines == [b"[aiokt dropped 7 lines that were not read in time]", b"7", b"8", b"9"]

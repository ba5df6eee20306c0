"""How calls are shared between a serving revision and its canary."""

import math
import random

import pytest

from aiokt_gateway.control.traffic_share import Canary
from aiokt_gateway.routing.split import TrafficSplit
from support.canaries import SplitService

pytestmark = pytest.mark.anyio


def share(revisions):
    return 100 * revisions.count(2) / len(revisions)


@pytest.mark.parametrize("burst", [1, 30, 1500], ids=["idle", "busy", "saturated"])
@pytest.mark.parametrize(("percent", "sizes"), [(10, (9, 1)), (10, (1, 1)), (50, (2, 2)), (90, (1, 9))])
async def test_a_canary_gets_its_share_under_any_load(monkeypatch, percent, sizes, burst):
    chance = random.Random(burst)
    service = SplitService(
        monkeypatch, Canary(percent), lambda _: (chance.expovariate(50), False), sizes=sizes
    )
    while service.ended < 1500:
        for _ in range(burst):
            service.call()
        service.run_until(service.now + 1000)
    assert share(service.started) == pytest.approx(percent, abs=2)


async def test_a_faster_canary_gets_no_more_than_its_share(monkeypatch):
    service = SplitService(monkeypatch, Canary(10), lambda revision: (1 if revision == 1 else 0.001, False))
    for _ in range(1000):
        service.call()
    service.run_until(1000)
    assert 8 <= share(service.started) <= 10.1


async def test_a_canary_that_hangs_holds_up_only_the_calls_that_it_has(monkeypatch):
    service = SplitService(
        monkeypatch, Canary(10), lambda revision: (0.01 if revision == 1 else math.inf, False)
    )
    for _ in range(500):
        service.call()
    service.run_until(1000)
    assert (service.ended, service.router.waiting) == (500 - 4, 0)


async def test_no_method_of_a_regular_pattern_is_spared(monkeypatch):
    service = SplitService(monkeypatch, Canary(10), lambda _: (0.001, False), sizes=(1, 1))
    service.run_steadily(100, 30)
    assert all(2 in service.started[place::10] for place in range(10))


async def test_a_key_stays_on_its_side_even_when_that_is_full(monkeypatch):
    service = SplitService(monkeypatch, Canary(10), lambda _: (1, False))
    split = service.router.split
    key = next(key for key in map(str, range(1000)) if split.side_of_key(key) is split.canary)
    for _ in range(20):
        service.call(affinity=key)
    service.call()
    service.run_until(100)
    assert service.started.count(2) == 20


def test_as_the_share_rises_keys_move_only_to_the_canary():
    split, keys, before = TrafficSplit(1, 2), [f"user-{n}" for n in range(5000)], set()
    for percent in 0, 10, 25, 50, 100:
        split.set_percent(percent)
        moved = {key for key in keys if split.side_of_key(key) is split.canary}
        assert before <= moved
        assert len(moved) / 50 == pytest.approx(percent, abs=0 if percent in (0, 100) else 2)
        before = moved

"""An automatic canary over ten minutes of a fake clock, and the sums behind its share."""

import math
import random

import pytest

from aiokt_gateway.control.traffic_share import Canary, replicas_for
from support.canaries import SplitService

pytestmark = pytest.mark.anyio

AUTOMATIC = Canary(5, automatic=True)


def tried(monkeypatch, *, seed=0, errors=(0, 0), seconds=(0.05, 0.05), per_second=10, length=600):
    chance = random.Random(seed)

    def answer(revision):
        return seconds[revision - 1] * chance.lognormvariate(0, 0.5), chance.random() < errors[revision - 1]

    service = SplitService(monkeypatch, AUTOMATIC, answer, sizes=(1, 1), capacity=100)
    service.run_steadily(per_second, length)
    return service


@pytest.mark.parametrize("per_second", [1, 10])
@pytest.mark.parametrize("rate", [1, 0.3])
async def test_a_bad_one_is_withdrawn_after_failing_under_two_percent_of_the_calls(
    monkeypatch, rate, per_second
):
    service = tried(monkeypatch, errors=(0, rate), per_second=per_second)
    assert service.ended >= 599 * per_second
    assert 0 < service.failed < 0.02 * service.ended
    assert "calls failed, against 0 of" in service.record.failure()


async def test_one_that_fails_only_now_and_then_is_never_promoted(monkeypatch):
    service = tried(monkeypatch, errors=(0, 0.05), per_second=20)
    assert service.record.failure() and service.failed < 0.02 * service.ended


@pytest.mark.parametrize("slower", [4, math.inf], ids=["slow", "hung"])
async def test_a_slow_one_is_withdrawn(monkeypatch, slower):
    service = tried(monkeypatch, seconds=(0.05, 0.05 * slower), length=120)
    assert "its calls' median is" in service.record.failure()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [0, 0.1])
async def test_one_that_is_no_worse_steps_up_to_its_promotion(monkeypatch, rate, seed):
    service = tried(monkeypatch, seed=seed, errors=(rate, rate), per_second=20, length=3600)
    assert service.record.canary.promoting
    assert service.now >= 3 * 60


async def test_it_waits_for_enough_calls_and_says_so(monkeypatch):
    service = tried(monkeypatch, per_second=1)
    assert service.record.canary.wanted == 5
    assert service.trial.note.startswith("waiting for 100 calls on each side")


async def test_one_with_no_replica_that_works_is_withdrawn(monkeypatch):
    service = tried(monkeypatch, length=1)
    service.replicas["2-0"].healthy, service.replicas["2-0"].trouble = False, "it cannot start"
    service.run_steadily(1, 2)
    assert service.record.failure().endswith("it has no replica that works: it cannot start")


async def test_a_held_one_that_is_down_gets_no_keys_until_it_is_back(monkeypatch):
    service = SplitService(monkeypatch, Canary(50), lambda _: (0.01, False), sizes=(1, 1))
    replica, percents = service.replicas["2-0"], []
    for replica.healthy, replica.trouble in (False, None), (False, "it cannot start"), (True, None):
        service.review()
        percents.append(service.router.split.percent)
    assert percents == [50, 0, 50] and service.record.failure() is None


@pytest.mark.parametrize(
    ("percent", "whole", "replicas"),
    [(10, 10, 1), (10, 30, 3), (11, 10, 2), (0, 10, 1), (100, 7, 7), (10, 0, 0)],
)
def test_each_side_is_scaled_for_its_share(percent, whole, replicas):
    assert replicas_for(percent, whole) == replicas


def test_a_share_rises_with_the_ready_replicas_and_falls_only_when_asked_to():
    canary, shares = Canary(50), []
    for ready in 0, 1, 2, 1, 5, 6:
        canary = canary.carried_by(ready, whole=10)
        shares.append(canary.reached)
    assert shares == [None, 10, 20, 20, 50, 50] and canary.is_held
    assert canary.asked_for(5).is_held and not canary.asked_for(60).is_held

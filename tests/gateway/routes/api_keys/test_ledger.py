"""Rate limits, on a clock that the test moves."""

import itertools

import pytest

from aiokt.wire.schema.tokens import TokenLimits
from aiokt_gateway.routes.api_keys.key import ApiKey
from aiokt_gateway.routes.api_keys.ledger import RateLedger


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def key_at(ledger, clock, rate="50/s"):
    return ApiKey("shop", "1", TokenLimits(("model",), None, rate), ledger, clock)


@pytest.mark.parametrize(
    ("rate", "calls", "seconds"), [("50/s", 50, 1), ("7/m", 7, 60), ("999999/h", 999999, 3600)]
)
def test_an_allowance_holds_one_period_and_comes_back_evenly(rate, calls, seconds):
    key = key_at(RateLedger(clock := Clock()), clock, rate)
    assert (key.take(calls - 1), key.take(5), key.take()) == (calls - 1, 1, 0)
    assert key.over_limit().retry_after == pytest.approx(seconds / calls, abs=0.001)
    clock.now += 3 * seconds / calls
    assert key.take(5) == 3
    clock.now += 10 * seconds
    assert key.take(2 * calls) == calls


@pytest.mark.parametrize("told_every", [2, 20, 500])
def test_a_flood_at_three_gateways_gets_the_rate_of_one(told_every):
    clock = Clock()
    ledgers = [RateLedger(clock) for _ in range(3)]
    keys, taken = [key_at(ledger, clock) for ledger in ledgers], []
    for millisecond in range(1, 30_001, 1):
        clock.now += 0.001
        if millisecond % 2 == 0:
            taken.append(sum(key.take(10) for key in keys))
        if millisecond % told_every == 0:
            news = [ledger.take_news() for ledger in ledgers]
            for teller, hearer in itertools.permutations(range(3), 2):
                ledgers[hearer].hear(news[teller])
    assert 30 * 50 <= sum(taken) <= 30 * 50 + 50 + 2 * 50 * told_every / 1000 + 3


def test_a_gateway_that_comes_later_learns_what_is_owed_and_counts_nothing_twice():
    clock = Clock()
    first, later = RateLedger(clock), RateLedger(clock)
    key_at(first, clock).take(20)
    first.take_news()
    key_at(first, clock).take(10)
    later.hear(first.summary())
    later.hear(first.summary())
    later.hear(first.take_news())
    assert key_at(later, clock).take(50) == 20


def test_only_a_flood_of_refusals_is_slowed_and_by_two_seconds_at_most():
    key = key_at(RateLedger(clock := Clock()), clock)
    pauses = [key.pause_before_refusal() for _ in range(1000)]
    assert not any(pauses[:4]) and pauses == sorted(pauses) and pauses[-1] == pytest.approx(2)
    clock.now += 3
    assert key.pause_before_refusal() == 0

"""Whether a canary's calls have gone worse than the serving revision's. Pure.

Each measure has three answers. It is no worse; it is worse, by more than chance could explain; or it looks
worse, and more calls must tell. The last never lets a canary step up.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from aiokt_gateway.routing.side import Outcomes

_MARGIN = 0.01  # of all calls
_FEWEST = 5  # bad calls, before any is held against it
_CHANCE = 1e-5  # at one look, and there is one each second
_QUANTILES = {"median": 0.5, "95th percentile": 0.95}
_SLOWER, _NOISE = 1.5, 0.01  # a factor, and seconds on top


class Judgement(NamedTuple):
    answer: Literal["passed", "worse", "wait"]
    reason: str


class _Rate(NamedTuple):
    bad: float
    of: int

    @property
    def share(self) -> float:
        return self.bad / self.of if self.of else 0.0


def judge(canary: Outcomes, serving: Outcomes, *, calls: int, time_left: float) -> Judgement:
    """It passes once each side has ended `calls`, and no time is left."""
    measures = list(_errors(canary, serving))
    if time_left <= 0:  # first calls are often slow
        measures += _latencies(canary, serving)
    doubts = [(own, base, why) for own, base, why in measures if own.share > base.share + _MARGIN]
    for own, base, why in doubts:
        if own.bad >= _FEWEST and _surprise(own, base) > -math.log(_CHANCE):
            return Judgement("worse", why)
    if min(canary.ended, serving.ended) < calls:
        had = f"it has ended {canary.ended:,}, and the serving revision {serving.ended:,}"
        return Judgement("wait", f"waiting for {calls:,} calls on each side: {had}")
    if time_left > 0:
        return Judgement("wait", "watching its calls until canary_interval has passed")
    if doubts:
        return Judgement("wait", f"waiting for more calls, since {doubts[0][2]}")
    return Judgement("passed", f"its last {canary.ended:,} calls went no worse than the others")


def _errors(canary: Outcomes, serving: Outcomes) -> Iterator[tuple[_Rate, _Rate, str]]:
    for what, own, base in (
        ("failed", canary.failed, serving.failed),
        (
            "failed, timed out or were cancelled",
            canary.failed + canary.cancelled,
            serving.failed + serving.cancelled,
        ),
    ):
        why = (
            f"{own:,} of its {canary.ended:,} calls {what}, "
            f"against {base:,} of {serving.ended:,} on the serving revision"
        )
        yield _Rate(own, canary.ended), _Rate(base, serving.ended), why


def _latencies(canary: Outcomes, serving: Outcomes) -> Iterator[tuple[_Rate, _Rate, str]]:
    for name, share in _QUANTILES.items():
        own, base = canary.quantile(share), serving.quantile(share)
        if own is not None and base is not None:
            slow, others = canary.count_slower(_SLOWER * base + _NOISE), serving.durations.total()
            why = f"its calls' {name} is {own:.3g} s, against {base:.3g} s on the serving revision"
            yield _Rate(slow, canary.durations.total()), _Rate((1 - share) * others, others), why


def _surprise(own: _Rate, base: _Rate) -> float:
    """The log of how much better two rates explain the counts than one does."""
    both = _Rate(own.bad + base.bad, own.of + base.of)
    return _log_likelihood(own) + _log_likelihood(base) - _log_likelihood(both)


def _log_likelihood(rate: _Rate) -> float:
    return sum(count * math.log(count / rate.of) for count in (rate.bad, rate.of - rate.bad) if count > 0)

"""What a service's calls add up to. Plain counters, cheap enough to touch on every call."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Sequence


def _in_each_decade(steps: Sequence[float], lowest: float, highest: float) -> tuple[float, ...]:
    bounds = (float(f"{step}e{power}") for power in range(-4, 5) for step in steps)
    return tuple(bound for bound in bounds if lowest <= bound <= highest)


# Three grids of seconds, each a part of the one before. The first is what is counted, in steps of up to 17%.
_STEPS = (1, 1.1, 1.25, 1.4, 1.5, 1.75, 2, 2.25, 2.5, 2.75, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 9)
_COUNTED_BOUNDS = _in_each_decade(_STEPS, 0.0001, 90_000)
FINE_BOUNDS = _in_each_decade((1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8), 0.001, 3000)
# Gateways of all releases exchange these, so they cannot change.
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PLACES = {bound: place for place, bound in enumerate(_COUNTED_BOUNDS)}


def quantile(share: float, counts: Sequence[int]) -> float | None:
    """Of `latency_counts`, or a difference between two of them. It is the middle of a step."""
    totals = list(itertools.accumulate(counts))
    if not totals[-1]:
        return None
    place = bisect_left(totals, share * totals[-1])
    edges = _COUNTED_BOUNDS[max(place - 1, 0) : place + 1]
    return sum(edges) / len(edges)


class CallStats:
    __slots__ = ("arrived", "ended", "failed", "last_active", "latency_counts", "latency_sum", "web_errors")

    def __init__(self) -> None:
        self.arrived = 0
        self.ended = 0
        self.failed = 0
        self.web_errors = 0  # a web app's own answers of 5xx
        self.latency_counts = [0] * (len(_COUNTED_BOUNDS) + 1)
        self.latency_sum = 0.0
        self.last_active = time.monotonic()

    @property
    def open(self) -> int:
        """Calls that are running or queued."""
        return self.arrived - self.ended

    @property
    def outcomes(self) -> int:
        """Calls that have ended for their callers. One that has timed out may still run."""
        return sum(self.latency_counts)

    def count_end(self, arrival: float, failed: bool) -> None:
        self.last_active = now = time.monotonic()
        self.ended += 1
        self.failed += failed
        self.latency_sum += now - arrival
        self.latency_counts[bisect_left(_COUNTED_BOUNDS, now - arrival)] += 1

    def count_failure_now(self, arrival: float) -> None:
        """Of a call that stays open until `count_late_end`, as its thread may run on for ever."""
        self.count_end(arrival, True)
        self.ended -= 1

    def count_late_end(self) -> None:
        self.last_active = time.monotonic()
        self.ended += 1

    def at_most(self, bounds: Sequence[float]) -> tuple[int, ...]:
        """How many calls took at most each of these, and then how many there were."""
        totals = list(itertools.accumulate(self.latency_counts))
        return *(totals[_PLACES[bound]] for bound in bounds), totals[-1]


class ApiKeyStats:
    """Of one API key at one service."""

    def __init__(self) -> None:
        self.calls = CallStats()
        self.jobs = 0  # and items of batches
        self.rate_limited = 0

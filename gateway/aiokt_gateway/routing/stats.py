"""What a service's calls add up to. Plain counters, cheap enough to touch on every call."""

import time
from bisect import bisect_left

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class CallStats:
    __slots__ = ("arrived", "ended", "failed", "last_active", "latency_counts", "latency_sum")

    def __init__(self) -> None:
        self.arrived = 0
        self.ended = 0
        self.failed = 0
        self.latency_counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.latency_sum = 0.0
        self.last_active = time.monotonic()

    @property
    def open(self) -> int:
        """Calls that are running or queued."""
        return self.arrived - self.ended

    def count_end(self, arrival: float, failed: bool) -> None:
        self.last_active = now = time.monotonic()
        self.ended += 1
        self.failed += failed
        self.latency_sum += now - arrival
        self.latency_counts[bisect_left(LATENCY_BOUNDS, now - arrival)] += 1


class ApiKeyStats:
    """Of one API key at one service."""

    def __init__(self) -> None:
        self.calls = CallStats()
        self.jobs = 0  # and items of batches
        self.rate_limited = 0

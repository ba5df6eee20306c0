"""One of the two revisions that share a service's calls, and how its calls have gone."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from aiokt_gateway.routing.stats import CallStats

_STEPS_PER_DOUBLING = 8
_SHORTEST = 1e-5


@dataclass
class Outcomes:
    """Durations are from the moment at which a replica was sent the call, since the queue is shared."""

    ended: int = 0
    failed: int = 0
    cancelled: int = 0
    durations: Counter[int] = field(default_factory=Counter)  # by the logarithm, rounded up

    def count_duration(self, seconds: float) -> None:
        self.durations[math.ceil(_STEPS_PER_DOUBLING * math.log2(max(seconds, _SHORTEST)))] += 1

    def including(self, running: Iterable[float]) -> "Outcomes":
        """With the ages of calls that run on, or a revision that hangs would look like one with no calls."""
        result = Outcomes(self.ended, self.failed, self.cancelled, self.durations.copy())
        for age in running:
            result.count_duration(age)
        return result

    def quantile(self, share: float) -> float | None:
        left = share * self.durations.total()
        for step, count in sorted(self.durations.items()):
            if (left := left - count) <= 0:
                return _seconds(step)
        return None

    def count_slower(self, seconds: float) -> int:
        return sum(count for step, count in self.durations.items() if _seconds(step - 1) >= seconds)


def _seconds(step: int) -> float:
    return math.pow(2, step / _STEPS_PER_DOUBLING)


class Side:
    def __init__(self, revision: int) -> None:
        self.revision = revision
        self.stats = CallStats()  # since the split began
        self.outcomes = Outcomes()  # since the share last changed
        self._running: dict[Hashable, float] = {}

    def ages(self, now: float) -> list[float]:
        return [now - start for start in self._running.values()]

    def begin(self, call: Hashable) -> None:
        self._running[call] = time.monotonic()

    def forget(self, call: Hashable) -> None:
        self._running.pop(call, None)

    def end(self, call: Hashable, *, failed: bool, cancelled: bool = False) -> None:
        if (start := self._running.pop(call, None)) is None:
            return
        self.stats.count_end(start, failed)
        self.outcomes.ended += 1
        self.outcomes.failed += failed
        self.outcomes.cancelled += cancelled and not failed
        self.outcomes.count_duration(time.monotonic() - start)

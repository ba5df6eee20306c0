"""A service's last quarter of an hour, so that a chart is filled when it is first looked at. No I/O."""

import math
import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from aiokt_gateway.routing.stats import quantile

SAMPLE_EVERY = 2.0
KEPT_SECONDS = 900
_SMOOTHING = 5  # samples. Over a shorter time, rates and quantiles only flicker
_RATES = "calls", "errors", "web_errors"


class Reading(NamedTuple):
    """What is not known is NaN."""

    time: float
    calls: float  # these four are totals
    errors: float
    web_errors: float
    restarts: float
    running: float
    queued: float
    ready: float
    desired: float
    cpu: float
    memory: float
    gpu: float
    gpu_memory: float
    p50: float = math.nan
    p99: float = math.nan


_PACKED = struct.Struct("4d11f")  # as objects, a thousand services' readings would take 200 MB


class LoadHistory:
    def __init__(self, began: float) -> None:
        self._began = began  # when the totals were zero, some seconds before the first reading
        self._packed = bytearray()
        self._latencies: deque[Sequence[int]] = deque(maxlen=_SMOOTHING)

    def __len__(self) -> int:
        return len(self._packed) // _PACKED.size

    def __getitem__(self, place: int) -> Reading:
        return Reading._make(_PACKED.unpack_from(self._packed, place * _PACKED.size))

    def add(self, reading: Reading, latency_counts: list[int]) -> None:
        if self and reading.time <= self[-1].time:  # the clock was put back
            del self._packed[self._place_after(reading.time - SAMPLE_EVERY / 2) * _PACKED.size :]
        earlier = self._latencies[0] if len(self._latencies) == _SMOOTHING else [0] * len(latency_counts)
        if earlier == latency_counts:
            self._latencies.append(earlier)
        else:
            recent = [now - then for now, then in zip(latency_counts, earlier, strict=True)]
            p50, p99 = (quantile(share, recent) or math.nan for share in (0.5, 0.99))
            reading = reading._replace(p50=p50, p99=p99)
            self._latencies.append(latency_counts.copy())
        self._packed += _PACKED.pack(*reading)
        if len(self) > KEPT_SECONDS / SAMPLE_EVERY:
            del self._packed[: _PACKED.size]

    def _place_after(self, time: float) -> int:
        return bisect_right(range(len(self)), time, key=lambda place: self[place].time)

    def before(self, now: Reading, seconds: float) -> Reading:
        """What to subtract from `now` to get the totals of so long a time, or of all that is kept."""
        if (place := len(self) - 1 - int(seconds / SAMPLE_EVERY)) >= 0:
            return self[place]
        if len(self) >= KEPT_SECONDS / SAMPLE_EVERY:
            return self[0]
        # Pods that were adopted had their restarts already.
        return (self[0] if self else now)._replace(time=self._began, calls=0, errors=0, web_errors=0)

    def points(self, since: float) -> list[dict[str, float | None]]:
        """The readings after a time, with rates in place of the totals of calls."""
        return [self._point(place) for place in range(self._place_after(since), len(self))]

    def _point(self, place: int) -> dict[str, float | None]:
        reading, earlier = self[place], self[max(place - _SMOOTHING, 0)]
        point, elapsed = reading._asdict(), reading.time - earlier.time
        for name in _RATES:
            point[name] = (point[name] - getattr(earlier, name)) / elapsed if elapsed else math.nan
        rounded = {name: None if math.isnan(value) else round(value, 5) for name, value in point.items()}
        return rounded | {"time": reading.time}

"""The time by which the gateway starts, expires and deletes things."""

import math
import sys
import time
from collections.abc import Callable

BELIEVED_AFTER = 600.0
_DRIFT = 5.0  # a smaller step is followed at once


def _elapsed() -> float:
    """Unlike `time.monotonic`, it counts the time for which a laptop sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_MONOTONIC)


class SteadyClock:
    """Seconds since the epoch, by a wall clock whose steps count only once they have lasted."""

    def __init__(
        self, wall: Callable[[], float] = time.time, elapsed: Callable[[], float] = _elapsed
    ) -> None:
        self._wall, self._elapsed = wall, elapsed
        self._offset = self._latest_offset = wall() - elapsed()
        self._unchanged_since = elapsed()

    def __call__(self) -> float:
        elapsed = self._elapsed()
        offset = self._wall() - elapsed
        if abs(offset - self._latest_offset) > _DRIFT:
            self._unchanged_since = elapsed
        self._latest_offset = offset
        if abs(offset - self._offset) <= _DRIFT or elapsed - self._unchanged_since >= BELIEVED_AFTER:
            self._offset = offset
        return elapsed + self._offset

    def is_disputed(self) -> bool:
        """Whether the wall clock, and so the age of a file, says otherwise just now."""
        self()
        return self._offset != self._latest_offset

    def for_deleting(self) -> float:
        """Before all times until it has proved steady, since a machine may start with a wrong clock."""
        is_proven = not self.is_disputed() and self._elapsed() - self._unchanged_since >= BELIEVED_AFTER
        return self() if is_proven else -math.inf

    def latest(self) -> float:
        """For a stamp from which an age is counted."""
        return max(self(), self._wall())


clock = SteadyClock()

"""When a service that has a rate limit may start its next call. No I/O.

Starts are spread evenly, so no window of the limit's length holds too many, wherever it begins. That also
leaves the next gateway nothing to know but that the last start is past.
"""

import heapq
import math

from aiokt.wire.schema.rates import parse_rate

_CATCH_UP = 0.02  # a timer may be this late at no cost, since a start may be this early
_MARGIN = 0.03  # added to the window: calls differ in how long they take to reach what is limited


class Pace:
    def __init__(self) -> None:
        self.interval = 0.0
        self._starts, self._window = 0, 0.0
        self._turn = 0  # numbers the starts
        self._last = -math.inf  # when the last was due
        self._not_before: list[tuple[int, float]] = []  # a heap of turns that must wait for a late one

    def set_limit(self, rate_limit: str) -> None:
        self._starts, seconds = parse_rate(rate_limit)
        self._window = seconds + _MARGIN
        self.interval = (self._window + _CATCH_UP) / self._starts

    def wait(self, now: float) -> float:
        """The seconds until the next turn, or 0."""
        while self._not_before and self._not_before[0][0] <= self._turn + 1:
            _, moment = heapq.heappop(self._not_before)
            self._last = max(self._last, moment + _CATCH_UP - self.interval)
        return max(self._last + self.interval - _CATCH_UP - now, 0.0)

    def take(self, now: float) -> int:
        """Gives the turn's number."""
        self._last = max(self._last + self.interval, now)
        self._turn += 1
        return self._turn

    def give_back(self, turn: int) -> None:
        """Its call never started. Only the last turn can be had again without crowding the later ones."""
        if turn == self._turn:
            self._turn -= 1
            self._last -= self.interval

    def start_late(self, turn: int, now: float) -> None:
        """Its call waited for its arguments, so its window begins only now."""
        heapq.heappush(self._not_before, (turn + self._starts, now + self._window))

    def assume_start(self, moment: float) -> None:
        """Another gateway may have started calls until then, and none later."""
        self._last = moment + _CATCH_UP

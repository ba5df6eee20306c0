"""How fast a batch's items end. No I/O."""

from collections import deque

_SECONDS = 30.0
_FEWEST_MARKS = 10  # so that the rate of slow items is taken over a longer time


class Throughput:
    def __init__(self, now: float) -> None:
        self._ended = 0
        self._marks = deque([(now, 0)])  # at most one a second: a time, and how many had ended by then

    def count(self, items: int, now: float) -> None:
        self._ended += items
        if items and now - self._marks[-1][0] >= 1:
            self._marks.append((now, self._ended))
            while len(self._marks) > _FEWEST_MARKS and now - self._marks[0][0] > _SECONDS:
                self._marks.popleft()

    def per_second(self, now: float) -> float | None:
        """None until an item has ended."""
        since, ended = self._marks[0]
        return (self._ended - ended) / (now - since) if self._ended and now > since else None

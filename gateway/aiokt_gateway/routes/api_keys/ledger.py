"""How much of its rate limit each API key has used. No I/O.

A key's state is one number: the time at which its allowance will be whole again. Each gateway keeps all
of them, decides by its own, and tells the others what it has let in. What several let in at one moment
is a debt, which the key then waits out. So no call waits for another gateway, and none is a key's home.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from aiokt.wire.protocol.endpoints import ignore

News = dict[str, dict[str, float]]  # "spent" or "owed": seconds of allowance, by key
_ROUNDING = 1e-3  # of one call


class Rate(NamedTuple):
    calls: int
    seconds: float

    @property
    def interval(self) -> float:
        return self.seconds / self.calls


class RateLedger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.on_news: Callable[[], None] = ignore  # there is something to tell, and there was not
        self._clock = clock
        self._whole_at: dict[str, float] = {}
        self._untold: dict[str, float] = {}

    def owed(self, key: str) -> float:
        """The seconds until its allowance is whole."""
        return max(self._whole_at.get(key, 0.0) - self._clock(), 0.0)

    def available(self, key: str, rate: Rate) -> int:
        return max(int((rate.seconds - self.owed(key)) / rate.interval + _ROUNDING), 0)

    def wait(self, key: str, rate: Rate) -> float:
        """The seconds until one call is available."""
        return max(self.owed(key) + rate.interval - rate.seconds, 0.0)

    def spend(self, key: str, seconds: float) -> None:
        self._add(key, seconds)
        had_news = bool(self._untold)
        self._untold[key] = self._untold.get(key, 0.0) + seconds
        if not had_news:
            self.on_news()

    def _add(self, key: str, seconds: float) -> None:
        self._whole_at[key] = max(self._whole_at.get(key, 0.0), self._clock()) + seconds

    def take_news(self) -> News:
        spent, self._untold = self._untold, {}
        return {"spent": spent}

    def summary(self) -> News:
        """For a gateway that has missed the news until now. What is untold it is about to hear."""
        return {"owed": {key: self.owed(key) - self._untold.get(key, 0.0) for key in self._whole_at}}

    def hear(self, news: News) -> None:
        for key, seconds in news.get("spent", {}).items():
            self._add(key, seconds)
        for key, seconds in news.get("owed", {}).items():
            self._add(key, max(seconds - self.owed(key), 0.0))

    def forget_idle(self) -> None:
        self._whole_at = {key: moment for key, moment in self._whole_at.items() if self.owed(key)}

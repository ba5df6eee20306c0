"""Holds a service's calls back for its rate limit, and says when one may start."""

import asyncio
import time
from collections.abc import Callable

from aiokt_gateway.routing.pace import Pace


class RateLimiter:
    def __init__(self, on_turn: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        self.limit: str | None = None
        self._pace = Pace()
        self._on_turn = on_turn
        self._clock = clock
        self._timer: asyncio.Handle | None = None

    @property
    def per_second(self) -> float:
        return 1 / self._pace.interval

    @property
    def is_holding(self) -> bool:
        """Whether a call has been told to wait for the next turn."""
        return self._timer is not None

    def set_limit(self, limit: str) -> None:
        if limit != self.limit:
            self.limit = limit
            self._pace.set_limit(limit)
            self.look_again()

    def has_turn(self) -> bool:
        """If not, `on_turn` is called once there is one. Until then no newcomer can take it."""
        if self._timer is None and (wait := self._pace.wait(self._clock())):
            self._timer = asyncio.get_running_loop().call_later(max(wait, 0.001), self.release)
        return self._timer is None

    def take(self) -> int:
        return self._pace.take(self._clock())

    def give_back(self, turn: int) -> None:
        self._pace.give_back(turn)
        self.look_again()

    def start_late(self, turn: int) -> None:
        self._pace.start_late(turn, self._clock())

    def assume_start(self, moment: float) -> None:
        self._pace.assume_start(moment)
        self.look_again()

    def look_again(self) -> None:
        """In a tick of its own, and so never in the middle of the router's work."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_soon(self.release)

    def release(self) -> None:
        self._timer = None
        self._on_turn()

"""Keeps a map's items in the client until the service is nearly ready for them.

An item that is still here has certainly not run, whatever becomes of gateways and pods, and takes up no
place in the service's queue.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable

from aiokt._client.connection.allowance import Allowance
from aiokt._client.connection.attempt import Attempt

# Beyond the service's room, so that no replica waits on the network: a few, and as many as ended lately.
_SPARE = 8
_LATELY = 0.25  # seconds
_MOST_COUNTED = 1024


class MapThrottle:
    def __init__(self, allowance: Allowance, submit: Callable[[Attempt], None]) -> None:
        self._allowance = allowance
        self.held: OrderedDict[Attempt, None] = OrderedDict()
        self._submit = submit
        self._out = 0
        self._ends: deque[float] = deque(maxlen=_MOST_COUNTED)

    def add(self, attempt: Attempt) -> None:
        if not self.held and self._has_room():
            self._let_through(attempt)
        else:
            self.held[attempt] = None
            self.drain()

    def drain(self) -> None:
        while self.held and self._has_room():
            attempt, _ = self.held.popitem(last=False)
            if not attempt.answer.done():  # a cancelled task withdraws its attempt only a tick later
                self._let_through(attempt)

    def withhold_place(self) -> Callable[[], None]:
        """Send one item fewer, until the function that this gives is called."""
        self._out += 1
        return self._release

    def _has_room(self) -> bool:
        allowance = self._allowance
        if allowance.share is not None:
            return self._out < max(allowance.share, 1) and not allowance.paused
        beyond = self._out - allowance.room - _SPARE
        if beyond >= 0:
            since = time.monotonic() - _LATELY
            while self._ends and self._ends[0] < since:
                self._ends.popleft()
        return beyond < len(self._ends) and not allowance.paused

    def _let_through(self, attempt: Attempt) -> None:
        self._out += 1
        attempt.at_end(self._release)
        self._submit(attempt)

    def _release(self) -> None:
        self._out -= 1
        self._ends.append(time.monotonic())
        if self.held:
            self.drain()

"""Divides a service's calls between its serving revision and a canary. No I/O.

Calls wait only for the side that has the larger share. When the smaller one is full, its calls go to the
larger. So a canary that hangs holds up no other call, and under any load gets no more than its share.
"""

import random
from collections.abc import Sequence

from aiokt_gateway.routing.balancers import Balancer, balancer, percentile_of
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.side import Side

_MOST_OWED = 20.0  # calls that the smaller side may make up for, once it has room again


class _Turns:
    """Gives an exact share, at uneven gaps: even ones might always fall on the same method."""

    def __init__(self) -> None:
        self._owed, self._due_at = 0.0, random.random()

    def is_due(self, share: float) -> bool:
        return share > 0 and self._owed + share >= self._due_at

    def count(self, share: float, *, taken: bool) -> None:
        self._owed = min(self._owed + share - taken, _MOST_OWED)
        if taken:
            self._due_at = random.random()


class TrafficSplit:
    def __init__(self, serving: int, canary: int) -> None:
        self.serving, self.canary = Side(serving), Side(canary)
        self.percent = 0.0  # the canary's
        self.larger, self.smaller = self.serving, self.canary
        self._smaller_share = 0.0
        self._calls, self._sessions = _Turns(), _Turns()
        self._replicas: dict[Side, Sequence[Destination]] = {}
        self._balance = ""
        self._balancers: dict[Side, Balancer[Destination]] = {}

    def set_percent(self, percent: float) -> None:
        if percent != self.percent:
            self.percent, self._smaller_share = percent, min(percent, 100 - percent) / 100
            sides = self.serving, self.canary
            self.larger, self.smaller = reversed(sides) if percent > 50 else sides
            self._calls, self._sessions = _Turns(), _Turns()

    def configure(self, balance: str, destinations: Sequence[Destination]) -> None:
        sides = self.serving, self.canary
        self._replicas = {side: [each for each in destinations if each.side is side] for side in sides}
        if balance != self._balance:
            self._balance, self._balancers = balance, {side: balancer(balance) for side in sides}

    def next_choice(self) -> tuple[Sequence[Destination], Balancer[Destination]]:
        """The replicas among which the next call is balanced, and how."""
        is_due = self._calls.is_due(self._smaller_share)
        has_room = is_due and any(each.in_flight < each.capacity for each in self._replicas[self.smaller])
        side = self.smaller if has_room else self.larger
        return self._replicas[side], self._balancers[side]

    def count_call(self, destination: Destination) -> None:
        self._calls.count(self._smaller_share, taken=destination.side is self.smaller)

    def side_of_key(self, key: str) -> Side:
        """As the canary's share rises, keys move only to it."""
        return self.canary if percentile_of(key) < self.percent else self.serving

    def side_of_next_session(self) -> Side:
        is_due = self._sessions.is_due(self._smaller_share) and bool(self._replicas[self.smaller])
        return self.smaller if is_due else self.larger

    def count_session(self, destination: Destination) -> None:
        self._sessions.count(self._smaller_share, taken=destination.side is self.smaller)

"""Calls that shared a worker when it died, run again in small groups until the cause dies alone.

A suspect has the options `apart`, the most calls that may run with it, and `apart_for`, the seconds for
which that holds. A replica that suspects use, or wait for, is closed: its capacity is set aside for them.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from aiokt.wire.errors import Error
from aiokt.wire.protocol.frames import Options
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.directory import ADDRESSING_OPTIONS, ReplicaDirectory
from aiokt_gateway.routing.origin import Origin

_REVIEW_EVERY = 0.1

Replicas = Sequence[Destination]


class Suspect(Protocol):
    call: int
    origin: Origin
    options: Options


C = TypeVar("C", bound=Suspect)
Sent = TypeVar("Sent", contravariant=True)


class QuarantineOwner(Protocol[Sent]):
    @property
    def destinations(self) -> Replicas: ...

    @property
    def directory(self) -> ReplicaDirectory: ...

    @property
    def gang(self) -> object: ...

    def has_turn(self) -> bool: ...

    def is_waited_for(self, destination: Destination) -> bool: ...

    def send(self, call: Sent, destination: Destination) -> None: ...

    def refill(self, freed: Destination) -> None: ...


class _Rerun(NamedTuple):
    replicas: Replicas
    company: int
    until: float


def _terms(call: Suspect) -> tuple[int, float]:
    return max(call.options["apart"], 1), call.options.get("apart_for", 0.0)


class Quarantine(Generic[C]):
    """`place` is the router's usual way to place a call, and `count_waiting` its count of those that wait."""

    def __init__(
        self,
        router: QuarantineOwner[C],
        place: Callable[[C], bool],
        count_waiting: Callable[[C, int], None],
        paused: Container[object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.waiting: dict[C, None] = {}
        self._router = router
        self._place = place
        self._count_waiting = count_waiting
        self._paused = paused  # the callers whose calls must wait
        self._clock = clock
        self._reruns: dict[C, _Rerun] = {}
        self._closed: dict[Destination, float] = {}  # since when
        self._due: asyncio.TimerHandle | None = None

    def is_due(self, call: C) -> bool:
        """Whether it is a suspect that has yet to be added."""
        return "apart" in call.options and call not in self.waiting

    def add(self, call: C) -> None:
        self._reruns.pop(call, None)
        self.waiting[call] = None
        self.review_soon()

    def remove(self, call: C) -> bool:
        return self.waiting.pop(call, False) is None

    def review_soon(self, delay: float = 0.0) -> None:
        """Once it has begun, it looks again by itself until every replica is open."""
        if self._due is not None:
            self._due.cancel()
        self._due = asyncio.get_running_loop().call_later(delay, self.review)

    def review(self) -> None:
        now = self._clock()
        self._reruns = {call: rerun for call, rerun in self._reruns.items() if call.call in call.origin.calls}
        needed = {each for rerun in self._reruns.values() if now < rerun.until for each in rerun.replicas}
        # The likeliest cause first, while the worker that has just restarted is still empty.
        for call in sorted(self.waiting, key=_terms):
            if call in self.waiting and call.origin not in self._paused and not self._try(call, needed, now):
                break
        opened = self._closed.keys() - needed
        _open(*opened)
        self._closed = {each: self._closed.get(each, now) for each in needed}
        self.keep_closed()
        if self.waiting or self._closed:
            self.review_soon(_REVIEW_EVERY)
        else:
            self._reruns.clear()
        for each in opened:
            self._router.refill(each)

    def keep_closed(self) -> None:
        """Also after the replicas' capacities have been set anew."""
        for each in self._closed:
            each.set_aside, each.capacity = each.slots, 0

    def let_in(self, call: C) -> bool:
        """Place a call that a suspect may be waiting for, if only the closing of replicas has kept it out."""
        with self._lifted():
            return bool(self._closed) and call.origin not in self._paused and self._place(call)

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        _open(*self._closed)
        try:
            yield
        finally:
            self.keep_closed()

    def _try(self, call: C, needed: set[Destination], now: float) -> bool:
        """Start it, or else add to `needed` the replicas that it is to wait for."""
        choices = self._choices(call)
        if len(choices) > 1 and len(needed) >= len(choices) // 2:  # the rest stay open for other calls
            choices = [choice for choice in choices if needed.issuperset(choice)] or choices
        for choice in choices:
            if all(self._has_room(each, call, now) for each in choice) and self._start(call, choice):
                company, seconds = _terms(call)
                self._reruns[call] = _Rerun(choice, company, now + seconds)
                needed.update(choice)
                return True
        unused = [choice for choice in choices if not needed.issuperset(choice)]
        needed.update(min(unused, key=self._distance, default=()))
        return False

    def _choices(self, call: C) -> list[Replicas]:
        """The sets of replicas that could run it."""
        options, everyone = call.options, self._router.destinations
        if self._router.gang is not None or "broadcast" in options:
            return [everyone] if everyone else []
        if ADDRESSING_OPTIONS.isdisjoint(options):
            return [[each] for each in everyone if self._router.is_waited_for(each)]
        try:
            home = self._router.directory.home(options)
        except (Error, ValueError):
            return [[]]  # to place it is to fail it
        return [[home]] if home else []

    def _start(self, call: C, choice: Replicas) -> bool:
        if not self._router.has_turn():
            return False
        with self._lifted():
            if choice is not self._router.destinations and ADDRESSING_OPTIONS.isdisjoint(call.options):
                self._router.send(call, choice[0])
            elif not self._place(call):
                return False
        if self.remove(call):
            self._count_waiting(call, -1)
        return True

    def _distance(self, choice: Replicas) -> tuple[int, bool]:
        return sum(each.in_flight for each in choice), choice[0] not in self._closed

    def _has_room(self, replica: Destination, call: C, now: float) -> bool:
        company, seconds = _terms(call)
        here = [rerun for rerun in self._reruns.values() if replica in rerun.replicas]
        suspects = [rerun.company for rerun in here if now < rerun.until]
        # Other calls may never end, so they are waited for only so long.
        others = replica.in_flight - len(here) if now - self._closed.get(replica, now) < seconds else 0
        return replica.in_flight < replica.slots and others + len(suspects) < min([company, *suspects])


def _open(*replicas: Destination) -> None:
    for each in replicas:
        each.set_aside, each.capacity = 0, each.slots

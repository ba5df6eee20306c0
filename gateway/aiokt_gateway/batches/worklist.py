"""Which of a batch's items are under way, which wait, and what each ending leads to. No I/O.

An item that is below `_next_item` and has no outcome is either open, under an attempt's number, or waiting.
The checkpoint says so, and is stored before any attempt in it is sent. So an attempt that it lacks is over,
or was never made.
"""

import heapq
from collections.abc import Iterable
from typing import Any

from aiokt.wire.calls.retrying import is_retriable, rerun_after
from aiokt.wire.calls.suspicion import Suspicion, suspicion_after_failure
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.batches import BatchSettings
from aiokt_gateway.store.batches import ItemOutcome

WAITING_LIMIT = 10_000  # past it, no further item is begun


class Worklist:
    def __init__(self, stops: int) -> None:
        self.open: dict[int, int] = {}  # items, by their attempts' numbers
        self.since: dict[int, int] = {}  # of the attempts of earlier drivers: the last stamp that theirs had
        self.stamp = 0  # that the last driver had
        self._stops = stops
        self._next_item, self._next_number = 0, 1
        self._waiting: list[tuple[float, int]] = []  # a heap of when each is due, and the item
        self._retries_used: dict[int, int] = {}
        self._suspicions: dict[int, Suspicion] = {}
        self._outcomes: list[ItemOutcome] = []

    @classmethod
    def load(cls, checkpoint: bytes | None, stops: int, now: float) -> "Worklist":
        """If the batch has been stopped since, its attempts were cancelled, and no retry counts as used."""
        work = cls(stops)
        if checkpoint is None:
            return work
        saved = plain.unpack(checkpoint)
        work._next_item, work._next_number = saved["next_item"], saved["next_number"]
        work.stamp = saved["stamp"]
        for number, item, count, since in saved["open"]:
            numbers = range(number, number + count)
            work.open.update(zip(numbers, range(item, item + count), strict=True))
            work.since.update(dict.fromkeys(numbers, since))
        work._waiting = sorted((now + pause, item) for item, pause in saved["waiting"])
        if saved["stops"] == stops:
            work._retries_used = dict(saved["retries_used"])
        else:
            work.add_due([work._close(number) for number in list(work.open)])
        return work

    def checkpoint(self, stamp: int, now: float) -> bytes:
        """It has been told of every attempt that was lost up to `stamp`. Pauses need no shared clock."""
        spans: list[list[int]] = []
        following = None
        for number, item in self.open.items():
            since = self.since.get(number, stamp)
            if (number, item, since) == following:
                spans[-1][2] += 1
            else:
                spans.append([number, item, 1, since])
            following = number + 1, item + 1, since
        saved: dict[str, Any] = {
            "stops": self._stops,
            "stamp": stamp,
            "next_item": self._next_item,
            "next_number": self._next_number,
            "open": spans,
            "waiting": [(item, max(due - now, 0)) for due, item in self._waiting],
            "retries_used": list(self._retries_used.items()),
        }
        return plain.pack(saved)

    @property
    def next_due(self) -> float:
        return self._waiting[0][0] if self._waiting else 0.0

    @property
    def is_crowded(self) -> bool:
        return len(self._waiting) >= WAITING_LIMIT

    def paused(self, now: float) -> int:
        return sum(due > now for due, _ in self._waiting)

    def add_due(self, items: Iterable[int]) -> None:
        for item in items:
            heapq.heappush(self._waiting, (0.0, item))

    def upcoming(self, total: int, now: float) -> int | None:
        """The item whose turn it is."""
        if self._waiting and self._waiting[0][0] <= now:
            return self._waiting[0][1]
        return self._next_item if self._next_item < total and not self.is_crowded else None

    def begin(self, item: int) -> int:
        """Gives the number of an attempt at the `upcoming` item."""
        if item == self._next_item:
            self._next_item += 1
        else:
            heapq.heappop(self._waiting)
        number, self._next_number = self._next_number, self._next_number + 1
        self.open[number] = item
        return number

    def options(self, item: int, settings: BatchSettings) -> Options:
        suspicion = self._suspicions.get(item)
        return {**settings.options} if suspicion is None else settings.options | suspicion.options

    def succeed(self, number: int, result: Payload) -> None:
        self._finish(ItemOutcome(self._close(number), False, result))

    def put_back(self, number: int) -> None:
        """It never started."""
        self.add_due([self._close(number)])

    def fail(self, number: int, failure: bytes, settings: BatchSettings, now: float) -> None:
        item = self._close(number)
        used = self._retries_used.get(item, 0)
        if settings.retries and (suspicion := suspicion_after_failure(failure, self._suspicions.get(item))):
            self._suspicions[item] = suspicion
            self.add_due([item])
        elif rerun := rerun_after(
            failure,
            retriable=is_retriable(failure, settings.retry_on),
            used=used,
            retries=settings.retries,
            pauses=settings.backoff,
        ):
            if rerun.uses_retry:
                self._retries_used[item] = used + 1
            heapq.heappush(self._waiting, (now + rerun.pause, item))
        else:
            self._finish(ItemOutcome(item, True, failure))

    def take_outcomes(self) -> list[ItemOutcome]:
        """They must be stored together with the next checkpoint."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _close(self, number: int) -> int:
        self.since.pop(number, None)
        return self.open.pop(number)

    def _finish(self, outcome: ItemOutcome) -> None:
        self._outcomes.append(outcome)
        self._retries_used.pop(outcome.item, None)
        self._suspicions.pop(outcome.item, None)

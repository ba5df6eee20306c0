"""Where calls come from, and what the gateway owes to a client that can resume them.

A pod holds a call until its client has the ending. To learn of that, the gateway sends a `receipt` note after
a run of endings, and the client sends it back.

A stamp is a moment in the life of the gateways: an epoch, then a count. A client that has been sent one has
been told of every call that was lost before it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.spans import Spans

_RECEIPT_EVERY = 0.02
_COUNT_BITS = 21
_BATCH = 20_000  # numbers in one note

CallLater = Callable[[float, Callable[[], None]], Any]


def epoch_of(stamp: int) -> int:
    return stamp >> _COUNT_BITS


class Origins:
    """All the callers of one gateway."""

    def __init__(self, epoch: int, call_later: CallLater) -> None:
        self.epoch = epoch
        self.stamp = epoch << _COUNT_BITS
        self.all: WeakSet[Origin] = WeakSet()
        self.clients: dict[str, Origin] = {}  # those that can resume, by name
        self.call_later = call_later
        self._told = self.stamp

    def next_stamp(self) -> int:
        """Clients hear of it a tick later, and so after the errors that are being sent to them now."""
        self.stamp += 1
        self.call_later(0, self._tell)
        return self.stamp

    def _tell(self) -> None:
        if self._told != self.stamp:
            self._told = self.stamp
            for client in self.clients.values():
                client.note("stamp", self.stamp)


class Origin(Callee):
    is_patient = False  # whether it sends again whatever the gateway turns back, as a batch does

    def __init__(
        self, origins: Origins, on_call: Callable[[Any, Frame], None], name: str | None = None
    ) -> None:
        super().__init__(on_call)
        self.name = name  # the same under every gateway. None: its calls end with this one
        self.returning = False  # whether it has yet to name some of the calls that it had open
        self.spans: Spans | None = None
        # By the service's name: why a call that came back, and had never started, may not start now.
        self.refusal_of_unstarted: Callable[[str], Exception | None] = lambda _: None
        self.origins = origins
        self._watchers: dict[int, list[Callable[[Frame], None]]] = {}
        self._ended: dict[Destination, list[int]] = {}
        self._asked: dict[Destination, list[int]] | None = None  # those whose receipt is on its way
        self._gone_for_good: bool | None = None  # None while its session lasts
        origins.all.add(self)
        if name is not None:
            origins.clients[name] = self

    def watch(self, call: int, on_end: Callable[[Frame], None]) -> None:
        """`on_end` sees the call's last frame before it is sent, and may change it."""
        self._watchers.setdefault(call, []).append(on_end)

    def finish(self, frame: Frame) -> None:
        if self._watchers:
            for on_end in self._watchers.pop(frame[1], ()):
                on_end(frame)
        if self.spans is not None:
            self.spans.end(frame)
        self.calls.pop(frame[1], None)
        self.send(frame)

    def release_when_told(self, destination: Destination, call: int) -> None:
        """Have the pod forget a call once the client has all that it is sent in this tick."""
        destination.undelivered += 1
        if (calls := self._ended.get(destination)) is not None:
            calls.append(call)
            return
        if not self._ended and self._asked is None:
            self.origins.call_later(_RECEIPT_EVERY, self._ask)
        self._ended[destination] = [call]

    def take_receipt(self) -> None:
        asked, self._asked = self._asked, None
        if asked is not None:
            self._release(asked, delivered=True)
            if self._ended:
                self.origins.call_later(_RECEIPT_EVERY, self._ask)

    def leave(self, *, for_good: bool) -> None:
        """Its session has ended. A client that did not say so may come back, and ask a later gateway."""
        self._gone_for_good = for_good
        if self.name is not None and self.origins.clients.get(self.name) is self:
            del self.origins.clients[self.name]
        asked, self._asked = self._asked, None
        self._release(asked or {}, delivered=for_good)
        self._ask()

    def _ask(self) -> None:
        ended, self._ended = self._ended, {}
        if self._gone_for_good is not None:
            self._release(ended, delivered=self._gone_for_good)
        else:
            self._asked = ended
            self.note("receipt", None)

    def _release(self, calls: dict[Destination, list[int]], *, delivered: bool) -> None:
        for destination, numbers in calls.items():
            for start in range(0, len(numbers), _BATCH):
                destination.caller.note("release", [self.name, numbers[start : start + _BATCH], delivered])
            destination.count_released(len(numbers), delivered=delivered)

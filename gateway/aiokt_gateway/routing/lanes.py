"""Sends one call to every worker of several replicas. Each worker answers in a lane of its own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from aiokt.wire.calls.fanout import LanedFanout
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs import plain
from aiokt.wire.protocol.frames import Frame
from aiokt_gateway.routing.call import RoutedCall
from aiokt_gateway.routing.destination import Destination, HeldPart

_turns = itertools.count()  # only their order matters


class _RoutedFanout(LanedFanout):
    """It takes the call's place, and so hears of its timeout."""

    def __init__(self, call: RoutedCall, summary: bytes) -> None:
        super().__init__(call.origin, call.frame, summary=summary)
        self._routed = call

    def on_request(self, frame: Frame) -> None:
        if self.failure is not None or not self._routed.takes_as_timeout(frame):
            super().on_request(frame)

    def _finish(self, frame: Frame) -> None:
        self._routed.explain(frame)
        super()._finish(frame)


def lanes_of(destinations: Sequence[Destination], first: int = 0) -> dict[Destination, range]:
    lanes = {}
    for destination in destinations:
        lanes[destination] = range(first, first := first + destination.processes)
    return lanes


def fan_out(
    call: RoutedCall,
    chosen: Collection[Destination],
    lanes: Mapping[Destination, range],
    held: Mapping[Destination, HeldPart] | None = None,
    progress: bytes = b"",
) -> LanedFanout | None:
    """Run the call on every process of `chosen`. Those in `held` have it already."""
    if not held and not call.begin():
        return None
    origin, first_lanes = call.origin, {each.name: lanes[each].start for each in lanes}
    turn = next(iter(held.values())).turn if held else (origin.origins.epoch, next(_turns))
    fanout = _RoutedFanout(call, plain.pack(first_lanes))

    def on_end(destination: Destination, _: Frame) -> None:
        if origin.name is not None:
            destination.undelivered += 1  # the call's own ending may be long in coming
        destination.release()
        if not fanout.branches:
            call.count_end(None if fanout.failure == CANCELLED else fanout.failure)
            for each in chosen if origin.name is not None else ():
                each.undelivered -= 1
                origin.release_when_told(each, call.call)
        call.router.refill(destination)

    for destination in chosen:
        own = lanes[destination]
        options = {**call.options, "lanes": own.start}
        if origin.name is not None:
            options["attempt"] = origin.name, call.call, own.start, len(own), len(chosen), *turn
        if held and destination in held:
            options["resume"] = progress
        destination.in_flight += 1
        fanout.add(destination.caller, own, options, partial(on_end, destination))
    return fanout

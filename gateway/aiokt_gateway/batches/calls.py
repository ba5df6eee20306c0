"""A batch's session with its service's router, and the calls that are open on it. No I/O.

It does what a client's session does. But what it has received is safe only once it is stored, so it gives
a receipt, and goes by a stamp, only after the commit of every ending that came before.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiokt.wire.calls.credit import Inflow, Outflow
from aiokt.wire.calls.retrying import STARTED, TIMED_OUT, overran
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.codecs.parts import size_of
from aiokt.wire.errors import Error, LimitExceeded
from aiokt.wire.protocol.endpoints import Caller, join
from aiokt.wire.protocol.frames import (
    BEGIN,
    CALL,
    CANCEL,
    CHUNK,
    CREDIT,
    ERROR,
    INLINE_LIMIT,
    ITEM,
    LANE,
    NOTE,
    OPEN,
    RESULT,
    Frame,
    Options,
)
from aiokt.wire.schema.batches import VALUE_LIMIT
from aiokt.wire.schema.resuming import KEEPS_NO_PART, Progress
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.routing.call import RoutedCall
from aiokt_gateway.routing.origin import Origin

_COMMIT_BYTES = 16 * 1024**2
_LARGE_AT_ONCE = 4  # results that get credit beyond their first window


class ItemEnding(NamedTuple):
    number: int
    data: Payload
    failed: bool = False
    unstarted: bool = False


class _ItemCall:
    __slots__ = ("_calls", "_has_ended", "_inflow", "_outflow", "_run_timeout", "_timer", "number", "size")

    def __init__(self, calls: "BatchCalls", number: int, arguments: bytes, run_timeout: float | None) -> None:
        self.number = number
        self.size = len(arguments)
        self._calls = calls
        self._run_timeout = run_timeout
        self._has_ended = False
        self._timer: asyncio.TimerHandle | None = None
        self._inflow: Inflow | None = None
        self._outflow: Outflow | None = None
        if self.size > INLINE_LIMIT:
            self._outflow = Outflow(calls.caller.send, number, 0, same_host=False)
            self._outflow.push(ITEM, arguments)

    def on_reply(self, frame: Frame) -> None:
        if not self._has_ended:
            try:
                self._take_in(frame)
            except (Error, TypeError) as error:
                self._abort(error)

    def _abort(self, error: Exception) -> None:
        self._end(ItemEnding(self.number, pack_failure(error), failed=True))
        self._calls.caller.send([CANCEL, self.number])

    def _time_run(self, limit: float, *, started: bool) -> None:
        """Here too, since a worker cannot answer for a thread that runs on."""
        if self._timer is not None:
            self._timer.cancel()
        if started:
            self._timer = asyncio.get_running_loop().call_later(limit, self._time_out, limit)

    def _time_out(self, limit: float) -> None:
        self._calls.caller.send([NOTE, self.number, TIMED_OUT, plain.pack(None)])
        self._abort(overran(limit))

    def _take_in(self, frame: Frame) -> None:
        kind = frame[0]
        if kind == RESULT:
            self._end(ItemEnding(self.number, self._incoming().value(None) if frame[2] is None else frame[2]))
        elif kind == ERROR:
            self._end(ItemEnding(self.number, frame[3], failed=True, unstarted=frame[2]))
        elif kind == CREDIT and self._outflow is not None:
            self._outflow.grant(frame[2])
        elif kind == BEGIN and sum(frame[2]) > VALUE_LIMIT:
            raise LimitExceeded(
                f"an item's result may hold at most {VALUE_LIMIT >> 20} MiB, "
                f"not {sum(frame[2]) / 2**20:.1f}; write it to a volume or a bucket, and return where it is"
            )
        elif kind in (BEGIN, CHUNK):
            self._incoming().accept(frame)
        elif kind == NOTE and frame[2] == STARTED and self._run_timeout is not None:
            self._time_run(self._run_timeout, started=plain.unpack(frame[3]))
        elif kind in (OPEN, LANE):
            raise TypeError(
                "an item of a batch must return one value, and not a generator or one for each rank"
            )

    def _incoming(self) -> Inflow:
        if self._inflow is None:
            self._inflow = Inflow(self._calls.repay_in_turn, self.number)
        return self._inflow

    def _end(self, ending: ItemEnding) -> None:
        self._has_ended, self._inflow = True, None
        if self._outflow is not None:
            self._outflow.stop()
        if self._timer is not None:
            self._timer.cancel()
        self._calls.ended(self, ending)


class BatchCalls:
    """Until `resumed`, pods keep all that they hold under this `name`."""

    def __init__(self, service: ServiceState, name: str, on_news: Callable[[], None]) -> None:
        self.stamp = self._latest_stamp = service.origins.stamp
        self.argument_bytes = 0  # of the calls that are open
        self.caller = Caller()
        self.caller.on_note = self._on_note
        self._service = service
        self._on_news = on_news
        self._origin = origin = Origin(service.origins, self._route, KEEPS_NO_PART + name)
        origin.returning = origin.is_patient = True
        join(self.caller, origin)
        self._endings: deque[ItemEnding] = deque()
        self._ending_bytes = 0
        self._credit_owed: dict[int, int] = {}  # by call, in the order of their turns
        self._receipt_asked = self._receipt_due = False

    @property
    def running(self) -> int:
        calls = self._origin.calls.values()
        return sum(isinstance(call, RoutedCall) and call.downstream is not None for call in calls)

    def send(
        self, number: int, method: str, request_id: str, options: Options, arguments: bytes, since: int | None
    ) -> None:
        """With `since`, an earlier gateway may have sent it."""
        self.caller.calls[number] = call = _ItemCall(self, number, arguments, options.get("run_timeout"))
        self.argument_bytes += call.size
        if since is not None:
            options["resume"] = plain.pack(Progress(since).dump())
        body = arguments if call.size <= INLINE_LIMIT else None
        self.caller.send([CALL, number, self._service.key.name, method, request_id, options, body])

    def resumed(self) -> None:
        if self._origin.returning:
            self._origin.returning = False
            self._service.wake()

    def set_backlog(self, items: int) -> None:
        self._service.router.set_backlog(self._origin, items)

    def take_endings(self) -> Iterator[ItemEnding]:
        """As many as one commit should hold. Once that is done, call `stored`."""
        taken = 0
        while self._endings and taken < _COMMIT_BYTES:
            ending = self._endings.popleft()
            taken += size_of(ending.data)
            yield ending
        self._ending_bytes -= taken
        if self._endings:
            self._on_news()
        else:
            self.stamp = self._latest_stamp
            self._receipt_due, self._receipt_asked = self._receipt_due or self._receipt_asked, False

    def stored(self) -> None:
        if self._receipt_due:
            self._receipt_due = False
            self._origin.take_receipt()
        self._repay()

    def close(self) -> None:
        """Cancel what is open, and let the pods forget all. A gateway that only hands over does not."""
        self._origin.close(Error("the batch has stopped"))
        self._origin.leave(for_good=True)
        self._service.router.backlogs.pop(self._origin, None)
        self._service.wake()

    def ended(self, call: _ItemCall, ending: ItemEnding) -> None:
        self.argument_bytes -= call.size
        self._endings.append(ending)
        self._ending_bytes += size_of(ending.data)
        if self._credit_owed and self._credit_owed.pop(call.number, None) is not None:
            self._repay()
        self._on_news()

    def repay_in_turn(self, credit: Frame) -> None:
        """Or a thousand large results would all be here at once."""
        self._credit_owed[credit[1]] = self._credit_owed.get(credit[1], 0) + credit[2]
        self._repay()

    def _repay(self) -> None:
        turns = _LARGE_AT_ONCE if self._ending_bytes < 2 * _COMMIT_BYTES else 0
        for number, credit in list(itertools.islice(self._credit_owed.items(), turns)):
            if credit:
                self._credit_owed[number] = 0
                self.caller.send([CREDIT, number, credit])

    def _route(self, origin: Origin, frame: Frame) -> None:
        if "resume" in frame[5]:
            self._service.resumer.resume(origin, frame)
        else:
            self._service.router.submit(origin, frame)

    def _on_note(self, topic: str, data: Any) -> None:
        if topic == "stamp":
            self._latest_stamp = data
        elif topic == "receipt":
            self._receipt_asked = True
        self._on_news()

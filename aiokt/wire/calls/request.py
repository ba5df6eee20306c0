"""A call, as the one who made it sees it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Self

from aiokt.wire.calls.credit import Inflow, Outflow, check_size
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.errors import Error, ProtocolError
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import (
    CALL,
    CANCEL,
    CREDIT,
    ENDINGS,
    ERROR,
    INLINE_LIMIT,
    ITEM,
    LANE,
    LOG,
    NOTE,
    OPEN,
    RESULT,
    Frame,
    Options,
)
from aiokt.wire.schema.resuming import NO_LANE, Progress


class Failed(Exception):
    """A call ended with an ERROR frame. The failure stays packed until someone needs the exception."""

    def __init__(self, failure: bytes, unstarted: bool) -> None:
        self.failure = failure
        self.unstarted = unstarted

    def exception(self) -> Exception:
        return unpack_failure(self.failure)

    def reraise(self) -> NoReturn:
        error = self.exception()
        raise error from error.__cause__  # the cause prints the remote frames


class Request:
    """`answer` gives the result, or None if a stream follows: then iterate for its items.

    Both raise Failed. A call that reaches several processes has one lane for each: their results and
    items come in order of arrival from `next_in_lane`, after `answer` has given None.
    """

    __slots__ = (
        "_caller",
        "_inflow",
        "_lanes",
        "_outflow",
        "_progress",
        "answer",
        "call",
        "ended",
        "on_end",
        "on_log",
        "on_note",
        "summary",
    )

    def __init__(self, caller: Caller, answer: "asyncio.Future[Payload | None]") -> None:
        self._caller = caller
        self._inflow: Inflow | None = None
        self._outflow: Outflow | None = None
        self._lanes: _Lanes | None = None
        self._progress: Progress | None = None
        self.answer = answer
        self.call = 0
        self.ended = False
        self.summary = b""  # the body of the RESULT that ended a stream
        self.on_log: Callable[[str, bytes], None] = ignore
        self.on_note: Callable[[str, Any], None] = ignore
        self.on_end: Callable[[Request], None] = ignore  # the callee is done with it, cancelled or not

    def start(
        self,
        service: str,
        method: str,
        request_id: str,
        options: Options,
        arguments: Payload,
        inline_limit: int = INLINE_LIMIT,
    ) -> None:
        """Send the call. Arguments over `inline_limit` wait here until a worker asks for them."""
        body = arguments if type(arguments) is bytes and len(arguments) <= inline_limit else None
        if body is None:
            check_size(arguments)
        self.call = self.call or self._caller.open(self)
        if body is None:
            self._outgoing().push(ITEM, arguments)
        self._caller.send([CALL, self.call, service, method, request_id, options, body])

    def resuming(self, options: Options, stamp: int) -> Options:
        """The options with which to `start` it again, on a session with the next gateway.

        `stamp` is the last that the lost one gave. The arguments go again from their start, if asked for.
        """
        if self._outflow is not None:
            self._outflow.stop()
            self._outflow = None
        progress = self._made_progress()
        progress.since = progress.since or stamp
        if self._lanes is not None:
            progress.values = self._lanes.settle()
        elif self._inflow is not None:
            progress.values = {NO_LANE: self._inflow.settle()}
        return {**options, "resume": plain.pack(progress.dump())}

    def _made_progress(self) -> Progress:
        if self._progress is None:
            self._progress = Progress()
        return self._progress

    def cancel(self) -> None:
        """Stop the call, and drop whatever else comes of it. Harmless once it has ended."""
        self.answer.cancel()
        if not self.ended:
            self._end(StopAsyncIteration())
            if self.call:
                self._caller.send([CANCEL, self.call])
        if self._inflow is not None:
            self._inflow.discard()

    async def send(self, item: Payload) -> None:
        """Send an item to the callee, which must be listening. Dropped if the call has ended."""
        if not self.ended:
            outflow = self._outgoing()
            outflow.push(ITEM, item)
            await outflow.drain()

    def note(self, topic: str, data: Any) -> None:
        self._made_progress().replies[topic] = body = plain.pack(data)
        self._caller.send([NOTE, self.call, topic, body])

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Payload]:
        return self._incoming().take()

    def unread(self) -> tuple[int, bool]:
        """How many items of a stream wait to be read, and whether the callee has to wait for that."""
        return self._inflow.unread() if self._inflow is not None else (0, False)

    @property
    def has_lanes(self) -> bool:
        return self._lanes is not None

    async def next_in_lane(self) -> tuple[int, bool, Payload]:
        """The next (lane, whether it is an item rather than a result, value). Ends like iteration."""
        assert self._lanes is not None
        return await self._lanes.take()

    def on_reply(self, frame: Frame) -> None:
        kind = frame[0]
        if not self.ended:
            if kind == RESULT and frame[2] is not None and not (self._inflow or self._outflow or self._lanes):
                self.ended = True
                if not self.answer.done():
                    self.answer.set_result(frame[2])
            else:
                try:
                    self._take_in(frame)
                except Error as error:
                    self._end(error)
                    self._caller.send([CANCEL, self.call])
        elif kind == NOTE:
            self._take_note(frame[2], frame[3])
        if kind in ENDINGS:
            self.on_end(self)

    def _take_in(self, frame: Frame) -> None:
        kind = frame[0]
        if kind == ITEM:
            self._incoming().accept(frame)
        elif kind == LOG:
            if len(frame) == 5:
                self._made_progress().lines[frame[2]] = frame[3]
            self.on_log(frame[2], frame[-1])
        elif kind == NOTE:
            progress = self._made_progress()
            progress.notes[frame[2]] = progress.notes.get(frame[2], 0) + 1
            progress.replies.pop(frame[2], None)
            self._take_note(frame[2], frame[3])
        elif kind == CREDIT:
            self._outgoing().grant(frame[2])
        elif kind == ERROR:
            self._end(Failed(frame[3], frame[2]))
        elif kind == RESULT:
            if self.answer.done():
                self.summary = frame[2] or b""
            else:
                self.answer.set_result(self._incoming().value(frame[2]))
            self._end(StopAsyncIteration())
        elif kind == OPEN:
            self._incoming()
            self._announce_stream()
        elif kind == LANE:
            self._lanes = self._lanes or _Lanes(self._caller.send, self.call)
            self._announce_stream()
            self._lanes.accept(frame[2], frame[3])
        else:
            self._incoming().accept(frame)

    def _take_note(self, topic: str, body: bytes) -> None:
        if not self.ended:
            self.on_note(topic, plain.unpack(body))

    def _announce_stream(self) -> None:
        if not self.answer.done():
            self.answer.set_result(None)

    def _end(self, ending: Exception) -> None:
        self.ended = True
        if not self.answer.done():
            self.answer.set_exception(ending)
        if self._outflow is not None:
            self._outflow.stop()
        if self._lanes is not None:
            self._lanes.end(ending)
        if self._inflow is not None:
            self._inflow.end(ending)

    def _incoming(self) -> Inflow:
        if self._inflow is None:
            self._inflow = Inflow(self._caller.send, self.call)
            if self.ended:
                self._inflow.end(StopAsyncIteration())
        return self._inflow

    def _outgoing(self) -> Outflow:
        if self._outflow is None:
            self._outflow = Outflow(self._caller.send, self.call, 0, same_host=self._caller.same_host)
        return self._outflow


class _Lanes:
    """The answers of several processes to one call, each under a window of its own."""

    def __init__(self, send: Callable[[Frame], None], call: int) -> None:
        self._send = send
        self._call = call
        self._inflows: dict[int, Inflow] = {}
        self._resultless: set[int] = (
            set()
        )  # streams, and lanes whose result may come again after a resumption
        # Bounded by the lanes' windows. An item stays in its lane until it is read.
        self._arrivals: asyncio.Queue[tuple[int, Payload | None] | Exception] = asyncio.Queue()

    def accept(self, lane: int, frame: Frame) -> None:
        if lane not in self._inflows:
            self._inflows[lane] = Inflow(lambda credit: self._send([LANE, self._call, lane, credit]), 0)
        kind = frame[0]
        if kind == OPEN:
            self._resultless.add(lane)
        elif kind == RESULT:
            if lane not in self._resultless:
                self._resultless.add(lane)
                self._arrivals.put_nowait((lane, self._inflows[lane].value(frame[2])))
        elif kind in (ERROR, LOG, NOTE, CREDIT):
            raise ProtocolError("a lane holds only values")
        else:
            self._inflows[lane].accept(frame)
            if kind == ITEM:
                self._arrivals.put_nowait((lane, None))

    def settle(self) -> dict[int, int]:
        return {lane: inflow.settle() for lane, inflow in self._inflows.items()}

    def end(self, ending: Exception) -> None:
        self._arrivals.put_nowait(ending)

    async def take(self) -> tuple[int, bool, Payload]:
        arrival = await self._arrivals.get()
        if isinstance(arrival, Exception):
            self._arrivals.put_nowait(arrival)
            raise arrival
        lane, result = arrival
        return (lane, True, await self._inflows[lane].take()) if result is None else (lane, False, result)

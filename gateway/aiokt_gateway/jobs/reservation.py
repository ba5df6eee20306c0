"""A job's place in its service: a call that waits its turn like any other, and starts nothing by itself."""

import asyncio
from collections.abc import Callable

from aiokt.wire.calls.credit import Outflow
from aiokt.wire.calls.retrying import TIMED_OUT
from aiokt.wire.codecs import plain
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import CALL, CANCEL, CREDIT, ERROR, ITEM, NOTE, RESULT, Frame, Options
from aiokt.wire.schema.waits import job_wait
from aiokt_gateway.store.jobs import StoredJob


class Reservation:
    def __init__(self, ingress: Caller, job: StoredJob, options: Options) -> None:
        self.holders: dict[str, str] = {}
        self.failure: bytes | None = None
        self.ended = False
        self.on_failure: Callable[[bytes], None] = ignore
        self.is_brief = False  # its one pod says on this call how the job went, if that is soon said
        self._result: bytes | None = None
        self._is_decided = self._is_told = False
        self._waiter: asyncio.Future[None] | None = None
        self._ingress = ingress
        self._call = call = ingress.open(self)
        self._outflow = Outflow(ingress.send, call, 0, same_host=False)
        options = {**job.settings.options, **options, "wait": job_wait(job.id), "brief": True}
        ingress.send([CALL, call, job.service, job.method, job.settings.request_id or job.id, options, None])

    async def decision(self) -> None:
        """Until every holder is known, or it has failed."""
        while not (self._is_decided or self.ended):
            await self._news()

    async def result(self) -> bytes | None:
        """None means that the pod has more to tell, and must be asked."""
        while not (self._is_told or self.ended):
            await self._news()
        return self._result

    async def release(self) -> None:
        """Of a job whose `result` is stored."""
        self._outflow.push(ITEM, b"")
        while not self.ended:
            await self._news()

    def _news(self) -> "asyncio.Future[None]":
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def start(self, timeout: float | None, arguments: bytes) -> None:
        self._outflow.push(ITEM, plain.pack([timeout, arguments]))

    def time_out(self) -> None:
        """Have it counted as a failure, however its pod ends it."""
        if not self.ended:
            self._ingress.send([NOTE, self._call, TIMED_OUT, plain.pack(None)])

    def cancel(self) -> None:
        if not self.ended:
            self._ingress.send([CANCEL, self._call])

    def on_reply(self, frame: Frame) -> None:
        kind = frame[0]
        if kind == NOTE and frame[2] == "holder":
            pod, life, *brief = plain.unpack(frame[3])
            self.holders[pod] = life
            self.is_brief = bool(brief) and len(self.holders) == 1
            return
        if kind == NOTE and frame[2] in ("result", "watch"):
            self._is_told, self._result = True, plain.unpack(frame[3])
        elif kind == CREDIT:  # a gang gives none until all its members have
            self._outflow.grant(frame[2])
            self._is_decided = True
        elif kind in (RESULT, ERROR):
            self.ended = True
            self._outflow.stop()
            if kind == ERROR:
                self.failure = frame[3]
                self.on_failure(frame[3])
            self.on_failure = ignore  # a circle, which would be left to the garbage collector
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

"""A job's place in its service: a call that waits its turn like any other, and starts nothing by itself."""

import asyncio
from collections.abc import Callable

from aiokt.wire.calls.credit import Outflow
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
        self.decided = asyncio.Event()  # every holder is known, or it has failed
        self._ingress = ingress
        self._call = call = ingress.open(self)
        self._outflow = Outflow(ingress.send, call, 0, same_host=False)
        options = {**job.settings.options, **options, "wait": job_wait(job.id)}
        ingress.send([CALL, call, job.service, job.method, job.settings.request_id, options, None])

    def start(self, timeout: float | None, arguments: bytes) -> None:
        self._outflow.push(ITEM, plain.pack([timeout, arguments]))

    def cancel(self) -> None:
        if not self.ended:
            self._ingress.send([CANCEL, self._call])

    def on_reply(self, frame: Frame) -> None:
        kind = frame[0]
        if kind == NOTE and frame[2] == "holder":
            pod, life = plain.unpack(frame[3])
            self.holders[pod] = life
        elif kind == CREDIT:  # a gang gives none until all its members have
            self._outflow.grant(frame[2])
            self.decided.set()
        elif kind in (RESULT, ERROR):
            self.ended = True
            self._outflow.stop()
            self.decided.set()
            if kind == ERROR:
                self.failure = frame[3]
                self.on_failure(frame[3])

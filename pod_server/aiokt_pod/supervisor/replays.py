"""Broadcasts that every worker must have run before it takes calls, also one that started later."""

import asyncio
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.replayed import map_value, way_out
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.codecs import Payload, dataclass_codec
from aiokt.wire.codecs.failures import failure_text
from aiokt.wire.errors import StartupError
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore, join
from aiokt.wire.protocol.frames import RESULT, Frame
from aiokt.wire.schema.loading import ReplayedCall
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt.wire.storage.blobs import BlobStore
from aiokt_pod.supervisor.process import WorkerProcess


class ReplayStore:
    """The pod's own copy, so that a worker can restart while there is no gateway."""

    def __init__(self, directory: Path) -> None:
        self.calls: dict[ReplayedCall, Payload] = {}  # in the order in which they were made
        self.on_change: Callable[[], None] = ignore
        self._blobs = BlobStore(directory, durable=False)

    async def missing(self, digests: Any) -> list[str]:
        return await asyncio.to_thread(self._blobs.missing, digests)

    async def write(self, upload: str, pieces: Any) -> None:
        await asyncio.to_thread(self._blobs.write, upload, pieces)

    async def set(self, calls: Any) -> None:
        wanted = [dataclass_codec.load(ReplayedCall, call, strict=False) for call in calls]
        self.calls = await asyncio.to_thread(self._keep_only, wanted)
        self.on_change()

    def _keep_only(self, calls: list[ReplayedCall]) -> dict[ReplayedCall, Payload]:
        mapped = {call: map_value(self._blobs.path(call.digest)) for call in calls}
        self._blobs.collect({call.digest for call in calls}, older_than=0)
        return mapped


class WorkerReplays:
    """What one worker process has run of them."""

    def __init__(
        self, store: ReplayStore, worker: WorkerProcess, spec: ServiceSpec, found: Interface
    ) -> None:
        self._store = store
        self._worker = worker
        self._codecs = spec.allowed_serialization
        self._is_gang = spec.distribution is not None
        self.interface = found  # an edit may change it
        self._last_run: dict[str, str] = {}  # by method: the digest, where it is known which ran last
        self._settled: dict[str, str] = {}  # likewise. A broadcast that is not kept yet may have followed it
        self._running: Counter[str] = Counter()
        self._begun: Counter[str] = Counter()
        self._one_ended = asyncio.Event()
        self._caller = Caller()
        join(self._caller, Callee(lambda callee, frame: Relay(callee, frame).forward(worker)))

    def due(self) -> list[ReplayedCall]:
        methods = {} if self._is_gang else self.interface.methods
        calls = [call for call in self._store.calls if call.method in methods]
        self._settled |= {call.method: call.digest for call in calls if self._has_run(call)}
        return [call for call in calls if self._settled.get(call.method) != call.digest]

    def watch(self, method: str, digest: str) -> Callable[[Frame], None]:
        """Such a call begins. Gives what to tell its ending to."""
        is_alone = not self._running[method]
        self._running[method] += 1
        self._begun[method] = number = self._begun[method] + 1
        self._last_run.pop(method, None)

        def on_end(frame: Frame) -> None:
            self._running[method] -= 1
            if frame[0] == RESULT and is_alone and self._begun[method] == number:
                self._last_run[method] = digest
            self._one_ended.set()

        return on_end

    async def catch_up(self) -> None:
        """Run those that are due now. Raises StartupError."""
        for call in self.due():
            while self._running[call.method]:
                self._one_ended.clear()
                await self._one_ended.wait()
            if call in self.due():
                await self._run(call)

    def _has_run(self, call: ReplayedCall) -> bool:
        return self._last_run.get(call.method) == call.digest

    async def _run(self, call: ReplayedCall) -> None:
        if call.codec not in self._codecs:
            raise _failure(call, f"the service no longer allows {call.codec}")
        if not self._worker.connected:
            raise _failure(call, "the worker has ended")
        request = Request(self._caller, asyncio.get_running_loop().create_future())
        on_end = self.watch(call.method, call.digest)
        request.start("", call.method, "replay", {"codec": call.codec}, self._store.calls[call])
        try:
            if await request.answer is None:
                raise _failure(call, "it is now a generator")
        except Failed as failed:
            raise _failure(call, *failure_text(failed.failure)) from None
        finally:
            request.cancel()
        on_end([RESULT])


def _failure(call: ReplayedCall, why: str, traceback: str | None = None) -> StartupError:
    what = f"the last broadcast of {call.method}" if call.method else "the last broadcast"
    error = StartupError(f"Replaying {what} failed: {why}. {way_out(call.method)}")
    error.remote_traceback = traceback and f"{traceback.rstrip()}\n{error}"
    return error

"""Which processes a pool's worker has: one for each snapshot in use, a few idle ones, and a spare."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, MethodNotFound, StartupError
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame
from aiokt.wire.schema.pools import SnapshotName
from aiokt.wire.storage.removal import remove_tree
from aiokt_pod.worker.assignment import Assignment, Preload
from aiokt_pod.worker.cuda_errors import UNUSABLE
from aiokt_pod.worker.pool import snapshots
from aiokt_pod.worker.pool.process import FunctionProcess, PoolCall, function_process

_IDLE_PROCESSES = 4
_IDLE_FOR = 600.0
_STOP_TIMEOUT = 3.0  # for its atexit handlers


class _Slot:
    """A process, from before it is given a snapshot until it is dismissed."""

    def __init__(self) -> None:
        self.taken = asyncio.Event()
        self.snapshot_ids: set[str] = set()  # those of the calls that came before it had loaded
        self.dismissed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.process: FunctionProcess | None = None  # once it has loaded
        self.calls: dict[PoolCall, None] = {}  # in their order
        self.idle_timer: asyncio.TimerHandle | None = None
        self.task: asyncio.Task[None]


class PoolHost:
    def __init__(self, assignment: Assignment, tasks: asyncio.TaskGroup) -> None:
        self._assignment = assignment
        self._tasks = tasks
        self._directory = Path(assignment.project_path[0], ".snapshots")  # which the pod's workers share
        self._slots: dict[str, _Slot] = {}  # by digest; the last was called last
        self._leaving: set[asyncio.Task[None]] = set()
        self._spare: _Slot | None = self._new_slot()
        self._is_closed = False

    def start(self, callee: Callee, frame: Frame) -> None:
        if "code" not in frame[5]:
            why = f"{self._assignment.service} is a pool, and has no function of its own; use pool.fn(...)"
            callee.fail(frame[1], MethodNotFound(why))
            return
        name = SnapshotName.parse(frame[5]["code"])
        slot = self._slots.pop(name.digest) if name.digest in self._slots else self._take_spare()
        self._slots[name.digest] = slot
        if slot.idle_timer is not None:
            slot.idle_timer.cancel()
        slot.calls[call := PoolCall(callee, frame, lambda call: self._forget(slot, call))] = None
        if slot.process is None:
            slot.snapshot_ids.add(name.id)
        else:
            _forward(call, slot.process)

    def set_draining(self, draining: bool) -> None:
        for process in filter(None, (slot.process for slot in self._slots.values())):
            process.note("draining", draining)

    def close(self) -> None:
        self._is_closed = True
        for slot in filter(None, [*self._slots.values(), self._spare]):
            self._dismiss(slot)

    def _new_slot(self) -> _Slot:
        slot = _Slot()
        slot.task = self._tasks.create_task(self._keep(slot))
        return slot

    def _take_spare(self) -> _Slot:
        slot, self._spare = self._spare or self._new_slot(), None
        slot.taken.set()
        self._limit_idle(0 if self._assignment.has_gpus else _IDLE_PROCESSES)  # they hold the GPUs' memory
        return slot

    def _forget(self, slot: _Slot, call: PoolCall) -> None:
        slot.calls.pop(call, None)
        if not slot.calls and not slot.dismissed.done():
            slot.idle_timer = asyncio.get_running_loop().call_later(_IDLE_FOR, self._dismiss, slot)
            self._limit_idle(1 if self._assignment.has_gpus else _IDLE_PROCESSES)

    def _limit_idle(self, most: int) -> None:
        if len(self._slots) > most:
            for slot in [slot for slot in reversed(self._slots.values()) if not slot.calls][most:]:
                self._dismiss(slot)

    def _dismiss(self, slot: _Slot) -> None:
        if slot.dismissed.done():
            return
        slot.dismissed.set_result(None)
        self._slots = {digest: each for digest, each in self._slots.items() if each is not slot}
        self._spare = None if slot is self._spare else self._spare
        if slot.idle_timer is not None:
            slot.idle_timer.cancel()
        self._leaving.add(slot.task)
        slot.task.add_done_callback(self._leaving.discard)

    async def _keep(self, slot: _Slot) -> None:
        try:
            if why := await self._run(slot, self._assignment.to_preload()):
                print(f"preload was not used: {why}")
                await self._run(slot, None)
        except OSError as error:
            self._fail(slot, StartupError(f"Cannot start a process in {self._assignment.replica}: {error}"))

    async def _run(self, slot: _Slot, preload: Preload | None) -> str | None:
        """One process's life. Gives why, if what it preloaded is of no use and the slot needs another."""
        directory = self._directory / os.urandom(6).hex()
        unfit: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        try:
            async with function_process(self._assignment.env, self._assignment.replica) as process:
                process.on_note = lambda topic, _: self._dismiss(slot) if topic == UNUSABLE else None
                loading = self._tasks.create_task(self._load(slot, process, directory, preload, unfit))
                endings: list[asyncio.Future[Any]] = [slot.dismissed, process.ended, unfit]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                if unfit.done():
                    return unfit.result()
                self._dismiss(slot)
                loading.cancel()
                await asyncio.wait([loading])
                if slot.process is not None:
                    process.note("stop", None)
                    await asyncio.wait([process.ended], timeout=_STOP_TIMEOUT)
            self._fail(slot, StartupError(f"{process.closed} while it was loading"))
            return None
        finally:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(remove_tree, directory)

    async def _load(
        self,
        slot: _Slot,
        process: FunctionProcess,
        directory: Path,
        preload: Preload | None,
        unfit: "asyncio.Future[str]",
    ) -> None:
        try:
            answer = await operate(process, "preload", dataclass_codec.dump(preload)) if preload else {}
            if "unfit" not in answer:
                await slot.taken.wait()
                assignment = await snapshots.fetch(slot.snapshot_ids, directory, self._assignment)
                if self._assignment.has_gpus and self._leaving:
                    await asyncio.wait(self._leaving)
                answer = await operate(process, "load", dataclass_codec.dump(assignment))
            if "unfit" in answer:
                return unfit.set_result(answer["unfit"])
        except Error as error:
            self._fail(slot, error)
        except (OSError, ValueError) as error:
            self._fail(slot, StartupError(f"Cannot put the function's files in {directory}: {error}"))
        else:
            slot.process = process
            for call in list(slot.calls):
                _forward(call, process)
        if self._spare is None and not self._is_closed:  # only now, since its start would slow the load
            self._spare = self._new_slot()

    def _fail(self, slot: _Slot, error: Error) -> None:
        self._dismiss(slot)
        failure = pack_failure(error, pod_name=self._assignment.replica)
        for call in list(slot.calls):
            call.fail(failure)


def _forward(call: PoolCall, process: FunctionProcess) -> None:
    if process.closed is None:
        call.forward(process)
    else:
        call.fail(pack_failure(process.closed))


@contextlib.asynccontextmanager
async def hosting(assignment: Assignment) -> AsyncIterator[PoolHost]:
    async with asyncio.TaskGroup() as tasks:
        with contextlib.closing(PoolHost(assignment, tasks)) as host:
            yield host

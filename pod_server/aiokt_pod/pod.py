"""The pod's workers, active, staged and leaving, and the operations that move them along."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from aiokt.wire import shapes
from aiokt.wire.blobs import BlobStore
from aiokt.wire.errors import DeploySuperseded, PodTerminatedError, ProtocolError, ServiceHealthError
from aiokt.wire.frames import Frame
from aiokt.wire.loading import Load, PodState
from aiokt.wire.operations import PEER, Performer
from aiokt.wire.sides import Callee
from aiokt_pod.children import run_shell
from aiokt_pod.crew import Crew
from aiokt_pod.jobs import Jobs
from aiokt_pod.journal import Journal
from aiokt_pod.launch import Launcher
from aiokt_pod.process import Nursery
from aiokt_pod.seat import Surroundings
from aiokt_pod.settings import Settings
from aiokt_pod.stock import Stock


class Pod:
    def __init__(
        self, settings: Settings, journal: Journal, nursery: Nursery, on_change: Callable[[], None]
    ) -> None:
        self.nursery = nursery
        self.jobs = Jobs(settings.name, self.take_call)
        self.active: Crew | None = None
        self._staged: Crew | None = None
        self._loading: asyncio.Task[None] | None = None
        self._leaving: dict[asyncio.Task[None], Crew] = {}
        self._closing = False
        self._name = settings.name
        self._on_change = on_change
        self._around = Surroundings(self.nursery, journal, on_change)
        stock = Stock(BlobStore(settings.blobs, durable=False))
        self._launcher = Launcher(settings, stock, journal)
        self._performer = Performer(self._perform)
        self.operations: dict[str, Callable[..., Coroutine[Any, Any, Any]]] = {
            "blobs.missing": stock.missing,
            "blobs.write": stock.write,
            "load": self._load,
            "activate": self._activate,
            "discard": self._discard,
            "unload": self._unload,
            "halt": self._halt,
            "restart": self._restart,
            "exec": self._exec,
        }

    def state(self) -> PodState:
        active, staged = self.active, self._staged
        seats = active.seats if active else []
        causes = [seat.cause for seat in seats if seat.cause]
        described = staged or active
        return PodState(
            active=active.load.key if active else None,
            staged=staged.load.key if staged else None,
            leaving=bool(self._leaving),
            interface=described.seats[0].interface if described else None,
            workers=0 if self._closing else len(seats) - len(causes),
            cause="The pod is shutting down" if self._closing else next(iter(causes), None),
            crashed=not self._closing and any(seat.crashed for seat in seats),
            halted=not self._closing and any(seat.halted for seat in seats),
            restarts=self._around.restarts,
            faults=sum(seat.faults for seat in seats),
            models=tuple(dict.fromkeys(model for seat in seats for model in seat.models)),
        )

    def take_call(self, gateway: Callee, frame: Frame) -> None:
        crew = self.active
        if frame[2] == PEER:
            self._performer.start(gateway, frame)
        elif "job" in frame[5]:
            self.jobs.reserve(gateway, frame)
        elif crew is not None and (refusal := crew.refusal(frame[5])) is not None:
            refusal.pod_name = self._name
            gateway.fail(frame[1], refusal)
        elif crew is None or self._closing or not crew.forward(gateway, frame):
            state = self.state()
            gateway.note("state", shapes.dump(state))
            error = ServiceHealthError(
                f"{self._name} cannot take calls. {state.cause or 'Nothing is loaded'}"
            )
            gateway.fail(frame[1], error, unstarted=True)

    def take_note(self, topic: str, data: Any) -> None:
        if topic == "ending":
            self._around.ending = str(data)
        elif topic == "draining" and self.active is not None and not self._closing:
            for worker in filter(None, (seat.worker for seat in self.active.seats)):
                worker.note("draining", bool(data))

    async def aclose(self) -> None:
        self._closing = True
        self._around.ending = self._around.ending or "Terminated"
        self.nursery.drop_spare()
        await self._discard()
        if self.active is not None:
            self._see_out(self.active)
        await self._wait_for_leavers()
        await self.jobs.aclose()
        await self._performer.aclose()
        await self.nursery.aclose()

    def _terminated(self) -> PodTerminatedError:
        return PodTerminatedError(self._name, self._around.ending or "Terminated")

    def _perform(self, name: str, arguments: dict[str, Any]) -> Any:
        if name.startswith("jobs."):
            return self.jobs.perform(name, arguments)
        if name not in self.operations:
            raise ProtocolError(f"a pod has no operation {name!r}")
        if self._closing:
            raise self._terminated()
        return self.operations[name](**arguments)

    async def _load(self, load: Any) -> None:
        wanted = shapes.load(Load, load, strict=False)
        previous = self._loading
        self._drop_candidate()
        self._loading = loading = asyncio.create_task(self._stage(wanted, previous))
        try:
            await loading
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if self._closing:
                raise self._terminated() from None
            raise DeploySuperseded("The load was discarded, or a later one took its place") from None

    async def _stage(self, load: Load, previous: "asyncio.Task[None] | None") -> None:
        if previous is not None:
            await asyncio.wait([previous])
        crew = Crew(self._around, load, await self._launcher.prepare(load))
        if self.active is None and load.spec.pod.image.steps:
            self.nursery.drop_spare()  # it started before the steps had run
        try:
            if load.exclusive:
                await self._stop_active()
            await crew.start()
        except BaseException:
            self._see_out(crew)
            raise
        else:
            self._staged = crew
            self._on_change()
        finally:
            if not self._closing:
                self.nursery.keep_spare(crew.seats[0].interpreter)

    async def _activate(self, key: str) -> None:
        if (staged := self._staged) is not None and staged.load.key == key:
            self._staged = None
            self._replace_active(staged)
        elif self.active is None or self.active.load.key != key:
            raise ValueError(f"no workers with the key {key!r} are staged in {self._name}")

    async def _discard(self) -> None:
        self._drop_candidate()
        if self._loading is not None:
            await asyncio.wait([self._loading])

    async def _unload(self) -> None:
        await self._discard()
        await self._stop_active()

    async def _stop_active(self) -> None:
        self._replace_active(None)
        # The gateway has drained the pod, so what still runs is stuck.
        for seat in [seat for old in self._leaving.values() for seat in old.seats]:
            seat.kill_if_busy()
        await self._wait_for_leavers()

    async def _halt(self) -> None:
        if self.active is not None:
            await self.active.halt()

    async def _restart(self) -> None:
        if self.active is None:
            raise ValueError(f"{self._name} has no active workers to restart")
        await self.active.start()

    async def _exec(self, command: str) -> tuple[int, str, str]:
        if (crew := self.active or self._staged) is None:
            return await run_shell(command, None, None)
        try:
            return await run_shell(command, crew.launch.env, crew.launch.assignments[0].directory)
        finally:
            self.nursery.drop_spare()  # the command may have installed what Python reads as it starts

    def _drop_candidate(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        if self._staged is not None:
            self._see_out(self._staged)
            self._staged = None
        self._on_change()

    def _replace_active(self, crew: Crew | None) -> None:
        if self.active is not None:
            self._see_out(self.active)
        self.active = crew
        self._on_change()

    def _see_out(self, crew: Crew) -> None:
        async def leave() -> None:
            await crew.stop()
            await self._launcher.clear(crew.launch)

        task = asyncio.create_task(leave())
        self._leaving[task] = crew
        task.add_done_callback(self._leaving.pop)
        task.add_done_callback(lambda _: self._on_change())
        self._on_change()

    async def _wait_for_leavers(self) -> None:
        if self._leaving:
            await asyncio.wait(self._leaving)

"""The pod's workers, active, staged and leaving, and the operations that move them along."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from aiokt.wire.calls.operations import PEER, OperationRunner
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import (
    DeploySuperseded,
    PodTerminatedError,
    ProtocolError,
    ServiceHealthError,
    WorkerCrashed,
)
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame
from aiokt.wire.schema.loading import Load, PodState, WorkerState
from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt.wire.schema.resuming import Holdings
from aiokt.wire.storage.blobs import BlobStore
from aiokt_pod.calls.held import HeldCalls
from aiokt_pod.calls.jobs import Jobs
from aiokt_pod.children import run_shell
from aiokt_pod.code.blob_cache import BlobCache
from aiokt_pod.data.mounts import PodMounts
from aiokt_pod.data.serving import PodData
from aiokt_pod.settings import PodSettings
from aiokt_pod.supervisor import editing
from aiokt_pod.supervisor.environment import EnvironmentBuilder, WorkerEnvironment
from aiokt_pod.supervisor.load_reports import replica_load
from aiokt_pod.supervisor.running_work import RunningWork
from aiokt_pod.supervisor.worker_group import WorkerGroup
from aiokt_pod.supervisor.worker_supervisor import PodContext

_SLOW_CLIENT_TIMEOUT = 5.0
_WHILE_CLOSING = ("calls", "stacks", "force_out")


class Pod:
    def __init__(self, settings: PodSettings, context: PodContext, data: PodData) -> None:
        self.spawner = context.spawner
        self._life = secrets.token_hex(8)  # a pod that restarts keeps its name, and forgets all else
        self.jobs = Jobs(settings.name, self._life, self._run_call, data.store_result, context.tasks)
        self.jobs.on_change = context.on_change
        self.calls = HeldCalls(self._run_call, self._calls_changed)
        self.sessions = 0  # as the gateway last said, for the next one
        self._report_due = False
        self._calls_stirred = asyncio.Event()
        self.active: WorkerGroup | None = None
        self._staged: WorkerGroup | None = None
        self._edit: editing.StagedEdit | None = None  # in place of staged workers
        self._committing: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[str | None] | None = None
        self._leaving: dict[asyncio.Task[None], WorkerGroup] = {}
        self._starting: WorkerGroup | None = None
        self._closing = False
        self._name = settings.name
        self._on_change = context.on_change
        self._context = context
        self._data = data
        context.replays.on_change = self._replays_changed
        blob_cache = BlobCache(BlobStore(settings.blobs, durable=False))
        self._mounts = PodMounts(settings.directory / "mounts", data.objects, context.on_change)
        self._environments = EnvironmentBuilder(settings, blob_cache, self._mounts, context.logs)
        self._operation_runner = OperationRunner(self._perform)
        self._work = RunningWork(settings.name, self._groups)
        self.operations: dict[str, Callable[..., Coroutine[Any, Any, Any]]] = {
            "blobs.missing": blob_cache.missing,
            "blobs.write": blob_cache.write,
            "blobs.read": blob_cache.read,
            "replays.missing": context.replays.missing,
            "replays.write": context.replays.write,
            "replays.set": context.replays.set,
            "load": self._load,
            "activate": self._activate,
            "discard": self._discard,
            "unload": self._unload,
            "halt": self._halt,
            "restart": self._restart,
            "exec": self._exec,
            "calls": self._work.calls,
            "stacks": self._work.stacks,
            "force_out": self._work.force_out,
            **data.operations,
        }

    def _groups(self) -> list[WorkerGroup]:
        return list(filter(None, (self.active, self._staged, self._starting, *self._leaving.values())))

    def state(self) -> PodState:
        active, staged = self.active, self._staged
        supervisors = active.supervisors if active else []
        causes = [supervisor.cause for supervisor in supervisors if supervisor.cause]
        described, edit = staged or active, self._edit
        return PodState(
            active=active.load.key if active else None,
            staged=edit.load.key if edit else staged.load.key if staged else None,
            edited=edit is not None,
            leaving=bool(self._leaving),
            interface=edit.interfaces[0]
            if edit
            else described.supervisors[0].interface
            if described
            else None,
            workers=0 if self._closing else len(supervisors) - len(causes),
            cause="The pod is shutting down" if self._closing else next(iter(causes), None),
            crashed=not self._closing and any(supervisor.crashed for supervisor in supervisors),
            halted=not self._closing and any(supervisor.halted for supervisor in supervisors),
            restarts=self._context.restarts,
            faults=sum(supervisor.faults for supervisor in supervisors),
            models=tuple(dict.fromkeys(model for supervisor in supervisors for model in supervisor.models)),
            life=self._life,
            holdings=self._holdings(),
            processes=tuple(WorkerState() if self._closing else each.state for each in supervisors),
            missed_broadcast=active is not None and active.missed_broadcast,
            replays=tuple(call.digest for call in self._context.replays.calls),
            abandoned=self._work.abandoned(active),
            refs=self._data.objects.latest,
            mounting=self._mounts.progress,
            reports_load=True,
        )

    def reported_load(self) -> ReportedLoad | None:
        supervisors = self.active.supervisors if self.active else []
        return replica_load([each.load for each in supervisors if each.worker])

    def _holdings(self) -> Holdings:
        held, jobs = self.calls.holdings, len(self.jobs.orphans)
        return replace(held, orphans=held.orphans + jobs, cancelled=held.cancelled + jobs) if jobs else held

    def detach(self) -> None:
        self.jobs.detach()
        self.calls.detach()

    def take_call(self, gateway: Callee, frame: Frame) -> None:
        if frame[2] == PEER:
            self._operation_runner.start(gateway, frame)
        elif "job" in frame[5]:
            self.jobs.reserve(gateway, frame)
        else:
            self.calls.take(gateway, frame)

    def _run_call(self, gateway: Callee, frame: Frame) -> None:
        group = self.active
        if group is not None and (refusal := group.refusal(frame[5])) is not None:
            refusal.pod_name = self._name
            gateway.fail(frame[1], refusal)
        elif group is None or self._closing or not group.forward(gateway, frame):
            state = self.state()
            gateway.note("state", dataclass_codec.dump(state))
            # The gateway cannot send a broadcast again, since other pods have it. `retries` can.
            kind = WorkerCrashed if "broadcast" in frame[5] else ServiceHealthError
            error = kind(f"{self._name} cannot take calls. {state.cause or 'Nothing is loaded'}")
            gateway.fail(frame[1], error, unstarted=True)

    def take_note(self, topic: str, data: Any) -> None:
        if topic == "release":
            self.calls.release(*data)
        elif topic == "drop":
            self.calls.expire_all()
        elif topic == "missed_broadcast" and self.active is not None:
            self.active.missed_broadcast = True
        elif topic == "sessions":
            self.sessions = data
        elif topic == "reclaim":
            self._work.reclaim()
        elif topic == "kill":
            for process in list(self.spawner.processes):
                process.kill(PodTerminatedError(self._name, str(data)))
        elif topic == "ending":
            self._context.ending = str(data)
        elif topic == "draining" and self.active is not None and not self._closing:
            for worker in filter(None, (supervisor.worker for supervisor in self.active.supervisors)):
                worker.note("draining", bool(data))

    async def aclose(self, has_gateway: Callable[[], bool]) -> None:
        self._closing = True
        self._context.closing.set()
        self._context.ending = self._context.ending or "Terminated"
        self.spawner.drop_spare()
        await self._discard()
        if self.active is not None:
            self._see_out(self.active)
        await self._wait_for_leavers()
        await self._wait_for_delivery(has_gateway)
        await self.jobs.aclose()
        await self._operation_runner.aclose()
        await self.spawner.aclose()

    def _replays_changed(self) -> None:
        for group in filter(None, (self.active, self._staged)):
            for supervisor in group.supervisors:
                supervisor.replay_what_is_due()
        self._on_change()

    def _calls_changed(self) -> None:
        """They change by the thousand, so the gateway hears once a tick. Until then it counts too many."""
        if not self._report_due:
            self._report_due = True
            asyncio.get_running_loop().call_soon(self._report_calls)

    def _report_calls(self) -> None:
        self._report_due = False
        self._calls_stirred.set()
        self._on_change()

    async def _wait_for_delivery(self, has_gateway: Callable[[], bool]) -> None:
        """Results wait the whole window for a gateway, and only a moment for a client that is slow."""
        while self.calls:
            self._calls_stirred.clear()
            try:
                async with asyncio.timeout(_SLOW_CLIENT_TIMEOUT):
                    await self._calls_stirred.wait()
            except TimeoutError:
                if has_gateway() and not self.calls.holdings.unclaimed:
                    return

    def _terminated(self) -> PodTerminatedError:
        return PodTerminatedError(self._name, self._context.ending or "Terminated")

    def _perform(self, name: str, arguments: dict[str, Any]) -> Any:
        if name.startswith("jobs."):
            return self.jobs.perform(name, arguments)
        if name not in self.operations:
            raise ProtocolError(f"a pod has no operation {name!r}")
        if self._closing and name not in _WHILE_CLOSING and name not in self._data.operations:
            raise self._terminated()
        return self.operations[name](**arguments)

    async def _load(self, load: Any) -> dict[str, Any]:
        wanted = dataclass_codec.load(Load, load, strict=False)
        await self._wait_for_commit()
        previous, self._data.cache.spec = self._loading, wanted.spec.pod
        self._drop_candidate()
        self._loading = loading = asyncio.create_task(self._stage(wanted, previous))
        try:
            afresh = await loading
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if self._closing:
                raise self._terminated() from None
            raise DeploySuperseded("The load was discarded, or a later one took its place") from None
        if afresh:
            return {"afresh": afresh}
        trouble, self.spawner.trouble = self.spawner.trouble, None
        advice = self._staged.take_advice() if self._staged else []
        if wanted.spec.serving.preload:  # they have had that advice, and a first worker is never ahead
            advice = [trouble] if trouble else []
        if self._edit and any(each.worker and each.worker.calls for each in self._edit.group.supervisors):
            advice.append(
                "keep_state: calls or jobs are running, and will meet new code in what they call next"
            )
        return {"warnings": advice}

    async def _stage_edit(self, load: Load) -> str | None:
        """Gives why the active workers cannot take it, if so."""
        if (group := self.active) is None:
            return "no worker is running"
        if why := editing.obstacle(group, load):
            return why
        load = replace(load, processes=group.load.processes)  # a gang keeps its ports
        environment = await self._environments.prepare(load)
        try:
            changed = await self._environments.changed_files(group.environment, environment)
            staged = await editing.stage(group, load, environment, changed)
        except BaseException:
            self._abandon_edit(group, environment)
            raise
        if isinstance(staged, str):
            self._abandon_edit(group, environment)
            return staged
        self._edit = staged
        self._on_change()
        return None

    def _abandon_edit(self, group: WorkerGroup, environment: WorkerEnvironment) -> None:
        editing.discard(group)
        self._context.tasks.create_task(self._environments.clear(environment))

    async def _commit_edit(self, edit: editing.StagedEdit) -> None:
        group = edit.group
        await self._environments.merge(group.environment, edit.environment)
        group.environment = edit.environment
        parts = zip(group.supervisors, edit.environment.assignments, edit.interfaces, strict=True)
        await asyncio.gather(*(each.commit_edit(own, edit.load.spec, found) for each, own, found in parts))
        group.load, self._edit = edit.load, None
        group.keep_spares()
        self._on_change()

    async def _wait_for_commit(self) -> None:
        """Once begun it goes on to the end, also if the gateway that asked for it has gone."""
        if self._committing is not None:
            await asyncio.wait([self._committing])

    async def _stage(self, load: Load, previous: "asyncio.Task[str | None] | None") -> str | None:
        if previous is not None:
            await asyncio.wait([previous])
        if load.in_place:
            return await self._stage_edit(load)
        group = WorkerGroup(self._context, load, await self._environments.prepare(load))
        if self.active is None and load.spec.pod.image.steps:
            self.spawner.drop_spare()  # it started before the steps had run
        try:
            if load.exclusive:
                await self._stop_active()
            self._starting = group
            await group.start()
        except BaseException:
            self._see_out(group)
            raise
        else:
            self._staged = group
            self._replays_changed()  # they may have, while its last workers were starting
        finally:
            self._starting = None
            group.keep_spares()
        return None

    async def _activate(self, key: str) -> list[str]:
        """Gives warnings for the deployer."""
        await self._wait_for_commit()
        if (edit := self._edit) is not None and edit.load.key == key:
            self._committing = asyncio.create_task(self._commit_edit(edit))
            await asyncio.shield(self._committing)
            return edit.group.take_advice()
        if (staged := self._staged) is not None and staged.load.key == key:
            self._staged = None
            self._replace_active(staged)
        elif self.active is None or self.active.load.key != key:
            raise ValueError(f"no workers with the key {key!r} are staged in {self._name}")
        return []

    async def _discard(self) -> None:
        await self._wait_for_commit()
        self._drop_candidate()
        if self._loading is not None:
            await asyncio.wait([self._loading])

    async def _unload(self) -> None:
        await self._discard()
        await self._stop_active()

    async def _stop_active(self) -> None:
        self._replace_active(None)
        # The gateway has drained the pod, so what still runs is stuck.
        for supervisor in [supervisor for old in self._leaving.values() for supervisor in old.supervisors]:
            supervisor.kill_if_busy()
        await self._wait_for_leavers()

    async def _halt(self) -> None:
        await self._work.tell_of_stuck_workers()
        if self.active is not None:
            await self.active.halt()

    async def _restart(self) -> None:
        if self.active is None:
            raise ValueError(f"{self._name} has no active workers to restart")
        await self.active.start()

    async def _exec(self, command: str) -> tuple[int, str, str]:
        if (group := self.active or self._staged) is None:
            return await run_shell(command, None, None)
        try:
            return await run_shell(command, group.environment.env, group.environment.assignments[0].directory)
        finally:
            self.spawner.drop_spare()  # the command may have installed what Python reads as it starts

    def _drop_candidate(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        if self._edit is not None:
            self._abandon_edit(self._edit.group, self._edit.environment)
            self._edit = None
        if self._staged is not None:
            self._see_out(self._staged)
            self._staged = None
        self._on_change()

    def _replace_active(self, group: WorkerGroup | None) -> None:
        if self.active is not None:
            self._see_out(self.active)
        self.active = group
        self._on_change()

    def _see_out(self, group: WorkerGroup) -> None:
        async def leave() -> None:
            await group.stop()
            await self._environments.clear(group.environment)

        task = self._context.tasks.create_task(leave())
        self._leaving[task] = group
        task.add_done_callback(self._leaving.pop)
        task.add_done_callback(lambda _: self._on_change())
        self._on_change()

    async def _wait_for_leavers(self) -> None:
        if self._leaving:
            await asyncio.wait(self._leaving)

"""One place for a worker, kept filled: starting it, watching its health, replacing it, seeing it out."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.fanout import Branch
from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, PodTerminatedError, StartupError, WorkerCrashed
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema import reported_load
from aiokt.wire.schema.loading import CANNOT_RESTART, RESTARTING, WorkerState
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt_pod.logs.output import awaited_call
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.supervisor import lanes
from aiokt_pod.supervisor.call_watch import CallWatch
from aiokt_pod.supervisor.load_reports import WorkerLoad
from aiokt_pod.supervisor.process import Interpreter, WorkerProcess, WorkerSpawner
from aiokt_pod.supervisor.replays import ReplayStore, WorkerReplays
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.cuda_errors import UNUSABLE

BEAT = 1.0
# Counted in beats, not by the clock: a stall of our own loop says nothing of the worker's.
SILENT_BEATS = 3
WEDGED_BEATS = 30
STRIKES = 3
_STOP_TIMEOUT = 30.0  # for the user's context manager
_STEADY_AFTER = 30.0


def restart_pause(streak: int, explained: bool) -> float:
    """Seconds to wait after `streak` earlier short lives. A call that kills must not lock others out."""
    return backoff(streak, 0.1, 1.0 if explained else 30.0)


async def _until_either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


@dataclass
class PodContext:
    """What all the supervisors of a pod share."""

    tasks: asyncio.TaskGroup
    spawner: WorkerSpawner
    logs: LogPublisher
    replays: ReplayStore
    on_change: Callable[[], None]
    on_event: Callable[[str], None] = ignore
    on_load: Callable[[], None] = ignore  # a worker's report has come or lapsed
    restarts: int = 0
    ending: str | None = None  # why the pod is going, once it is
    closing: asyncio.Event = field(default_factory=asyncio.Event)


def _interpreter(python: str, assignment: Assignment) -> Interpreter:
    is_pool = assignment.target.kind == "pool"  # its worker has spares of its own
    return Interpreter(python, assignment.env, None if is_pool else assignment.to_preload())


class WorkerSupervisor:
    def __init__(self, context: PodContext, python: str, assignment: Assignment, spec: ServiceSpec) -> None:
        self.interpreter = _interpreter(python, assignment)
        self.keep_spares: Callable[[], None] = ignore
        self.advice: str | None = None  # for the deployer
        self.interface: Interface | None = None  # once it has loaded for the first time
        self.worker: WorkerProcess | None = None  # while one is loaded and alive
        self.calls: CallWatch | None = None  # that worker's
        self.cause: str | None = "The worker is starting"  # why it cannot take a call now
        self.faults = 0
        self.crashed = self.halted = False  # since `start`
        self.models: tuple[str, ...] = ()
        self.load = WorkerLoad()
        self._context = context
        self._assignment = assignment
        self.replays: WorkerReplays  # of `worker`
        self._spec = spec
        self._launch_timeout = spec.launch_timeout
        self._is_replaying = False
        self._process: WorkerProcess | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._started: asyncio.Future[Error | None] | None = None
        self._silence = self._strikes = 0
        self._unhealthy: str | None = None
        self._explained = False  # whether a call ended the last worker
        self._returned: list[Branch] = []  # by a stuck worker, for the next one
        self._leaving = False
        self._idle = asyncio.Event()

    @property
    def state(self) -> WorkerState:
        if self.worker is None:
            return WorkerState(None, "failed" if str(self.cause).startswith(CANNOT_RESTART) else "starting")
        if self._is_replaying:
            return WorkerState(self.worker.life, "starting")
        is_stuck = self.calls is not None and self.calls.is_blocked
        return WorkerState(self.worker.life, "busy" if self.cause else "ready", is_stuck)

    @property
    def process(self) -> WorkerProcess | None:
        """The latest, which may be loading, or have ended."""
        return self._process

    def start(self) -> "asyncio.Future[Error | None]":
        """Kill the worker, if any, and start another. Gives why that failed, or None."""
        if self._started is None or self._started.done():
            self._started = asyncio.get_running_loop().create_future()
        self.crashed = self.halted = False
        self._halt("was restarted")
        self._keeper = self._context.tasks.create_task(self._keep())
        self._set_cause("The worker is starting")
        return self._started

    async def halt(self) -> None:
        """Kill the worker, and start no other until `start`."""
        self.halted = True
        self._halt("was restarted")
        self._set_cause("The worker will start again when every rank has ended")
        if self._process is not None:
            await self._process.wait()

    async def stop(self, drain_timeout: float) -> None:
        """Let the calls that someone waits on end, and then the worker. Jobs have as long as the pod has."""
        self._leaving = True
        try:
            if (worker := self.worker) is not None:
                worker.note("draining", True)
                worker.on_call_end = self._check_idle
                self._check_idle()
                await self._drain(worker, drain_timeout)
                if not self._idle.is_set():  # it runs a job
                    await _until_either(self._idle, self._context.closing)
                    await self._drain(worker, drain_timeout)
                worker.note("stop", None)
                await asyncio.wait([worker.ended], timeout=_STOP_TIMEOUT)
        finally:
            self._halt("was stopped")
            self._settle(WorkerCrashed("The workers were stopped before they were ready"))
        if self._process is not None:
            await self._process.wait()

    async def _drain(self, worker: WorkerProcess, drain_timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_timeout):
                await self._idle.wait()
        if not self._idle.is_set():
            error = PodTerminatedError(self._assignment.replica, self._context.ending or "DrainTimeout")
            worker.abandon_calls(error, spare_jobs=not self._context.closing.is_set())

    def kill_if_busy(self) -> None:
        is_app = self._assignment.target.kind == "app"  # its command is stopped whatever its calls do
        if self.worker is not None and self.worker.calls and not is_app:
            self._halt("was stopped to make room for new workers")
        self._idle.set()

    def replay_what_is_due(self) -> None:
        """The worker takes no other call meanwhile."""
        if self.worker is not None and not (self._is_replaying or self._leaving) and self.replays.due():
            self._is_replaying = True
            self._context.tasks.create_task(self._replay(self.worker, self.replays))
            self._review()

    async def _replay(self, worker: WorkerProcess, replays: WorkerReplays) -> None:
        try:
            while replays.due():
                await replays.catch_up()
        except StartupError as error:  # it must not go on with the value before
            worker.kill(WorkerCrashed(f"{worker.title} was stopped. {error}"))
        if worker is self.worker:
            self._is_replaying = False
            self._review()

    def _halt(self, what: str) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
        if (process := self._process) is not None:
            process.on_end = lambda _: None
            process.kill(error := WorkerCrashed(f"{process.title} {what}"))
            lanes.fail(self._returned, error)

    def _settle(self, error: Error | None) -> None:
        if self._started is not None and not self._started.done():
            self._started.set_result(error)

    async def _keep(self) -> None:
        streak = 0
        while not self._leaving:
            self._explained = False
            try:
                worker = await self._load()
            except Error as error:
                self._settle(error)
                lanes.fail(self._returned, error)
                if self.interface is None:
                    return
                self.faults += 1
                self._context.logs.say(error.remote_traceback or str(error))
                self._set_cause(f"{CANNOT_RESTART}. {error}")
                streak = max(streak, 1)
            else:
                self._settle(None)
                began = time.monotonic()
                await self._watch(worker)
                streak = streak if time.monotonic() - began < _STEADY_AFTER else 0
            await asyncio.sleep(restart_pause(streak, self._explained))
            streak += 1

    async def _load(self) -> WorkerProcess:
        if self._process is not None:
            await self._process.wait()  # it may hold a GPU or a port
        process = self._adopt(self._context.spawner.take(self.interpreter))
        self.models, self.load = (), WorkerLoad()
        is_restart = self.interface is not None
        try:
            async with asyncio.timeout(self._launch_timeout if is_restart else None):
                if (answer := await self._assign(process)) is None:
                    process = self._adopt(self._context.spawner.start(self.interpreter))
                    answer = await self._assign(process)
                interface = dataclass_codec.load(Interface, answer)
                self.replays = WorkerReplays(self._context.replays, process, self._spec, interface)
                await self.replays.catch_up()
        except (Error, TimeoutError) as error:
            process.kill()
            await process.wait()
            raise self._startup_error(error, process) from None
        if not process.connected:
            await process.wait()
            raise self._startup_error(process.closed, process)
        self.interface, self._is_replaying = interface, False
        self.worker, self._silence, self._strikes, self._unhealthy = process, 0, 0, None
        process.on_heard, process.on_lost, process.on_end = self._heard, self._lost, self._crashed
        self.calls = calls = self._watch_calls(process, self.interface)
        process.on_cancel, process.age_of = calls.take_cancel, calls.age_of
        self.replay_what_is_due()
        self._review()
        lanes.resend(self._returned, process)
        if is_restart:
            self.keep_spares()
        return process

    def _adopt(self, process: WorkerProcess) -> WorkerProcess:
        self._process = process
        process.output.rank = self._assignment.rank
        process.output.runs_a_command = self._assignment.target.kind == "app"
        process.on_note = self._take_note
        return process

    async def _assign(self, process: WorkerProcess) -> Any:
        """Gives its Interface, or None if what it preloaded is of no use."""
        if process.preloading is not None:
            await asyncio.wait([process.preloading])
            if not process.connected:
                return None
        answer = await operate(process, "load", dataclass_codec.dump(self._assignment))
        if why := answer.get("unfit"):
            self._context.spawner.refuse(process, why, lasting=False)
        return None if why else answer

    async def commit_edit(self, assignment: Assignment, spec: ServiceSpec, interface: Interface) -> None:
        """The worker takes the code that it has staged. Failing that, the next one starts with it."""
        self._assignment, self._spec, self.interface, self.faults = assignment, spec, interface, 0
        self.interpreter = _interpreter(self.interpreter.python, assignment)
        self._launch_timeout = spec.launch_timeout
        why = "the worker was replaced during the deploy"
        if (worker := self.worker) is not None:
            with contextlib.suppress(Error):
                why = (await operate(worker, "edit.commit", {})).get("unfit")
        if why:
            self.advice = f"keep_state: a worker starts afresh, since {why}"
            self._context.logs.say(self.advice)
            self.start()
            self.crashed = True  # the other ranks of a gang cannot go on without it
        elif self.calls is not None:
            self.calls.take_interface(interface)
            self.replays.interface = interface
            self.replay_what_is_due()

    def _watch_calls(self, worker: WorkerProcess, interface: Interface) -> CallWatch:
        def changed() -> None:
            if not self._leaving:
                worker.on_call_end = watch.review_soon if watch.abandoned else None
            context.on_change()

        context, threads = self._context, self._assignment.threads
        watch = CallWatch(
            worker,
            interface,
            threads,
            self._spec.serving.cancel_grace,
            context.tasks,
            changed,
            context.on_event,
        )
        return watch

    def _startup_error(self, error: Exception | None, process: WorkerProcess) -> Error:
        if isinstance(error, WorkerCrashed | PodTerminatedError):
            failure = StartupError(f"{error} while it was loading {self._assignment.target.name}")
            failure.remote_traceback = "\n".join(process.output.last_lines)
        elif isinstance(error, Error):
            return error
        else:
            failure = StartupError(f"{process.title} was not ready within {self._launch_timeout:g} seconds")
        failure.pod_name = self._assignment.replica
        return failure

    async def _watch(self, worker: WorkerProcess) -> None:
        unattended = 0
        while True:
            if not self._silence:  # else one is still unanswered
                worker.heard = False
                worker.note("ping", None)  # which also lets both ends free the messages that they keep
            if (await asyncio.wait([worker.ended], timeout=BEAT))[0]:
                return
            self._silence = 0 if worker.heard else self._silence + 1
            unattended = unattended + 1 if self._silence and not self._awaited(worker) else 0
            self._review()
            if self.calls is not None:
                self.calls.beat()
            if self.load.beat(has_calls=bool(worker.calls)):
                self._context.on_load()
            if self._leaving:
                self._check_idle()
            if unattended >= (SILENT_BEATS if self._leaving and not self._stopping() else WEDGED_BEATS):
                worker.kill(
                    WorkerCrashed(f"{worker.title} blocked its event loop for {self._silence} seconds")
                )

    def _stopping(self) -> bool:
        """Whether the worker has begun to stop, so that its silence is the user's shutdown code."""
        return self.worker is not None and self.worker.stopping

    def _awaited(self, worker: WorkerProcess) -> bool:
        calls = filter(None, map(awaited_call, worker.calls.values()))
        # To wait for a command's exit code is no reason to keep the command running.
        is_app = self._assignment.target.kind == "app"
        return any(not is_app or call[5].get("asgi") for call in calls)

    def _check_idle(self) -> None:
        if self.worker is None or not self._awaited(self.worker):
            self._idle.set()

    def _heard(self) -> None:
        if self._silence:
            self._silence = 0
            self._review()

    def _take_note(self, topic: str, data: Any) -> None:
        if topic == "models":
            self.models = tuple(data)
            self._context.on_change()
        elif topic == reported_load.TOPIC:
            calls = len(self.worker.calls) if self.worker else 0
            self.load = WorkerLoad(reported_load.ReportedLoad(data, calls))
            self._context.on_load()
        elif topic == "handed_back" and self.calls is not None:
            self.calls.end_if_unwanted()
            if self.worker is not None:  # it has been given other work meanwhile
                lanes.resend(lanes.take_from(self.worker), self.worker)
        elif topic == UNUSABLE and (worker := self.worker) is not None:
            self._explained = True
            worker.kill(WorkerCrashed(f"{worker.title} was stopped, since CUDA cannot go on after: {data}"))
        elif topic == "advice":
            self.advice = data
        elif topic == "stopping" and self.worker is not None:
            self.worker.stopping = True
        elif topic == "health" and self.worker is not None and not self._leaving:
            self._unhealthy = data
            self._strikes = self._strikes + 1 if data else 0
            self.faults += bool(data)
            if self._strikes >= STRIKES:
                self.worker.kill(WorkerCrashed(f"{self.worker.title} failed {STRIKES} health checks. {data}"))
            self._review()
            self._context.on_change()

    def _review(self) -> None:
        if self.worker is not None:
            silent = self._silence >= SILENT_BEATS
            cause = f"{self.worker.title} is blocking its event loop" if silent else self._unhealthy
            self._set_cause(f"{self.worker.title} is replaying a broadcast" if self._is_replaying else cause)

    def _lost(self) -> None:
        if self.worker is not None:
            self._returned += lanes.take_from(self.worker)
        self.worker, self.calls, self.models, self.load = None, None, (), WorkerLoad()
        if self._leaving:
            self._idle.set()
        self._set_cause(RESTARTING)

    def _crashed(self, error: Error) -> None:
        if not self._leaving and self._process is not None:
            self._explained |= bool(self._process.calls)
            self.faults += not self._explained
            self._context.restarts += 1
            self.crashed = True
            self._context.logs.say(f"{error}; restarting it")
            self._set_cause(str(error))

    def _set_cause(self, cause: str | None) -> None:
        if cause != self.cause:
            self.cause = cause and cause[:2000]
            self._context.on_change()

"""The workers of one load, and which of them gets a call."""

import asyncio

from aiokt.wire.calls.relay import Relay
from aiokt.wire.errors import Error, MethodNotFound, SerializationError, SessionLost
from aiokt.wire.protocol.endpoints import Callee, ignore
from aiokt.wire.protocol.frames import Frame, Options
from aiokt.wire.schema.loading import Load, WorkerState, worker_for
from aiokt_pod.supervisor.environment import WorkerEnvironment
from aiokt_pod.supervisor.lanes import WorkerFanout
from aiokt_pod.supervisor.process import WorkerProcess
from aiokt_pod.supervisor.worker_supervisor import PodContext, WorkerSupervisor


class WorkerGroup:
    def __init__(self, context: PodContext, load: Load, environment: WorkerEnvironment) -> None:
        self.load = load
        self.environment = environment
        self.missed_broadcast = False
        self.supervisors = [
            WorkerSupervisor(context, environment.python, each, load.spec) for each in environment.assignments
        ]
        self._context = context
        for supervisor in self.supervisors:
            supervisor.keep_spares = self.keep_spares
        self._codecs = set(load.spec.allowed_serialization)
        if "pickle" in self._codecs:
            self._codecs.add("pickle+json")

    @property
    def states(self) -> tuple[WorkerState, ...]:
        return tuple(supervisor.state for supervisor in self.supervisors)

    async def start(self) -> None:
        """Start fresh workers in place of any there are. Raises the first failure."""
        starting = {supervisor.start() for supervisor in self.supervisors}
        while starting:
            done, starting = await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
            for error in filter(None, (each.result() for each in done)):
                raise error

    def keep_spares(self) -> None:
        if not self._context.closing.is_set():
            self._context.spawner.keep_spare(*(supervisor.interpreter for supervisor in self.supervisors))

    def take_advice(self) -> list[str]:
        """What the deployer has not been told yet."""
        advice = next(filter(None, (each.advice for each in self.supervisors)), None)
        for supervisor in self.supervisors:
            supervisor.advice = None
        return [advice] if advice else []

    async def halt(self) -> None:
        await asyncio.gather(*(supervisor.halt() for supervisor in self.supervisors))

    async def stop(self) -> None:
        await asyncio.gather(
            *(supervisor.stop(self.load.spec.serving.drain_timeout) for supervisor in self.supervisors)
        )

    def refusal(self, options: Options) -> Error | None:
        """Why this service would never run a call with these options."""
        codec = options.get("codec", "msgpack")
        if codec not in self._codecs and not options.get("asgi"):
            return SerializationError(
                f"Serialization format {codec.removesuffix('+json')!r} not allowed. The service accepts "
                f"{list(self.load.spec.allowed_serialization)}; see Compute(allowed_serialization=...)",
                status_code=400,
            )
        if "route" in options and options["route"] != (name := self.load.spec.code.target.name):
            return MethodNotFound(f"The service has no callable {options['route']!r}; it runs {name!r}")
        if "session" in options and worker_for(options, self.states) is None:
            return SessionLost("the session's worker has gone, and its state with it; open another session")
        return None

    def forward(self, upstream: Callee, frame: Frame) -> bool:
        """Pass a call on. False if no worker can take it now."""
        options = frame[5]
        if "lanes" in options:
            return self._fan_out(upstream, frame)
        worker = self._choose(options)
        if worker is not None:
            Relay(upstream, frame).forward(worker)
        return worker is not None

    def _choose(self, options: Options) -> WorkerProcess | None:
        supervisors = self.supervisors
        if len(supervisors) == 1:
            return supervisors[0].worker if supervisors[0].cause is None else None
        is_pinned = "affinity" in options or "session" in options
        if is_pinned and (index := worker_for(options, self.states)) is not None:
            return supervisors[index].worker if supervisors[index].cause is None else None
        able = [supervisor for supervisor in supervisors if supervisor.cause is None]
        if "model_id" in options:
            able = [supervisor for supervisor in able if options["model_id"] in supervisor.models] or able
        return min(
            (supervisor.worker for supervisor in able if supervisor.worker),
            key=lambda w: len(w.calls),
            default=None,
        )

    def _fan_out(self, upstream: Callee, frame: Frame) -> bool:
        # A busy or unhealthy worker gets it too, since the other pods of its gang have started on it.
        options, chosen = frame[5], self.supervisors
        if "partial" in options:
            chosen = [supervisor for supervisor in chosen if supervisor.state.is_free]
        workers = {supervisor.worker: supervisor.replays for supervisor in chosen if supervisor.worker}
        if not workers or len(workers) < len(chosen):
            return False
        fanout = WorkerFanout(upstream, frame)
        for lane, (worker, replays) in enumerate(workers.items(), options["lanes"]):
            on_end = replays.watch(frame[3], options["replay"]) if "replay" in options else ignore
            fanout.add(worker, range(lane, lane + 1), options, on_end)
        return True

"""One run of one pod: what the backend and the pod say of it, and the step that it is taking."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import partial
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.relay import Relay
from aiokt.wire.calls.suspicion import shared
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, PodTerminatedError, ProtocolError, ServiceTimeoutError
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema import reported_load
from aiokt.wire.schema.loading import CANNOT_RESTART, RESTARTING, Abandoned, PodState
from aiokt.wire.schema.status import EVENT_LIMIT, Usage
from aiokt_gateway.backends.base import ReplicaInfo
from aiokt_gateway.control.connection import PodConnection, PodGreeting
from aiokt_gateway.control.log_buffer import LogBuffer, LogSource
from aiokt_gateway.control.reach import Reach
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.resumer import ANSWER_TIMEOUT
from aiokt_gateway.tasks import BackgroundTask, Tasks

_LONGEST_BACKOFF = 30.0
_HALT_TIMEOUT = 5.0
_RECEIPT_TIMEOUT = 2.0
_RETURN_TIMEOUT = 5.0  # by when the clients that were waiting for a gateway have found it
_USUAL_AGE = 30.0  # taken for that of the calls of a pod that cannot tell any more
_REACH_TIMEOUT = 60.0  # twice a session's linger: its calls are given up on well before its state is
_BLOCKED = (
    "abandoned calls, which timed out or were cancelled and still run, hold every slot of a worker. "
    "`kt stack` shows where. With serving(cancel_grace=...) it is replaced after that long, once a call waits"
)


def _should_answer(info: ReplicaInfo) -> bool:
    return info.address is not None and not (info.terminating or info.waiting or info.failure)


class Replica:
    def __init__(
        self,
        info: ReplicaInfo,
        greeting: PodGreeting,
        peers: set[Reach],
        log_buffer: LogBuffer,
        tasks: Tasks,
        on_change: Callable[["Replica"], None],
        *,
        may_hold_calls: bool = False,
    ) -> None:
        self._adopted_at = time.monotonic() if may_hold_calls else -math.inf
        self.info = info
        self.name = info.name
        self.state: PodState | None = None  # until this session's first report
        self.usage: Usage | None = None
        self.routed = False
        self.has_served = False  # in this run of the pod or an earlier one
        self.replay_failure: str | None = None
        self.leaving = False  # its removal has been asked for
        self.evicting = False  # it is to be drained, then replaced
        self.dismissed = False  # and someone asked for that, so even its jobs have only `drain_timeout`
        self.forced = False  # with no wait at all
        self.draining_since: float | None = None
        self.step_key: str | None = None  # the workers that the step under way is for
        self.failures: dict[str, Exception] = {}  # by key: why they did not load
        self.failed_steps = 0
        self._excused_at = -math.inf
        self._restart_step_timeout: Callable[[], None] = ignore
        self.worker_restarts = 0  # as last reported, in this session or an earlier one
        self.earlier_restarts = 0  # under this name, beyond those that the backend counts
        self.on_request: Callable[[Any], None] = ignore  # of the pod, for data
        self._answered = asyncio.Event()
        self._log_buffer = log_buffer
        self._output = LogSource(log_buffer.output, info.name)
        self._tasks = tasks
        self._on_change = on_change
        self._earlier_end = str(info.ended)
        self._not_before = self._busy_at = 0.0
        self._waiting_since = time.monotonic()  # for its container to run, if it does not
        self._step: BackgroundTask | None = None
        self._maintainer: BackgroundTask | None = None
        self.connection = PodConnection(info.name, greeting, peers, self._take_note, self._connection_changed)
        self.destination = Destination(info.name, self.connection.caller, on_drained=self._changed)
        self.destination.workers = None if may_hold_calls else ()
        self._dial()

    @property
    def connected(self) -> bool:
        return self.connection.connected and self.state is not None

    @property
    def healthy(self) -> bool:
        return self.connected and not self.info.terminating and bool(self.state and self.state.workers)

    @property
    def excused_at(self) -> float:
        """When it was last in a queue, or more of a mount arrived. Launches are timed from then."""
        return time.monotonic() if self.info.queued else self._excused_at

    @property
    def restarts(self) -> int:
        return self.earlier_restarts + self.info.restarts + self.worker_restarts

    @property
    def was_lost(self) -> bool:
        """Whether its end, if it has ended, was nobody's wish."""
        return self.has_served and (not self.leaving or (self.evicting and not self.dismissed))

    @property
    def revision_uid(self) -> str:
        """Of its active workers. Empty if it has none."""
        return ((self.state and self.state.active) or "").partition("/")[0]

    @property
    def is_earlier_release(self) -> bool:
        """Such a pod has no sessions, replays or `cancel_grace`, and keeps no old worker for a job."""
        return self.state is not None and self.state.abandoned is None

    @property
    def has_data(self) -> bool:
        return self.state is not None and self.state.refs is not None

    @property
    def abandoned(self) -> Abandoned:
        return (self.state and self.state.abandoned) or Abandoned()

    @property
    def is_blocked(self) -> bool:
        """Whether abandoned calls leave it no slot, or no worker a thread."""
        workers = self.state.workers if self.state else 0
        return 0 < self.destination.capacity <= self.abandoned.calls or 0 < workers <= self.abandoned.blocked

    @property
    def cause(self) -> str | None:
        """Why it is not ready, if anything is known."""
        info, state = self.info, self.state
        error = info.failure or info.waiting or next(iter(self.failures.values()), self.replay_failure)
        if error is not None:
            return str(error)
        if not self.connected:
            return self.connection.trouble or (str(info.ended) if info.ended else None)
        if state and state.cause:
            return state.cause
        if state and state.mounting and state.mounting.path:
            return str(state.mounting)
        if self.is_blocked or self.abandoned.blocked:
            return _BLOCKED
        return "loading its workers" if self.step_key and not self.healthy else None

    @property
    def trouble(self) -> str | None:
        """Why it is no use to wait for all its workers, if so."""
        state, info = self.state, self.info
        if state is None:
            is_overdue = info.waiting and time.monotonic() - self._waiting_since > _REACH_TIMEOUT
            return self.cause if info.failure or is_overdue else None
        if state.active is None and self.failures:
            return self.cause
        if any(each.status == "failed" for each in state.processes) or CANNOT_RESTART in str(state.cause):
            return state.cause
        return self.replay_failure

    @contextlib.contextmanager
    def in_session(self, worker: str, *, returning: bool) -> Iterator[None]:
        """The pod keeps the count, for the next gateway."""
        destination = self.destination
        destination.sessions.open(worker, returning=returning)
        self.connection.caller.note("sessions", destination.open_sessions)
        try:
            yield
        finally:
            destination.sessions.close(worker)
            self.connection.caller.note("sessions", destination.open_sessions)
            if destination.draining:
                self._changed()

    def is_out_of_reach(self, launch_timeout: float) -> bool:
        """Whether it has not answered for too long, though the backend knows of nothing wrong with it."""
        reach = self.connection.reach
        timeout = _REACH_TIMEOUT if reach.was_reached else max(_REACH_TIMEOUT, launch_timeout)
        return _should_answer(self.info) and reach.blamed > timeout

    def open_calls(self, now: float) -> int:
        """Those that its removal would cut off. A result on its way counts, for a moment."""
        destination = self.destination
        if destination.life is None and now - self._adopted_at < ANSWER_TIMEOUT:
            return 1
        # Its end would leave in doubt the queued calls of every client that is not back yet.
        if destination.holdings.expired and now - self._adopted_at < _RETURN_TIMEOUT:
            return 1
        if destination.in_flight or destination.holdings.unclaimed:
            self._busy_at = now
            return max(destination.in_flight, 1)
        waited = now - max(self._busy_at, self.draining_since or now)
        return int(destination.undelivered > 0 and waited < _RECEIPT_TIMEOUT)

    def web_requests(self) -> int:
        handlers = self.destination.caller.calls.values()
        return sum(isinstance(each, Relay) and "asgi" in each.frame[5] for each in handlers)

    def busy_for(self, key: str) -> bool:
        """Whether a step is under way, or workers with this key failed too recently to try again."""
        return self._step is not None or (key in self.failures and time.monotonic() < self._not_before)

    def has_workers_besides(self, key: str) -> bool:
        """Starting, running or stopping."""
        state = self.state or PodState()
        return state.leaving or bool({state.active, state.staged, self.step_key} - {None, key})

    def update(self, info: ReplicaInfo) -> None:
        if info.terminating and info.ended and str(info.ended) != str(self.info.ended):
            self.connection.caller.note("ending", info.ended.reason)  # the pod itself sees only a SIGTERM
        if not _should_answer(self.info):
            self.connection.reach.blamed = 0.0
        if not self.info.waiting:
            self._waiting_since = time.monotonic()
        self._excused_at, self.info = self.excused_at, info
        self._dial()
        self._end_calls_if_dead()
        self._changed()

    def set_draining(self, draining: bool, now: float) -> None:
        if draining != self.destination.draining:
            self.destination.draining, self.draining_since = draining, now if draining else None
            self.connection.caller.note("draining", draining)

    async def kill_workers(self) -> None:
        """Fail all its calls now. A pod that cannot be reached gets no time either."""
        if self.is_earlier_release:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_HALT_TIMEOUT):
                    await self.operate("halt", {})
        self.connection.caller.note("kill", "Forced")
        self.forced = True

    def hang_up(self) -> None:
        if self._maintainer is not None:
            self._maintainer.cancel()
        self.connection.hang_up()

    def close(self, error: Exception) -> None:
        self.leaving = True
        for task in (self._maintainer, self._step):
            if task is not None:
                task.cancel()
        self._end_calls(error)

    def _end_calls(self, error: Exception) -> None:
        """On most clusters a worker that runs out of memory takes its whole pod with it."""
        if isinstance(error, PodTerminatedError) and error.oom_killed and self.destination.in_flight > 1:
            error = shared(error, self.destination.in_flight, _USUAL_AGE)
        self.connection.end_session(error)

    async def wait_for_first_answer(self) -> None:
        """A gateway that has just taken over is still dialling."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT):
                await self._answered.wait()

    async def operate(self, name: str, arguments: dict[str, Any]) -> Any:
        return await operate(self.connection.caller, name, arguments)

    def begin(self, key: str, step: Callable[[], Awaitable[object]], limit: float | None = None) -> None:
        """Take a step, which fails if it lasts `limit` seconds in which no part of a mount arrives."""
        self.step_key = key
        take = partial(self._take_step, key, step, limit)
        self._step = self._tasks.start(f"a step of {self.name}", take, on_end=self._step_ended)

    def abandon_step(self) -> None:
        if self._step is not None:
            self._step.cancel()

    def forget_failures(self, *, but: Collection[str]) -> None:
        """Workers that are no longer wanted say nothing of this replica's health."""
        if self.failures and self.failures.keys().isdisjoint(but):
            self.failures, self.failed_steps = {}, 0

    async def _take_step(self, key: str, step: Callable[[], Awaitable[object]], limit: float | None) -> None:
        timeout = asyncio.timeout(limit)

        def restart_timeout() -> None:
            if limit and not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + limit)

        try:
            async with timeout:
                self._restart_step_timeout = restart_timeout
                await step()
        except Exception as error:  # the user's own start-up errors arrive here
            self.failures = {key: self._too_slow(limit) if limit and timeout.expired() else error}
            self.failed_steps += 1
            self._not_before = time.monotonic() + backoff(self.failed_steps, 1.0, _LONGEST_BACKOFF)
            self._log_buffer.event(f"{self.name} could not start its workers: {self.failures[key]}")
        else:
            self.failures, self.failed_steps = {}, 0
        finally:
            self._restart_step_timeout = ignore

    def _too_slow(self, limit: float) -> ServiceTimeoutError:
        return ServiceTimeoutError(
            f"{self.name} was not ready in {limit:g} s, and was still loading its workers. "
            "If it needs longer, raise Compute(launch_timeout=)"
        )

    def _step_ended(self) -> None:
        self._step = self.step_key = None
        self._changed()

    def _dial(self) -> None:
        if self._maintainer is None and self.info.address is not None:
            self.destination.address = self.info.address
            maintain = partial(self.connection.maintain, self.info.address, self.info.port)
            self._maintainer = self._tasks.keep_running(f"the connection to {self.name}", maintain)

    def _changed(self) -> None:
        self._on_change(self)

    def _connection_changed(self) -> None:
        if self.destination.caller is not self.connection.caller:
            self.destination.begin_session(self.connection.caller)
            self.state = None
        self._changed()
        self._end_calls_if_dead()

    def _end_calls_if_dead(self) -> None:
        info = self.info
        ended = info.terminating or (info.ended is not None and str(info.ended) != self._earlier_end)
        if ended and not self.connection.connected and self.connection.caller.calls:
            self._end_calls(info.ended or PodTerminatedError(self.name, "Deleted"))

    def _take_note(self, topic: str, data: Any) -> None:
        try:
            if topic == "lines":
                self._output.write([(float(at), rank, call, str(text)) for at, rank, call, text in data])
            elif topic == "numbering":
                source, first = data
                self._output.number_from(str(source), int(first))
            elif topic == "event":
                self._log_buffer.event(str(data), limit=EVENT_LIMIT)
            elif topic == "request":
                self.on_request(data)
            elif topic == "usage":
                self.usage = dataclass_codec.load(Usage, data, strict=False)
            elif topic == reported_load.TOPIC:
                self.destination.reported = None if data is None else reported_load.ReportedLoad.parse(data)
            elif topic == "state":
                self._take_state(dataclass_codec.load(PodState, data, strict=False))
            else:
                self.destination.take_note(topic, data)
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"the note {topic!r} is malformed: {error}") from None

    def _take_state(self, state: PodState) -> None:
        # A pod says that it restarts a worker before it knows why that died.
        if state.cause and state.cause not in (RESTARTING, self.state and self.state.cause):
            self._log_buffer.event(f"{self.name}: {state.cause}")
        if self.state is not None and state.restarts > self.state.restarts and not self.forced:
            self._log_buffer.event(f"{self.name}: {RESTARTING}")
        if self.state is None:  # an earlier session, or an earlier gateway, may have told it otherwise
            self.connection.caller.note("draining", self.destination.draining)
        if self.state is not None and self.state.active != state.active:
            self.destination.missed_broadcast = False
        if self.state is not None and self.state.mounting != state.mounting:
            self._excused_at = time.monotonic()
            self._restart_step_timeout()
        self.destination.missed_broadcast |= state.missed_broadcast
        self.state = state
        if not self.forced:  # or else someone asked for its workers' end
            self.worker_restarts = state.restarts
        self.destination.models, self.destination.refs = state.models, state.refs or ()
        self._answered.set()
        self.destination.take_holdings(state.life, state.holdings)
        self._changed()

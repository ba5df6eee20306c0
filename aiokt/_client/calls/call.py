"""One call, from its arguments to its answer: deadline, retries, lanes and streams."""

import asyncio
import contextlib
import contextvars
import itertools
import os
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from aiokt._client.calls.metering import metered_attempt
from aiokt._client.calls.plan import CallPlan
from aiokt._client.calls.streams import Stream
from aiokt._client.calls.tracing import trace_attempt
from aiokt._client.connection.attempt import Attempt, Unsent
from aiokt._client.connection.session import session_for
from aiokt._client.connection.waits import AttemptWait
from aiokt._client.data.arguments import routing_hint
from aiokt._context import current, place
from aiokt.wire import hooks
from aiokt.wire.backoff import backoff
from aiokt.wire.calls.request import Failed
from aiokt.wire.calls.retrying import is_retriable, rerun_after
from aiokt.wire.calls.suspicion import Suspicion, suspicion_after
from aiokt.wire.codecs import Payload, decode, encode_call, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import (
    CallTimeout,
    Error,
    GatewayUnavailable,
    Overloaded,
    PodTerminatedError,
    SessionLost,
    TransientError,
    WorkerCrashed,
)
from aiokt.wire.schema.spans import SDK

_RESENDS = 50


def _renumber() -> None:
    global _request_ids
    _request_ids = map(f"{os.urandom(6).hex()}-%x".__mod__, itertools.count(1))


_request_ids: "map[str]"
_renumber()
os.register_at_fork(after_in_child=_renumber)


async def call(
    plan: CallPlan,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    spent: float = 0.0,
    sent: "Sent | None" = None,
) -> Any:
    """`spent` is how much of the timeout is gone already. With `sent`, carry on from its first attempt."""
    state = sent or CallState(plan, args, kwargs, spent)
    attempt = sent.attempt if sent else state.send()
    while True:
        try:
            payload = await attempt.answer
            if payload is not None and not plan.broadcast:
                return decode(payload, plan.codec)
            return await _gather(state, attempt, payload)
        except Failed as failed:
            # Its traceback would tie this frame, and so the call's values, into a cycle.
            failure = failed.with_traceback(None)
        except BaseException:
            attempt.cancel()
            raise
        await state.recover(failure)
        attempt = state.send()


class CallSite(CallPlan):
    """A plan that makes its own calls, so that a handle can call without importing this module."""

    call = call


async def _gather(state: "CallState", attempt: Attempt, summary: Payload | None) -> Any:
    """The results of a call that ran in several processes, or else its stream."""
    plan = state.plan
    if summary is None and (plan.streams or not attempt.has_lanes):
        return Stream.of(Items(state, attempt))
    results = {}
    with contextlib.suppress(StopAsyncIteration):
        while summary is None:
            lane, is_item, payload = await attempt.next_in_lane()
            if is_item:
                return Stream.of(Items(state, attempt, (lane, decode(payload, plan.codec))))
            results[lane] = payload
    if plan.broadcast:
        lanes = plain.unpack(summary or attempt.summary)
        return {replica: decode(results[lane], plan.codec) for replica, lane in lanes.items()}
    return [decode(results[lane], plan.codec) for lane in sorted(results)]


class CallState:
    """What lasts from one attempt to the next."""

    __slots__ = (
        "body",
        "deadline",
        "failures",
        "options",
        "parent",
        "plan",
        "request_id",
        "resends",
        "suspicion",
    )

    suspicion: Suspicion  # unset until it has shared a worker that died

    def __init__(self, plan: CallPlan, args: tuple[Any, ...], kwargs: dict[str, Any], spent: float) -> None:
        timeout = plan.options.timeout
        self.deadline = None if timeout is None else time.monotonic() + timeout - spent
        self.plan = plan
        self.body = encode_call(args, kwargs, plan.codec)
        self.request_id = plan.options.request_id or next(_request_ids)
        self.options = plan.attended
        if hooks.refs_exist:
            self.options = self.options | routing_hint(args, kwargs)
            if plan.options.by_ref:  # a plan outlasts its lease if the client closes, or the process forks
                self.options["by_ref"] = plan.owner_of_results()
        self.failures = self.resends = 0
        self.parent = parent = current.get()
        if parent is not None:
            self.options = {**self.options, "via": parent.via}
            if parent.deadline is not None:
                self.deadline = min(parent.deadline, self.deadline or parent.deadline)

    def send(self) -> Attempt:
        plan, deadline = self.plan, self.deadline
        if deadline is not None and deadline <= time.monotonic():
            raise self._timeout()
        session = session_for(plan.client, plan.info.namespace, plan.info.name)
        loop = session.loop
        attempt = metered_attempt(session) if plan.metered else Attempt(session.caller, loop.create_future())
        attempt.method = plan.method
        attempt.request_id = self.request_id
        attempt.options = self.options
        attempt.body = self.body
        attempt.deadline = deadline
        attempt.on_log = plan.print_lines
        attempt.undo = None if deadline is None and not place.runs_calls else self._watch(attempt, loop)
        if SDK in sys.modules or (self.parent is not None and self.parent.trace):
            trace_attempt(attempt, plan.info.name, self.parent)
        limiter = session.limiters[plan.line]
        if plan.patient and "apart" not in self.options:
            limiter.submit_paced(attempt)
        else:
            limiter.submit(attempt)
        return attempt

    def _watch(self, attempt: Attempt, loop: asyncio.AbstractEventLoop) -> list[Callable[[], object]]:
        undo: list[Callable[[], object]] = []
        if self.deadline is not None:
            left = self.deadline - time.monotonic()
            undo.append(loop.call_later(left, self._time_out, attempt).cancel)
        if self.parent is not None:
            undo.append(
                self.parent.on_cancel(lambda: _soon(loop, lambda: attempt.abort(asyncio.CancelledError())))
            )
            # As the parent's own. Lines of no call's go to every caller, and round a circle for ever.
            context = contextvars.copy_context()
            attempt.on_log = lambda source, lines: context.run(self.plan.print_lines, source, lines)
        if place.runs_calls:
            info = self.plan.info
            wait = AttemptWait(
                info.namespace, info.name, next(_request_ids), attempt, _as_if_refused(attempt)
            )
            if (forget := place.watch(self.parent, wait)) is not None:
                attempt.options = {**attempt.options, "wait": wait.id}
                undo.append(forget)
        return undo

    def _time_out(self, attempt: Attempt) -> None:
        attempt.time_out(self._timeout())

    def _timeout(self) -> Exception:
        timeout = self.plan.options.timeout
        if timeout is None or (self.parent is not None and self.parent.deadline == self.deadline):
            limit = "before its caller's own deadline"
        else:
            limit = f"within its timeout of {timeout:g} s"
        return self._identified(CallTimeout(f"{self.plan.label} did not finish {limit}"))

    def _identified(self, error: Exception) -> Exception:
        """A `request_id` that the error has already is its own, or that of a nested call, and stays."""
        attributes = vars(error)  # not setattr: the class may be a frozen dataclass
        attributes.setdefault("request_id", self.request_id)
        if isinstance(notes := attributes.setdefault("__notes__", []), list):
            left_out = self.plan.left_out if isinstance(error, ImportError | FileNotFoundError) else None
            if left_out and (reason := left_out.explain(str(error))):
                notes.append(reason)
            notes.append(f"This was request {self.request_id} to {self.plan.label}")
        return error

    def fail(self, error: Exception) -> NoReturn:
        if self._ends_session(error):
            lost = SessionLost(f"the session's worker has gone, and its state with it: {error}")
            raise self._identified(lost) from error
        raise self._identified(error) from error.__cause__  # the cause prints the remote frames

    def _waits_for_room(self, error: Exception) -> bool:
        """A map's item does, if the queue was full. In a service not for ever: it may hold what they need."""
        is_from_gateway = isinstance(error, Overloaded) and not error.remote_traceback
        is_full = is_from_gateway and not hasattr(error, "cycle")
        return self.plan.patient and is_full and (self.parent is None or self.resends < _RESENDS)

    def _ends_session(self, error: Exception) -> bool:
        """An error with a traceback is one that the target raised, perhaps from a call of its own."""
        is_loss = isinstance(error, WorkerCrashed | PodTerminatedError) and not error.remote_traceback
        return is_loss and self.plan.options.session is not None

    async def recover(self, failed: Failed) -> None:
        """Wait until it is time to send the call again, or raise its error."""
        error, options = failed.exception(), self.plan.options
        away = (failed.unstarted or isinstance(failed, Unsent)) and isinstance(error, GatewayUnavailable)
        if (failed.unstarted and self.resends < _RESENDS) or (away and self.plan.patient):
            self.resends += 1
            delay = backoff(self.resends, 0.005, 1.0)
        elif self._ends_session(error):
            self.fail(error)
        elif self._waits_for_room(error):
            self.resends += 1
            delay = backoff(self.resends, 0.05, 1.0) + getattr(error, "retry_after", 0.0)
            info = self.plan.info
            session_for(self.plan.client, info.namespace, info.name).limiters[self.plan.line].slow_down()
        elif options.retries and (suspicion := suspicion_after(error, getattr(self, "suspicion", None))):
            self.suspicion, self.options, delay = suspicion, self.options | suspicion.options, 0.0
        elif rerun := rerun_after(
            failed.failure,
            retriable=isinstance(error, (TransientError, *options.retry_on)) or is_retriable(failed.failure),
            used=self.failures,
            retries=options.retries,
            pauses=options.backoff,
        ):
            self.failures += rerun.uses_retry
            delay = rerun.pause
        else:
            self.fail(error)
        if self.deadline is not None and (left := self.deadline - time.monotonic()) <= delay:
            await asyncio.sleep(left)
            raise self._timeout() from error
        await asyncio.sleep(delay)


class Sent(CallState):
    """A call that is sent at once. It needs no task unless its answer is more than a plain result."""

    __slots__ = ("answer", "attempt")

    def __init__(self, plan: CallPlan, args: tuple[Any, ...]) -> None:
        CallState.__init__(self, plan, args, {}, 0.0)
        self.attempt = self.send()
        self.answer = self.attempt.answer

    def is_plain(self) -> bool:
        answer = self.answer
        return not answer.cancelled() and answer.exception() is None and answer.result() is not None

    def result(self) -> Any:
        payload = self.answer.result()
        assert payload is not None
        return decode(payload, self.plan.codec)

    def carry_on(self) -> Coroutine[Any, Any, Any]:
        return call(self.plan, (), {}, sent=self)

    def cancel(self) -> None:
        self.attempt.cancel()


def _as_if_refused(attempt: Attempt) -> Callable[[Exception], None]:
    return lambda error: attempt.abort(Failed(pack_failure(error), False))


def _soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    """From any thread. A loop that has closed has no calls left."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


class Items:
    """The items of an admitted stream. It is sent again after a failure only until one has arrived."""

    def __init__(self, state: CallState, attempt: Attempt, *taken: Any) -> None:
        self._state = state
        self._attempt = attempt
        self._taken = list(taken)
        self._begun = bool(taken)

    async def take(self) -> Any:
        if self._taken:
            return self._taken.pop()
        while True:
            try:
                item = await self._read(self._attempt)
                self._begun = True
                return item
            except Failed as failed:
                failure = failed.with_traceback(None)
            if self._begun:
                self._state.fail(failure.exception())
            await self._state.recover(failure)
            self._attempt = self._state.send()

    async def _read(self, attempt: Attempt) -> Any:
        plan = self._state.plan
        if not self._begun and await attempt.answer is not None:
            raise Error(f"{plan.label} was redeployed and is no longer a generator")
        if not attempt.has_lanes:
            return decode(await anext(attempt), plan.codec)
        lane, _, payload = await attempt.next_in_lane()
        return lane, decode(payload, plan.codec)

    def close(self) -> None:
        self._attempt.cancel()

    def close_soon(self) -> None:
        """Safe in any thread, and in the middle of anything."""
        _soon(self._attempt.answer.get_loop(), self.close)

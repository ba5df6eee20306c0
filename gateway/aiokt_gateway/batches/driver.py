"""Runs one batch for as long as it has items to run.

Each turn makes one commit: the outcomes that have come, and the attempts that are about to be sent. The
gateway may die at any point. The next one resumes the attempts of the last commit as a client would.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.batch_inputs import StoredInputs
from aiokt.wire.codecs.failures import failure_text, pack_failure
from aiokt.wire.errors import CallLost, JobNotFound
from aiokt_gateway.batches.calls import BatchCalls
from aiokt_gateway.batches.throughput import Throughput
from aiokt_gateway.batches.window import Window
from aiokt_gateway.batches.worklist import Worklist
from aiokt_gateway.control.loader import concurrency_of
from aiokt_gateway.control.service import Service
from aiokt_gateway.routing.origin import epoch_of
from aiokt_gateway.store.batches import Advance, BatchStore, StoredBatch
from aiokt_gateway.store.database import StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")

_BETWEEN_COMMITS = 0.01
_OPEN_BYTES = 128 * 1024**2  # of arguments
_SENDS_AT_A_TIME = 2000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


class BatchDriver:
    def __init__(
        self, batch: StoredBatch, service: Service, store: BatchStore, on_commit: Callable[[], None]
    ) -> None:
        self.batch = batch
        self.throughput = Throughput(time.monotonic())
        self._trouble: str | None = None
        self._service = service
        self._store = store
        self._on_commit = on_commit
        self._news = asyncio.Event()
        self._stops = batch.stops
        self._is_stale = self._is_abandoned = False
        self._calls: BatchCalls | None = None
        self._inputs = StoredInputs(lambda item: self._insist(lambda: store.inputs(batch, item)))
        self._window = Window()
        self._retaken = 0  # the step up to which no failure is left to retry
        self._refusals = 0  # turns in a row in which the service took none
        self._held_until = 0.0

    @property
    def running(self) -> int:
        return self._calls.running if self._calls else 0

    @property
    def holdup(self) -> str | None:
        return self._trouble or (None if self._service.router.destinations else self._service.cause)

    @property
    def _is_stopped(self) -> bool:
        return self._is_abandoned or self.batch.stops != self._stops

    def refresh(self, seen: StoredBatch | None = None) -> None:
        """The batch may have been changed by another. If it was stopped, no item starts from now on."""
        if seen is not None and seen.stops > self._stops:
            self.abandon()
        self._is_stale = True
        self._news.set()

    def abandon(self) -> None:
        """Cancel its items. If only `run` is cancelled, they go on for the next gateway."""
        was_abandoned, self._is_abandoned = self._is_abandoned, True
        if self._calls is not None and not was_abandoned:
            self._calls.close()

    async def run(self) -> None:
        try:
            with contextlib.suppress(JobNotFound):  # it was deleted
                await self._run()
        except Exception:
            self.abandon()
            raise
        self.abandon()

    async def _run(self) -> None:
        await self._reread()
        checkpoint = await self._insist(lambda: self._store.checkpoint(self.batch))
        if self._is_stopped or self.batch.idle_since is not None:
            return
        work = Worklist.load(checkpoint, self._stops, time.monotonic())
        calls = self._calls = BatchCalls(self._service, f"{self.batch.id}-{self._stops}", self._news.set)
        unsent, stamp = await self._left_open(work), None
        while not self._is_stopped and self.batch.idle_since is None:
            self._news.clear()
            began = time.monotonic()
            ended = self._take_endings(work, calls)
            retaken = await self._take_up_failures(work)
            unsent |= await self._begin_more(work, calls)
            if ended or unsent or retaken or stamp != calls.stamp:
                stamp = calls.stamp
                advance = Advance(work.take_outcomes(), work.checkpoint(stamp, time.monotonic()), retaken)
                await self._commit(advance)
            if not self._is_stopped:
                self._send(work, calls, unsent)
                calls.stored()
            if self.batch.idle_since is None:
                await self._wait(work, began)
            if self._is_stale:
                await self._reread()

    async def _left_open(self, work: Worklist) -> dict[int, bytes]:
        """The arguments of the attempts to resume. Only those of an earlier gateway can be."""
        lost = pack_failure(CallLost("the item may or may not have run: the gateway lost track of it"))
        if epoch_of(work.stamp) == self._service.origins.epoch:
            for number in list(work.open):
                work.fail(number, lost, self.batch.settings, time.monotonic())
        return {number: await self._inputs.at(item) for number, item in work.open.items()}

    def _take_endings(self, work: Worklist, calls: BatchCalls) -> int:
        count, refusal, now = 0, None, time.monotonic()
        for number, data, failed, unstarted in calls.take_endings():
            count += 1
            if not failed:
                work.succeed(number, data)
                continue
            assert isinstance(data, bytes)
            if unstarted:
                work.put_back(number)
                refusal = data
            else:
                work.fail(number, data, self.batch.settings, now)
        if refusal is not None:
            self._refusals += 1
            self._held_until = now + backoff(self._refusals, _FIRST_PAUSE, _LONGEST_PAUSE)
            self._trouble = failure_text(refusal)[0] if self._refusals > 1 or not calls.running else None
        elif count or (self._trouble and calls.running):
            self._refusals, self._trouble = 0, None
        self._window.count_turn(count, now)
        return count

    async def _take_up_failures(self, work: Worklist) -> int | None:
        """Of those that are to be retried, one step's. Gives that step."""
        if self._retaken >= self.batch.retried or work.is_crowded:
            return None
        step, items = await self._insist(lambda: self._store.to_retry(self.batch))
        self._retaken = self.batch.retried if step is None else step
        work.add_due(items)
        self._news.set()
        return step

    def _room(self, work: Worklist, calls: BatchCalls) -> int:
        service, serving = self._service, self._service.serving
        method = serving.interface.methods.get(self.batch.method) if serving and serving.interface else None
        size = self._window.size(
            service.router,
            running=calls.running if service.router.rate else 0,
            priority=self.batch.settings.options.get("priority", 0),
            threads=None if method is None or method.is_async else concurrency_of(service.spec, None),
            max_queued=service.spec.serving.max_queued,
        )
        return size - len(work.open)

    async def _begin_more(self, work: Worklist, calls: BatchCalls) -> dict[int, bytes]:
        """Gives the arguments of each new attempt."""
        now, begun, size = time.monotonic(), dict[int, bytes](), calls.argument_bytes
        for _ in range(min(self._room(work, calls), _SENDS_AT_A_TIME) if now >= self._held_until else 0):
            if size >= _OPEN_BYTES or (item := work.upcoming(self.batch.total, now)) is None:
                break
            arguments = begun[work.begin(item)] = await self._inputs.at(item)
            size += len(arguments)
        if len(begun) == _SENDS_AT_A_TIME:
            self._news.set()
        return begun

    async def _commit(self, advance: Advance) -> None:
        known = self.batch
        self.batch = await self._insist(lambda: self._store.advance(known, advance))
        self.throughput.count(len(advance.outcomes), time.monotonic())
        if self.batch.total != known.total or self.batch.retried != known.retried:
            self._news.set()
        self._on_commit()

    def _send(self, work: Worklist, calls: BatchCalls, unsent: dict[int, bytes]) -> None:
        batch, now = self.batch, time.monotonic()
        for number, arguments in unsent.items():
            item = work.open[number]
            options, since = work.options(item, batch.settings), work.since.get(number)
            calls.send(number, batch.method, f"{batch.name}-{item}", options, arguments, since)
        unsent.clear()
        calls.resumed()
        calls.set_backlog(max(batch.unfinished - len(work.open) - work.paused(now), 0))
        self._service.router.stats.last_active = now  # or it might expire while its items pause

    async def _wait(self, work: Worklist, turn_began: float) -> None:
        """For news, or the end of a pause. What was due already has been begun, or waits for room."""
        due = min((each for each in (work.next_due, self._held_until) if each > turn_began), default=None)
        await asyncio.sleep(_BETWEEN_COMMITS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(due and due - time.monotonic()):
                await self._news.wait()

    async def _reread(self) -> None:
        self._is_stale = False
        self.batch = await self._insist(lambda: self._store.get(self.batch.service_key, self.batch.id))

    async def _insist(self, ask: Callable[[], Awaitable[T]]) -> T:
        """The pods hold their results meanwhile, so a full disk delays the batch and loses nothing."""
        failures = 0
        while True:
            try:
                answer = await ask()
            except StoreError as error:
                logger.error("the batch %s waits: %s", self.batch.name, error)
                failures, self._trouble = failures + 1, str(error)
                await asyncio.sleep(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE))
            else:
                self._trouble = None if failures else self._trouble
                return answer

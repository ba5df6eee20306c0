"""A gateway's batches: their store, and a driver for each of its services' batches that has items to run."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from aiokt.wire.errors import Error, GatewayUnavailable, JobNotFound
from aiokt.wire.schema.batches import BatchProgress, BatchState
from aiokt_gateway.batches.driver import BatchDriver
from aiokt_gateway.clock import clock
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.batches import TORN_DOWN, BatchStore, StoredBatch
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.tasks import BackgroundTask, Tasks

logger = logging.getLogger(__name__)

_TICK = 1.0
_FORGETTING_EVERY = 60.0
_SENDER_SILENT_AFTER = 30.0


class _Driving(NamedTuple):
    driver: BatchDriver
    task: BackgroundTask


class BatchManager:
    def __init__(self, store: BatchStore, controller: Controller, tasks: Tasks) -> None:
        self.store = store
        self._controller = controller
        self._tasks = tasks.child()
        self._driving: dict[str, _Driving] = {}  # by the batch's id
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._due = asyncio.Event()

    def start(self) -> None:
        self._tasks.keep_running("the batches' clock", self._keep_driving, vital=True)
        self._tasks.keep_running("forgetting old batches", self._keep_forgetting)

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def adopt(self, _: Service) -> None:
        self._due.set()

    async def give_up(self, shard: Shard) -> None:
        """Running items carry on, for the next owner to find."""
        await self._halt(lambda key: key in shard)

    async def forget_service(self, key: ServiceKey) -> None:
        """On disk first: an item that is open there, and that no pod holds, would be run again."""
        try:
            for batch in await self.store.unfinished(key):
                await self._stop_torn_down(batch)
        except (StoreError, GatewayUnavailable) as error:  # the clock sees to it later
            logger.error("%s", error)
        for driver in await self._halt(key.__eq__):
            driver.abandon()

    async def _halt(self, among: Callable[[ServiceKey], bool]) -> list[BatchDriver]:
        halted = [each for each in self._driving.values() if among(each.driver.batch.service_key)]
        for _, task in halted:
            task.cancel()
        for _, task in halted:
            await task.wait()
        return [each.driver for each in halted]

    def service(self, key: ServiceKey) -> Service:
        """Raises unless it can take items."""
        if (service := self._taking(key)) is None:
            raise self._controller.not_found(key)
        return service

    def _taking(self, key: ServiceKey) -> Service | None:
        shard = self._controller.shards.get(self._controller.shard_number(key))
        is_routed = shard is not None and key.name in shard.routers(key.namespace)  # not in a teardown
        return self._controller.running(key) if is_routed else None

    async def change(
        self, key: ServiceKey, write: Callable[[BatchStore], Awaitable[StoredBatch]]
    ) -> StoredBatch:
        """Write as the service's owner, and tell whoever it concerns."""
        async with self.as_owner(key) as store:
            batch = await write(store)
        self.changed(batch)
        return batch

    @contextlib.asynccontextmanager
    async def as_owner(self, key: ServiceKey) -> AsyncIterator[BatchStore]:
        async with self._controller.shard_of(key).as_owner() as fence:
            yield self.store.fenced(fence)

    def changed(self, batch: StoredBatch) -> None:
        self._drive(batch)
        self._tell(batch.id)

    async def _stop_torn_down(self, batch: StoredBatch, unless_of: float | None = None) -> None:
        key = batch.service_key
        with contextlib.suppress(JobNotFound):
            await self.change(key, lambda store: store.stop(key, batch.id, TORN_DOWN, unless_of=unless_of))

    def next_change(self, id: str) -> asyncio.Event:
        """Take it before reading. A write whose answer is lost does not set it, so wait only so long."""
        return self._changes.setdefault(id, asyncio.Event())

    def _tell(self, id: str) -> None:
        if (event := self._changes.pop(id, None)) is not None:
            event.set()

    def progress(self, batch: StoredBatch) -> BatchProgress:
        driving = None if batch.stopped else self._driving.get(batch.id)
        cancelled = batch.unfinished if batch.stopped else 0
        running = min(driving.driver.running, batch.unfinished) if driving else 0
        return BatchProgress(
            state=_state(batch),
            total=batch.total,
            queued=batch.unfinished - cancelled - running,
            running=running,
            succeeded=batch.succeeded,
            failed=batch.failed,
            cancelled=cancelled,
            has_all_inputs=bool(batch.sealed),
            size=batch.bytes,
            trouble=driving.driver.holdup if driving else self._why_idle(batch),
        )

    def rate(self, batch: StoredBatch) -> float | None:
        """Items a second, while it runs here."""
        driving = None if batch.stopped else self._driving.get(batch.id)
        return driving.driver.throughput.per_second(time.monotonic()) if driving else None

    def _why_idle(self, batch: StoredBatch) -> str | None:
        if batch.stopped == TORN_DOWN:
            return f"{batch.service} was torn down"
        idle = 0.0 if batch.idle_since is None else self.store.clock() - batch.idle_since
        if _state(batch) == "receiving" and idle > _SENDER_SILENT_AFTER:
            return "no more inputs are coming in. If the program that sent them has died, run it again"
        return None

    def _drive(self, batch: StoredBatch) -> None:
        if (driving := self._driving.get(batch.id)) is not None:
            driving.driver.refresh(batch)
            return
        service = self._taking(batch.service_key)
        if service is None or batch.idle_since is not None or batch.service_created != service.record.created:
            return

        def ended() -> None:
            del self._driving[batch.id]
            if driver.batch.idle_since is not None:  # it may have been given more meanwhile
                self._due.set()

        store = self.store.fenced(self._controller.shard_of(service.key).fence)
        driver = BatchDriver(batch, service, store, partial(self._tell, batch.id))
        self._driving[batch.id] = _Driving(
            driver, self._tasks.start(f"batch {batch.name}", driver.run, on_end=ended)
        )

    async def _keep_driving(self) -> None:
        while True:
            with anyio.move_on_after(_TICK):
                await self._due.wait()
            self._due.clear()
            for driver, _ in self._driving.values():
                driver.refresh()
            with contextlib.suppress(Error):  # the store is away, or a shard or a batch has gone meanwhile
                for batch in await self.store.busy():
                    if batch.id not in self._driving:
                        await self._take_up(batch)

    async def _take_up(self, batch: StoredBatch) -> None:
        """Drive it, or stop it if its service went while the store was away."""
        service = self._taking(batch.service_key)
        if self._controller.is_absent(batch.service_key):
            await self._stop_torn_down(batch)
        elif service is not None and service.record.created != batch.service_created:
            await self._stop_torn_down(batch, unless_of=service.record.created)
        else:
            self._drive(batch)

    async def _keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(_FORGETTING_EVERY)
            if 0 in self._controller.shards:
                with contextlib.suppress(StoreError, JobNotFound):
                    await self.store.forget_old(clock.for_deleting())


def _state(batch: StoredBatch) -> BatchState:
    if batch.stopped:
        return "cancelled"
    if not batch.sealed:
        return "receiving"
    return "running" if batch.unfinished else "failed" if batch.failed else "succeeded"

"""The parts of a gateway, and the order in which they start and stop."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

import anyio

from aiokt.wire.errors import GatewayUnavailable
from aiokt_gateway import draining
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.batches.manager import BatchManager
from aiokt_gateway.control.adoption import Adopter
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.log_buffer import LogBufferHandler
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.control.summary import keep_sampling
from aiokt_gateway.data.collector import DataCollector
from aiokt_gateway.data.holders import holders_of_data
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.ownership import ownership_for
from aiokt_gateway.routes.channel import Clients
from aiokt_gateway.routes.ingress import own_caller
from aiokt_gateway.routes.pod_requests import PodRequests
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects import open_objects
from aiokt_gateway.store.objects.collector import BlobCollector
from aiokt_gateway.store.stores import batches_beside
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_LAST_REQUESTS = 0.15  # uvicorn takes up to 0.1 s to notice that it is to stop
_LEAVING_THE_SERVICE = 3.0  # by when no new connection is sent to a pod that is being deleted


class Gateway:
    def __init__(self, settings: GatewaySettings, backend: Backend, tasks: Tasks) -> None:
        self.settings = settings
        self.backend = backend
        objects = open_objects(settings)
        self.controller = controller = Controller(settings, backend, objects, tasks)
        self.jobs = Dispatcher(settings, controller, lambda *place: own_caller(self.state, *place), tasks)
        self.batches = BatchManager(batches_beside(self.jobs.store, settings), controller, tasks)
        self.ownership = ownership_for(settings, self, tasks)
        self.state: GatewayState = GatewayState(
            settings, backend, controller, self.jobs, self.batches, objects, self.ownership, tasks.child()
        )
        self.clients = Clients(self.state, tasks)
        self._collector = BlobCollector(objects, controller.kept, lambda: 0 in controller.shards)
        self._data_collector = DataCollector(
            self.state.data.registry,
            objects,
            holders_of_data(controller, self.jobs.store, self.state.batches.store)
            | {"key": self.state.keys.is_kept},
            lambda: 0 in controller.shards,
        )
        self._pod_requests = PodRequests(self.state)
        self._tasks = tasks.child()
        self._adopter = adopter = Adopter(controller, backend, self.ownership.confirm, tasks)
        adopter.tokens_changed = self.state.tokens_changed
        adopter.on_claimed.append(self.jobs.prepare)
        adopter.on_adopted.append(self.jobs.adopt)
        adopter.on_adopted.append(self.batches.adopt)
        adopter.on_adopted.append(partial(self.state.ephemeral.adopt, linger=settings.session_linger))
        self.state.on_tokens_changed.append(self.clients.expel_revoked)
        controller.on_teardown.append(self.batches.forget_service)
        controller.on_teardown.append(self.jobs.forget_service)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        handler = LogBufferHandler(self.state.log, self.settings.name)
        logging.getLogger().addHandler(handler)
        try:
            self.jobs.start()
            self.batches.start()
            self.controller.start()
            await self.backend.start(self._adopter)
            await self.ownership.start()
            self._tasks.keep_running("the blob collector", self._collector.run)
            self._tasks.keep_running("the history of load", partial(keep_sampling, self.controller.services))
            self._tasks.keep_running("the expiry of data", self._data_collector.keep_expiring)
            self._tasks.keep_running("the collector of chunks", self._data_collector.keep_sweeping)
            self._tasks.keep_running("the expiry of tokens", self.state.keep_expiring_tokens, vital=True)
            self.state.auth.reload()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self._stop()
            logging.getLogger().removeHandler(handler)

    async def _stop(self) -> None:
        self.clients.session_server.is_open = False
        async with anyio.create_task_group() as group:
            for shard in list(self.controller.shards.values()):
                group.start_soon(self.give_up(shard))
        await self.ownership.aclose()
        for part in self._tasks, self.state.tasks, self._adopter, self.batches, self.jobs, self.controller:
            await part.aclose()
        self.clients.session_server.close()
        await self.state.data.registry.aclose()
        await self.backend.aclose(stop_replicas=self.state.stop_replicas)

    async def drain(self, close_connections: Callable[[], None], stop_listening: Callable[[], None]) -> None:
        """Give what the next gateway could not resume or repeat some time to end. All else goes on.

        After `close_connections`, each reply tells its client not to use that connection again.
        """
        logger.info("draining")
        self.state.draining = True
        with anyio.move_on_after(self.settings.drain_timeout):
            if self.state.is_one_of_several:
                close_connections()
                async with anyio.create_task_group() as group:
                    group.start_soon(self.ownership.hand_over)
                    await anyio.sleep(_LEAVING_THE_SERVICE)
            self._fail_calls_with_no_replica()
            await self._wait_for_open_work()
            stop_listening()  # or under steady load there would always be another
            await anyio.sleep(_LAST_REQUESTS)
            await self._wait_for_open_work()
            await self._wait_for_open_work()  # what that ended may have led to an operation
        stop_listening()

    def _fail_calls_with_no_replica(self) -> None:
        for service in self.controller.services.values():
            if not service.router.destinations:
                error = GatewayUnavailable("the gateway is stopping")
                service.router.fail_waiting(
                    error, only=lambda call: self.state.stop_replicas or call.origin.name is None
                )

    async def _wait_for_open_work(self) -> None:
        relayed = self.state.relayed
        work: list[draining.Open] = [(request, relayed) for request in relayed]
        for shard in self.controller.shards.values():
            work += draining.would_be_lost(self.state, shard)
        await draining.until_ended(work)

    # What ownership asks

    def take(self, epochs: Mapping[int, int]) -> list[Shard]:
        shards = [self.controller.take(number, epoch) for number, epoch in epochs.items()]
        for shard in shards:
            shard.on_pod_request = self._pod_requests.take
        return shards

    def summary(self) -> dict[str, Any]:
        return self.state.auth.ledger.summary()

    def hear(self, news: dict[str, Any]) -> None:
        self.state.auth.ledger.hear(news)

    async def catch_up(self) -> None:
        await self._adopter.catch_up()

    async def settle(self, shard: Shard, hold_requests: Callable[[], None]) -> bool:
        # Without the records, the next owner could serve nothing.
        may_stay = not self.state.draining
        if may_stay and (self.clients.has_earlier_release(shard) or not await self.backend.answers()):
            return False
        return await draining.settle(self.state, shard, hold_requests)

    def give_up(self, shard: Shard) -> Callable[[], Coroutine[Any, Any, None]]:
        async def finish() -> None:
            await self.batches.give_up(shard)
            await self.jobs.give_up(shard)
            await self.controller.close_services(shard, for_next=for_next)
            self.clients.end_sessions(shard)

        self.controller.give_up(shard)
        if for_next := not self.state.stop_replicas:
            self.clients.hang_up(shard)
        return finish

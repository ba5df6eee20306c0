"""The parts of a gateway, and the order in which they start and stop."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial

import anyio

from aiokt.wire.calls.bounded_relay import BoundedRelay
from aiokt.wire.errors import GatewayUnavailable
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.log_buffer import LogBufferHandler
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.routes.channel import Clients
from aiokt_gateway.routes.ingress import own_caller
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects import open_objects
from aiokt_gateway.store.objects.collector import BlobCollector
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_GLANCE = 0.01
_LAST_REQUESTS = 0.15  # uvicorn takes up to 0.1 s to notice that it is to stop


class Gateway:
    def __init__(self, settings: GatewaySettings, backend: Backend, tasks: Tasks) -> None:
        self.settings = settings
        self.backend = backend
        objects = open_objects(settings)
        self.controller = Controller(settings, backend, objects, tasks)
        self._collector = BlobCollector(objects, self.controller.kept_specs, is_our_turn=lambda: True)
        self._tasks = tasks.child()
        self.jobs = Dispatcher(
            settings, self.controller, lambda namespace: own_caller(self.state, namespace), tasks
        )
        self.state: GatewayState = GatewayState(settings, backend, self.controller, self.jobs, objects)
        self.clients = Clients(self.state, tasks)
        self.state.on_tokens_changed = self.clients.expel_revoked
        self.controller.on_tokens_changed = self.state.tokens_changed
        self.controller.on_records_read.append(self.jobs.forget_gone)
        self.controller.on_adopted.append(self.jobs.adopt)
        self.controller.on_adopted.append(partial(self.state.ephemeral.adopt, linger=settings.session_linger))
        self.controller.on_teardown.append(self.jobs.forget_service)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        handler = LogBufferHandler(self.state.log)
        logging.getLogger().addHandler(handler)
        try:
            await self.jobs.start()
            await self.controller.start()
            self._tasks.keep_running("the blob collector", self._collector.run)
            self.state.auth.reload()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                if for_next := not self.state.stop_replicas:
                    self.clients.hang_up()
                await self._tasks.aclose()
                await self.jobs.aclose()
                await self.controller.aclose(for_next=for_next)
                self.clients.session_server.close()
                await self.jobs.store.aclose()
                await self.backend.aclose(stop_replicas=self.state.stop_replicas)
            logging.getLogger().removeHandler(handler)

    async def drain(self, stop_listening: Callable[[], None]) -> None:
        """Give what the next gateway could not resume or repeat some time to end. All else goes on."""
        logger.info("draining")
        self.state.draining = True
        for service in self.controller.services.values():
            if not service.router.destinations:
                error = GatewayUnavailable("the gateway is stopping")
                service.router.fail_waiting(
                    error, only=lambda call: self.state.stop_replicas or call.origin.name is None
                )
        with anyio.move_on_after(self.settings.drain_timeout):
            await self._wait_for_open_calls()
            stop_listening()  # or under steady load there would always be another
            await anyio.sleep(_LAST_REQUESTS)
            await self._wait_for_open_calls()
        stop_listening()

    async def _wait_for_open_calls(self) -> None:
        for origin, call in self._calls_that_would_be_lost():
            while call in origin.calls:  # noqa: ASYNC110  (calls have no event, which each would pay for)
                await anyio.sleep(_GLANCE)
        for ended in list(self.state.unrepeatable):  # with those that began meanwhile
            await ended.wait()

    def _calls_that_would_be_lost(self) -> list[tuple[Origin, int]]:
        all_resume = not self.state.stop_replicas
        on_earlier_pods = {
            (origin, service.key.name)
            for service in self.controller.services.values()
            if any(not replica.destination.can_hold for replica in service.replicas.values())
            for origin in service.router.backlogs
        }
        return [
            (origin, number)
            for origin in self.controller.origins.all
            for number, call in origin.calls.items()
            if isinstance(call, BoundedRelay) and "job" not in call.frame[5]
            if not (all_resume and origin.name is not None and (origin, call.frame[2]) not in on_earlier_pods)
        ]

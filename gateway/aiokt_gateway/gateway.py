"""The parts of a gateway, and the order in which they start and stop."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import anyio

from aiokt.wire.errors import GatewayUnavailable
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.log_buffer import LogBufferHandler
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.routes.channel import Clients
from aiokt_gateway.routes.ingress import own_caller
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(self, settings: GatewaySettings, backend: Backend, tasks: Tasks) -> None:
        self.settings = settings
        self.backend = backend
        self.controller = Controller(settings, backend, tasks)
        self.jobs = Dispatcher(
            settings, self.controller, lambda namespace: own_caller(self.state, namespace), tasks
        )
        self.state: GatewayState = GatewayState(settings, backend, self.controller, self.jobs)
        self.clients = Clients(self.state)
        self.state.on_tokens_changed = self.clients.expel_revoked
        self.controller.on_tokens_changed = self.state.tokens_changed
        self.controller.on_first_deploy.append(self.jobs.forget_predecessor)
        self.controller.on_teardown.append(self.jobs.forget_service)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        handler = LogBufferHandler(self.state.log_buffer)
        logging.getLogger().addHandler(handler)
        try:
            await self.jobs.load(self.backend)
            await self.controller.start()
            self.jobs.resume()
            self.state.auth.reload()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self.jobs.aclose()
                await self.controller.aclose()
                await self.clients.session_server.aclose()
                await self.jobs.store.aclose()
                await self.backend.aclose(stop_replicas=self.state.stop_replicas)
            logging.getLogger().removeHandler(handler)

    async def drain(self) -> None:
        """Take no more calls, and give those that are open some time to end. Jobs need none."""
        logger.info("draining")
        self.state.draining = True
        services = list(self.controller.services.values())
        for service in services:
            if not service.router.destinations:
                service.router.fail_waiting(GatewayUnavailable("the gateway is stopping"))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout):
                for service in services:
                    while (
                        service.router.stats.open > self.jobs.reservations(service) and not service.stopping
                    ):
                        await service.changed.wait()

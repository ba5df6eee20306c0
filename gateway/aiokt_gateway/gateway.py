"""The parts of a gateway, and the order in which they start and stop."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiokt.wire.errors import AuthError, GatewayUnavailable
from aiokt.wire.protocol.endpoints import Caller, join
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.log_buffer import LogBuffer, LogBufferHandler
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.routes.auth import Auth, Principal
from aiokt_gateway.routes.channel import Clients
from aiokt_gateway.routes.ingress import CallIngress
from aiokt_gateway.routes.operations.registry import OperationContext
from aiokt_gateway.settings import GatewaySettings

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(self, settings: GatewaySettings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        self.controller = Controller(settings, backend)
        self.auth = Auth(backend, self.controller)
        self.clients = Clients(self)
        self.jobs = Dispatcher(settings, self.controller, self.ingress)
        self.draining = False
        self.stop_requested = asyncio.Event()
        self._stop_replicas = False
        self._log_buffer = LogBuffer()
        self._http_callers: dict[str, Caller] = {}
        self.controller.on_tokens_changed = self.tokens_changed
        self.controller.on_first_deploy.append(self.jobs.forget_predecessor)
        self.controller.on_teardown.append(self.jobs.forget_service)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        handler = LogBufferHandler(self._log_buffer)
        logging.getLogger().addHandler(handler)
        try:
            await self.jobs.load(self.backend)
            await self.controller.start()
            self.jobs.resume()
            self.auth.reload()
            yield
        finally:
            await self.jobs.aclose()
            await self.controller.aclose()
            await self.clients.session_server.aclose()
            await self.jobs.store.aclose()
            await self.backend.aclose(stop_replicas=self._stop_replicas)
            logging.getLogger().removeHandler(handler)

    def stop(self, *, stop_replicas: bool) -> None:
        self._stop_replicas |= stop_replicas
        self.stop_requested.set()

    async def drain(self) -> None:
        """Take no more calls, and give those that are open some time to end. Jobs need none."""
        logger.info("draining")
        self.draining = True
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

    def ingress(self, namespace: str) -> Caller:
        """A way in for the gateway's own calls. It needs no token, and may only call."""
        caller = Caller()
        join(
            caller,
            CallIngress(
                OperationContext(self, Principal("gateway", namespace, "call", ""), namespace)
            ).callee,
        )
        return caller

    def http_caller(self, namespace: str) -> Caller:
        if namespace not in self._http_callers:
            self._http_callers[namespace] = self.ingress(namespace)
        return self._http_callers[namespace]

    def tokens_changed(self) -> None:
        self.auth.reload()
        self.clients.expel_revoked()

    def log_for(self, principal: Principal) -> LogBuffer:
        """The gateway's own log. It speaks of every namespace, so a shared gateway keeps it to itself."""
        if not principal.is_owner and {t.namespace for t in self.backend.tokens()} != {principal.namespace}:
            raise AuthError(
                "this gateway serves other namespaces too, so its log is only in its pod: use `kubectl logs`",
                status_code=403,
            )
        return self._log_buffer

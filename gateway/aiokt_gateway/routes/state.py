"""The parts of a gateway that its routes and operations work on."""

import asyncio
import time
from collections.abc import Callable

from aiokt.wire.errors import AuthError, Error, GatewayUnavailable
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.batches.manager import BatchManager
from aiokt_gateway.clock import clock
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.ephemeral import EphemeralServices
from aiokt_gateway.control.log_buffer import LiveLog
from aiokt_gateway.data.keys import KeyStore
from aiokt_gateway.data.proofs import UploadProofs
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.ownership.base import Ownership
from aiokt_gateway.routes.arrivals import Arrivals
from aiokt_gateway.routes.audit_log import AuditLog
from aiokt_gateway.routes.auth import Auth, Principal
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.log_runs import LogKey
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.tasks import Tasks

_EXPIRY_EVERY = 1.0
_NEWS_EVERY = 0.02


class GatewayState:
    def __init__(
        self,
        settings: GatewaySettings,
        backend: Backend,
        controller: Controller,
        jobs: Dispatcher,
        batches: BatchManager,
        objects: Objects,
        ownership: Ownership,
        tasks: Tasks,
    ) -> None:
        self.settings = settings
        self.backend = backend
        self.controller = controller
        self.jobs = jobs
        self.batches = batches
        self.objects = objects
        self.data = DataStore(settings, objects)
        self.keys = KeyStore(self.data)
        self.upload_proofs = UploadProofs()
        self.ownership = ownership
        self.arrivals = Arrivals(settings, controller, ownership)
        self.tasks = tasks
        self.auth = Auth(backend, controller)
        self.ephemeral = EphemeralServices(controller)
        self.started = time.time()
        # Several gateways write one log, each as a source of its own.
        self.log = LiveLog(
            controller.logs, LogKey("", "", "output"), 0.0 if settings.shared else self.started
        )
        self.audit_log = AuditLog(controller.logs, settings.name)
        self.draining = False
        self.relayed: set[object] = set()  # the HTTP requests that are being passed to other gateways
        self.stop_requested = asyncio.Event()
        self.stop_replicas = False
        self.on_tokens_changed: list[Callable[[], None]] = []
        if self.is_one_of_several:
            self.auth.ledger.on_news = self._tell_of_rates_soon

    @property
    def is_one_of_several(self) -> bool:
        return self.settings.shared is not None

    def stop(self, *, stop_replicas: bool) -> None:
        self.stop_replicas |= stop_replicas
        self.stop_requested.set()

    def tokens_changed(self) -> None:
        self.auth.reload()
        keys = self.auth.api_keys()
        for service in self.controller.services.values():
            for name in [name for name in service.api_keys if (service.key.namespace, name) not in keys]:
                del service.api_keys[name]
        for listener in self.on_tokens_changed:
            listener()

    async def keep_expiring_tokens(self) -> None:
        """A token is refused from the moment that it expires. This ends what it had open by then."""
        last = clock()
        while True:
            await asyncio.sleep(_EXPIRY_EVERY)
            before, last = last, clock()
            if any(before < moment <= last for moment in self.auth.expiries()):
                self.tokens_changed()

    def _tell_of_rates_soon(self) -> None:
        def tell() -> None:
            news = self.auth.ledger.take_news()
            if self.ownership.peers is not None:
                self.ownership.peers.tell(news)

        asyncio.get_running_loop().call_later(_NEWS_EVERY, tell)

    def not_found(self, key: ServiceKey, principal: Principal | None) -> Error:
        """An API key is told nothing of other services."""
        if principal is None or principal.api_key is None:
            return self.controller.not_found(key)
        if principal.may_call(key.name) and isinstance(
            error := self.controller.not_found(key), GatewayUnavailable
        ):
            return error
        return principal.api_key.no_service(key.name)

    def log_for(self, principal: Principal) -> LiveLog:
        """The gateway's own log. It speaks of every namespace, so a shared gateway keeps it to itself."""
        if not principal.is_owner and {t.namespace for t in self.backend.tokens()} != {principal.namespace}:
            raise AuthError(
                "this gateway serves other namespaces too, so its log is only in its pod: use `kubectl logs`",
                status_code=403,
            )
        return self.log

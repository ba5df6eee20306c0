"""The parts of a gateway that its routes and operations work on."""

import asyncio
import time
from collections.abc import Callable

from aiokt.wire.errors import AuthError
from aiokt.wire.protocol.endpoints import ignore
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.batches.manager import BatchManager
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.ephemeral import EphemeralServices
from aiokt_gateway.control.log_buffer import LiveLog
from aiokt_gateway.data.keys import KeyStore
from aiokt_gateway.data.proofs import UploadProofs
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.jobs.dispatcher import Dispatcher
from aiokt_gateway.ownership.base import Ownership
from aiokt_gateway.routes.auth import Auth, Principal
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.log_runs import LogKey
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.tasks import Tasks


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
        self.tasks = tasks
        self.auth = Auth(backend, controller)
        self.ephemeral = EphemeralServices(controller)
        self.started = time.time()
        # Several gateways write one log, each as a source of its own.
        self.log = LiveLog(
            controller.logs, LogKey("", "", "output"), 0.0 if settings.shared else self.started
        )
        self.draining = False
        self.relayed: set[object] = set()  # the HTTP requests that are being passed to other gateways
        self.stop_requested = asyncio.Event()
        self.stop_replicas = False
        self.on_tokens_changed: Callable[[], None] = ignore

    @property
    def is_one_of_several(self) -> bool:
        return self.settings.shared is not None

    def stop(self, *, stop_replicas: bool) -> None:
        self.stop_replicas |= stop_replicas
        self.stop_requested.set()

    def tokens_changed(self) -> None:
        self.auth.reload()
        self.on_tokens_changed()

    def log_for(self, principal: Principal) -> LiveLog:
        """The gateway's own log. It speaks of every namespace, so a shared gateway keeps it to itself."""
        if not principal.is_owner and {t.namespace for t in self.backend.tokens()} != {principal.namespace}:
            raise AuthError(
                "this gateway serves other namespaces too, so its log is only in its pod: use `kubectl logs`",
                status_code=403,
            )
        return self.log

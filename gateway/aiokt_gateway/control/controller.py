"""The table of services: adopting them at start-up, making them, and taking them away."""

import asyncio
import difflib
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

import anyio

from aiokt.wire.errors import (
    CallLost,
    Error,
    GatewayUnavailable,
    LimitExceeded,
    PodTerminatedError,
    ServiceNotFound,
)
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt_gateway.backends.base import Backend, Group, ReplicaInfo
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.reach import Reach
from aiokt_gateway.control.records import Record, group_name, parse_record
from aiokt_gateway.control.service import Service
from aiokt_gateway.routing.origin import Origins
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.epoch import next_epoch
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.store.stores import open_logs
from aiokt_gateway.tasks import BackgroundTask, Tasks

logger = logging.getLogger(__name__)

SERVICES_PER_NAMESPACE = 1000
_TICK = 1.0
_EARLIER_PODS = (
    "this deploy keeps pods that run an earlier aiokt, so a script there gets no flags, and calls end "
    "with the gateway. Replace each with `kt terminate-replica {name} REPLICA`, or tear the service down once"
)


class Controller:
    origins: Origins  # once it has started

    def __init__(self, settings: GatewaySettings, backend: Backend, objects: Objects, tasks: Tasks) -> None:
        self.services: dict[ServiceKey, Service] = {}
        self.on_tokens_changed: Callable[[], None] = ignore
        # Before records are adopted. It is given a test of whether a service is known not to exist.
        self.on_records_read: list[Callable[[Callable[[ServiceKey], bool]], Awaitable[None]]] = []
        self.on_adopted: list[Callable[[Service], None]] = []
        self.on_teardown: list[Callable[[ServiceKey], Awaitable[None]]] = []
        self.logs = open_logs(settings)
        self._settings = settings
        self._backend = backend
        self._objects = objects
        self._routers: dict[str, dict[str, ServiceRouter]] = {}
        self._peers: set[Reach] = set()
        self._unreadable: dict[ServiceKey, str] = {}
        self._removals: dict[ServiceKey, BackgroundTask] = {}
        self._tasks = tasks.child()

    async def start(self) -> None:
        epoch = await asyncio.to_thread(next_epoch, self._settings.data)
        self.origins = Origins(epoch, asyncio.get_running_loop().call_later)
        records = await self._backend.records()
        await self._records_read(lambda key: self._backend.has_read(key.namespace) and key not in records)
        observer = _Observer(self, records.keys())
        await self._backend.start(observer)
        self._adopt(records, observer.release)
        self._tasks.keep_running("the controller's clock", self._keep_time, vital=True)
        self._tasks.keep_running("the log writer", self.logs.keep_writing)

    async def take_up(self, namespace: str, records: Mapping[str, bytes], report: Callable[[], None]) -> None:
        """Adopt the services of a namespace that has just been read, or read again."""
        await self._records_read(
            lambda key: key.namespace == namespace and key.name not in records and key not in self.services
        )
        await anyio.lowlevel.checkpoint_if_cancelled()  # the namespace may have left again
        for service in self.services_in(namespace):
            service.doubt(revision.group for revision in service.record.current())
        found = {ServiceKey(namespace, name): data for name, data in records.items()}
        self._adopt({key: data for key, data in found.items() if key not in self.services}, report)

    async def _records_read(self, is_gone: Callable[[ServiceKey], bool]) -> None:
        for clean_up in self.on_records_read:
            await clean_up(is_gone)

    def _adopt(self, records: Mapping[ServiceKey, bytes], report_replicas: Callable[[], None]) -> None:
        """In one step, so that nothing sees a service without its replicas."""
        services = []
        for key, data in records.items():
            try:
                services.append(self._add(key, parse_record(data), stored=True))
                self._unreadable.pop(key, None)
            except ValueError as error:
                self._unreadable[key] = str(error)
                logger.error("the record of %s cannot be read, and is left as it is: %s", key, error)
        report_replicas()
        for service in services:
            service.wake()
            for adopted in self.on_adopted:
                adopted(service)

    async def aclose(self, *, for_next: bool = False) -> None:
        """With `for_next`, pods carry on with the calls that the next gateway can resume."""
        for removal in list(self._removals.values()):
            await removal.wait()
        await self._tasks.aclose()
        for service in self.services.values():
            service.stopping = True
            for replica in service.replicas.values():
                if not for_next:
                    replica.connection.caller.note("drop", None)
                replica.hang_up()  # all before any call fails here, which would cancel it on other pods
        why = GatewayUnavailable("the gateway is stopping")
        lost = CallLost("the gateway stopped before this had ended; try again once it is back")
        await asyncio.gather(*(service.aclose(why, lost=lost) for service in self.services.values()))
        await self.logs.aclose()

    def routers(self, namespace: str) -> dict[str, ServiceRouter]:
        """The namespace's services by name. The same table every time, kept up to date."""
        return self._routers.setdefault(namespace, {})

    def services_in(self, namespace: str) -> list[Service]:
        """In order of name, with those that are being torn down."""
        return [self.services[key] for key in sorted(self.services) if key.namespace == namespace]

    async def kept_specs(self, namespace: str) -> list[ServiceSpec] | None:
        """Of every kept revision in the namespace. None if they are not all known."""
        if not self._backend.has_read(namespace) or any(
            key.namespace == namespace for key in self._unreadable
        ):
            return None
        return [kept.spec for service in self.services_in(namespace) for kept in service.record.revisions]

    def get(self, key: ServiceKey) -> Service:
        if key not in self.services:
            raise self.not_found(key)
        return self.services[key]

    def not_found(self, key: ServiceKey) -> ServiceNotFound:
        if key in self._unreadable:
            return ServiceNotFound(f"the record of {key} cannot be read: {self._unreadable[key]}")
        nearest = difflib.get_close_matches(key.name[:100], self.routers(key.namespace), n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "`kt list` shows those that there are"
        return ServiceNotFound(
            f"there is no service {key.name!r:.100} in namespace {key.namespace!r}; {hint}"
        )

    async def deploy(
        self,
        key: ServiceKey,
        spec: ServiceSpec,
        host: Host | None,
        *,
        ephemeral: bool | None = False,
        deploy_id: str | None = None,
    ) -> tuple[Service, PendingDeploy, list[str]]:
        """Begin a deploy. Gives the backend's warnings too, unless they were given before.

        `ephemeral=False` makes an ephemeral service last, if the deploy succeeds. None leaves it as it is.
        """
        service, warnings = await self._admit(key, spec)
        if service is None:
            service = self._add(
                key, Record.new(ephemeral=bool(ephemeral), stamp=self.origins.next_stamp()), stored=False
            )
        logger.info("deploying %s", key)
        pending = service.deploys.begin(spec, host, deploy_id)
        pending.lasting = ephemeral is False
        return service, pending, warnings

    async def restore(self, key: ServiceKey, record: Record) -> tuple[Service | None, list[str]]:
        """Add a service that has served before, if its deploy would be let in. None if its name is taken."""
        known, warnings = await self._admit(key, record.current()[0].spec)
        if known is not None:
            return None, []
        logger.info("restoring %s", key)
        service = self._add(key, record, stored=False)
        service.wake()
        return service, warnings

    async def _admit(self, key: ServiceKey, spec: ServiceSpec) -> tuple[Service | None, list[str]]:
        """Raises unless `spec` may run. Gives the service of that name; if none, there is room for one."""
        if key in self._unreadable:
            raise self.not_found(key)
        await self._objects.blobs(key.namespace).require(spec)
        known, group, warnings = self.services.get(key), group_name(key.name, spec), []
        if known is None or known.serving is None or known.serving.group != group:
            credential = known.record.credential if known else "dry-run"
            warnings = await self._backend.check(Group(key, group, spec, credential))
        elif any(not replica.destination.can_hold for replica in known.replicas.values()):
            warnings = [_EARLIER_PODS.format(name=key.name)]
        while key in self._removals:
            await self._removals[key].wait()
        service = self.services.get(key)
        if service is not None and service.stopping:
            raise Error(f"{key.name} could not be cleaned up ({service.trouble}); tear it down again first")
        if service is None and len(self.routers(key.namespace)) >= SERVICES_PER_NAMESPACE:
            raise LimitExceeded(
                f"a namespace holds at most {SERVICES_PER_NAMESPACE} services; tear some down"
            )
        return service, warnings

    def _add(self, key: ServiceKey, record: Record, *, stored: bool) -> Service:
        service = self.services[key] = Service(
            key,
            record,
            self._backend,
            self._objects.blobs(key.namespace),
            self.logs,
            self.origins,
            self._peers,
            self._settings,
            self._tasks,
            stored=stored,
        )
        self.routers(key.namespace)[key.name] = service.router
        return service

    async def teardown(self, key: ServiceKey, *, purge: bool = False) -> None:
        if purge and key in self._unreadable:
            for clean_up in self.on_teardown:
                await clean_up(key)
            await self._backend.delete_service(key)
            self._unreadable.pop(key, None)
            return
        service = self.get(key)
        await self.discard(service, purge=purge).wait()
        if self.services.get(key) is service:
            raise Error(
                f"{key.name} could not be cleaned up: {service.trouble}. Try again, or purge to forget it"
            )

    def release(self, service: Service) -> bool:
        """Its owner has done with an ephemeral service. Gives whether that ends it now."""
        service.released = True
        if service.unwanted and not service.stopping:
            self.discard(service)
        return service.unwanted

    def discard(self, service: Service, *, purge: bool = False) -> BackgroundTask:
        """Begin a teardown, which goes on even if whoever asked for it leaves."""
        key = service.key
        if key not in self._removals:
            self.routers(key.namespace).pop(key.name, None)
            self._removals[key] = self._tasks.start(
                f"the teardown of {key}",
                partial(self._remove, service, purge),
                on_end=partial(self._removed, key),
            )
        return self._removals[key]

    async def _remove(self, service: Service, purge: bool) -> None:
        key = service.key
        try:
            for clean_up in self.on_teardown:
                await clean_up(key)
            for replica in service.replicas.values():
                replica.connection.caller.note("drop", None)
                replica.close(PodTerminatedError(replica.name, "the service was torn down"))
            await service.aclose(ServiceNotFound(f"{key.name} was torn down"))
            await self._backend.delete_service(key)
        except Exception as error:  # whatever the backend's trouble, the caller is told of it
            logger.warning("could not clean up %s: %s", key, error)
            service.trouble = str(error)
            if not purge:
                return
        logger.info("tore down %s", key)
        del self.services[key]

    def _removed(self, key: ServiceKey) -> None:
        del self._removals[key]

    async def _keep_time(self) -> None:
        """Deadlines, back-offs and the autoscaler all move on this one tick."""
        while True:
            await asyncio.sleep(_TICK)
            for service in list(self.services.values()):
                try:
                    self._tick(service)
                except Exception:  # one service's fault must not stop the others' time
                    logger.exception("the tick of %s crashed", service.key)

    def _tick(self, service: Service) -> None:
        if service.stopping:
            return
        if service.unwanted or self._has_expired(service):
            self.discard(service)
        else:
            service.wake()

    def _has_expired(self, service: Service) -> bool:
        if service.deploying or (service.serving and service.router.demand):
            return False
        ttl = service.spec.inactivity_ttl or self._settings.default_ttl
        idle = time.monotonic() - service.router.stats.last_active
        return service.serving is None or (ttl is not None and idle > ttl)

    def running(self, key: ServiceKey) -> Service | None:
        service = self.services.get(key)
        return None if service is None or service.stopping else service


class _Observer:
    """Passes the backend's reports on. It holds back those about the `awaited` services until all are in,
    since a service that saw only some of its replicas would set about replacing the rest."""

    def __init__(self, controller: Controller, awaited: Collection[ServiceKey]) -> None:
        self.epoch = controller.origins.epoch
        self._controller = controller
        self._held: dict[ServiceKey, dict[str, ReplicaInfo]] = {key: {} for key in awaited}

    def release(self) -> None:
        held, self._held = self._held, {}
        for replicas in held.values():
            for replica in replicas.values():
                self.replica_changed(replica)

    async def namespace_read(
        self, namespace: str, records: Mapping[str, bytes], report: Callable[[], None]
    ) -> None:
        await self._controller.take_up(namespace, records, report)

    def replica_changed(self, replica: ReplicaInfo) -> None:
        if replica.service in self._held:
            self._held[replica.service][replica.name] = replica
        elif service := self._controller.running(replica.service):
            service.replica_changed(replica)

    def replica_removed(self, replica: ReplicaInfo) -> None:
        if replica.service in self._held:
            self._held[replica.service].pop(replica.name, None)
        elif service := self._controller.running(replica.service):
            service.replica_removed(replica)

    def group_edited(self, service: ServiceKey, group: str, what: str) -> None:
        if running := self._controller.running(service):
            running.log_buffer.event(what)
            running.doubt([group])

    def group_refused(self, service: ServiceKey, group: str, error: Exception) -> None:
        if running := self._controller.running(service):
            running.pods_refused(group, error)

    def service_gone(self, service: ServiceKey) -> None:
        if known := self._controller.services.get(service):
            self._controller.discard(known, purge=True)

    def tokens_changed(self) -> None:
        self._controller.on_tokens_changed()

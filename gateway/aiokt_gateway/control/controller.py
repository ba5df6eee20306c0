"""Changes the table of services: as shards come and go, by deploys, and by teardowns."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiokt.wire.errors import (
    CallLost,
    Error,
    GatewayUnavailable,
    LimitExceeded,
    PodTerminatedError,
    ServiceNotFound,
)
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt_gateway.backends.base import Backend, Group
from aiokt_gateway.control.canary.checks import Traffic, canary_for
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.reach import Reach
from aiokt_gateway.control.records import Record, group_name, parse_record, readable_record
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.control.table import ServiceTable
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.store.stores import open_logs
from aiokt_gateway.tasks import BackgroundTask, Tasks

logger = logging.getLogger(__name__)

SERVICES_PER_NAMESPACE = 1000
_TICK = 1.0
_FAILURE_KEPT = 24 * 3600.0  # of a first deploy that no one waited for
_EARLIER_PODS = (
    "this deploy keeps pods that run an earlier aiokt, so a script there gets no flags, and calls end "
    "with the gateway. Replace each with `kt terminate-replica {name} REPLICA`, or tear the service down once"
)


class Controller(ServiceTable):
    def __init__(self, settings: GatewaySettings, backend: Backend, objects: Objects, tasks: Tasks) -> None:
        super().__init__(settings, backend)
        self.on_teardown: list[Callable[[ServiceKey], Awaitable[None]]] = []
        self.logs = open_logs(settings)
        self._objects = objects
        self._peers: set[Reach] = set()
        self._removals: dict[ServiceKey, BackgroundTask] = {}
        self._tasks = tasks.child()

    def start(self) -> None:
        self._tasks.keep_running("the controller's clock", self._keep_time, vital=True)
        self._tasks.keep_running("the log writer", self.logs.keep_writing)

    async def aclose(self) -> None:
        """Once its shards are given up."""
        await self._tasks.aclose()
        await self.logs.aclose()

    # Shards

    def take(self, number: int, epoch: int) -> Shard:
        shard = self.shards[number] = Shard(number, self.shard_count, epoch)
        return shard

    def adopt(self, key: ServiceKey, record: bytes) -> Service | None:
        self._unreadable.pop(key, None)
        try:
            return self._add(key, parse_record(record), stored=True)
        except ValueError as error:
            self._unreadable[key] = str(error)
            logger.error("the record of %s cannot be read, and is left as it is: %s", key, error)
            return None

    def give_up(self, shard: Shard) -> None:
        """From now on no record of it is written. `close_services` follows."""
        del self.shards[shard.number]
        shard.given_up.set()
        self._unreadable = {key: why for key, why in self._unreadable.items() if key not in shard}

    async def close_services(self, shard: Shard, *, for_next: bool) -> None:
        """With `for_next`, pods carry on with the calls that the next owner can resume."""
        services = self.services_of(shard)
        for service in services:
            service.stopping = True
            for replica in service.replicas.values():
                if not for_next:
                    replica.connection.caller.note("drop", None)
                replica.hang_up()  # all before any call fails here, which would cancel it on other pods
            shard.routers(service.key.namespace).pop(service.key.name, None)
        for removal in [removal for key, removal in self._removals.items() if key in shard]:
            await removal.wait()
        why = GatewayUnavailable("the gateway is stopping")
        lost = CallLost("the gateway stopped before this had ended; try again once it is back")
        await asyncio.gather(*(service.aclose(why, lost=lost) for service in self.services_of(shard)))
        for service in services:
            self.services.pop(service.key, None)
            self._backend.let_go(service.key)

    # Making services, and taking them away

    async def deploy(
        self,
        key: ServiceKey,
        spec: ServiceSpec,
        host: Host | None,
        *,
        ephemeral: bool | None = False,
        deploy_id: str | None = None,
        traffic: Traffic = "all",
        detached: bool = False,
    ) -> tuple[Service, PendingDeploy, list[str]]:
        """Begin a deploy. Gives the backend's warnings too, unless they were given before.

        `ephemeral=False` makes an ephemeral service last, if the deploy succeeds. None leaves it as it is.
        """
        service, warnings = await self._admit(key, spec)
        if service is None:
            service = self._add(
                key,
                Record.new(ephemeral=bool(ephemeral), stamp=self.shard_of(key).origins.next_stamp()),
                stored=False,
            )
        canary = canary_for(spec, service.serving, traffic)
        if service.serving is None and isinstance(traffic, int | float):
            warnings = [*warnings, "traffic= is ignored, since no other revision serves"]
        logger.info("deploying %s", key)
        pending = service.deploys.begin(spec, host, deploy_id, canary, detached=detached)
        pending.lasting = ephemeral is False
        had = service.serving.spec.serving.routes if service.serving else ()
        if self._settings.shared and set(spec.serving.routes).difference(had):
            confirm = partial(self._confirm_routes, service, pending)
            self._tasks.start(f"confirming the routes of {key}", confirm)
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
        self.routes.require_granted(key.namespace, spec.serving.routes)
        await self._objects.blobs(key.namespace).require(spec)
        known, warnings = self.services.get(key), []
        group = known.record.group_for(key.name, spec) if known else group_name(key.name, spec)
        if known is None or known.serving is None or known.serving.group != group:
            credential = known.record.credential if known else "dry-run"
            warnings = await self._backend.check(Group(key, group, spec, credential))
        elif any(not replica.destination.can_hold for replica in known.replicas.values()):
            warnings = [_EARLIER_PODS.format(name=key.name)]
        others = await self._routed_elsewhere(key.namespace) if spec.serving.routes else []
        while key in self._removals:
            await self._removals[key].wait()
        if not self._knows(key):
            raise self.not_found(key)
        service = self.services.get(key)
        if service is not None and service.stopping:
            raise Error(f"{key.name} could not be cleaned up ({service.trouble}); tear it down again first")
        if service is None and len(self.names_in(key.namespace)) >= SERVICES_PER_NAMESPACE:
            raise LimitExceeded(
                f"a namespace holds at most {SERVICES_PER_NAMESPACE} services; tear some down"
            )
        if spec.serving.routes:
            own = [(other, each.record) for other, each in self.services.items()]
            self.routes.require_free(key, spec.serving.routes, own + others)
        return service, warnings

    async def _routed_elsewhere(self, namespace: str) -> list[tuple[ServiceKey, Record | None]]:
        """The records of other gateways' services that may have routes, as they are stored now."""
        stored = await self._backend.records(namespace) if self._settings.shared else {}
        others = {key: data for key, data in stored.items() if b'"routes"' in data and not self._knows(key)}
        return await asyncio.to_thread(lambda: [(key, readable_record(data)) for key, data in others.items()])

    async def _confirm_routes(self, service: Service, pending: PendingDeploy) -> None:
        """Two gateways may let one route in at once. Each stores and then reads, so one sees the other."""
        try:
            await service.until(lambda: service.has_stored(pending.revision) or pending.done.is_set())
            others = await self._routed_elsewhere(service.key.namespace)
            self.routes.require_free(service.key, pending.revision.spec.serving.routes, others)
        except (Error, ValueError) as error:
            if service.stopping:  # the next owner carries on
                return
            service.deploys.abandon(pending, error)
            if service.record.serving == pending.revision.number:
                pending.warnings.append(warning := f"it was deployed before its routes were sure: {error}")
                service.log_buffer.event(warning)

    def _add(self, key: ServiceKey, record: Record, *, stored: bool) -> Service:
        shard = self.shard_of(key)
        service = self.services[key] = Service(
            key,
            record,
            self._backend,
            self._objects.blobs(key.namespace),
            self._objects.replayed(key),
            self.logs,
            shard,
            self._peers,
            self._settings,
            self._tasks,
            stored=stored,
        )
        shard.routers(key.namespace)[key.name] = service.router
        if self._settings.shared is None:  # or else the backend tells of every record
            service.on_stored = partial(self.routes.note, key)
            service.on_stored(record if stored else None)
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
            shard = self.shard_of(key)
            shard.routers(key.namespace).pop(key.name, None)
            self._removals[key] = removal = self._tasks.start(
                f"the teardown of {key}",
                partial(self._remove, service, purge),
                on_end=lambda: shard.requests.remove(self._removals.pop(key)),
            )
            shard.requests.add(removal)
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
        service.on_stored(None)
        self.services.pop(key, None)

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
        if service.stopping or self.shard_number(service.key) not in self.shards:
            return
        if service.unwanted or self._has_expired(service):
            self.discard(service)
        else:
            service.wake()

    def _has_expired(self, service: Service) -> bool:
        if service.deploying or (service.serving and service.router.demand):
            return False
        if service.never_served is not None:
            return time.time() - service.record.revisions[-1].created > _FAILURE_KEPT
        if service.serving and (service.has_delayed_jobs or service.has_schedules):
            return False
        ttl = service.spec.inactivity_ttl or self._settings.default_ttl
        idle = time.monotonic() - service.router.stats.last_active
        return service.serving is None or (ttl is not None and idle > ttl)

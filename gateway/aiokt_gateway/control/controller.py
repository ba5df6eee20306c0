"""The table of the services that this gateway owns: making them, and taking them away."""

import asyncio
import difflib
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
from aiokt.wire.schema.shards import SHARDS, shard_of
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt_gateway.backends.base import Backend, Group
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.reach import Reach
from aiokt_gateway.control.records import Record, group_name, kept_by, parse_record, readable_record
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.store.objects.collector import Kept
from aiokt_gateway.store.stores import open_logs
from aiokt_gateway.tasks import BackgroundTask, Tasks

logger = logging.getLogger(__name__)

SERVICES_PER_NAMESPACE = 1000
_TICK = 1.0
_EARLIER_PODS = (
    "this deploy keeps pods that run an earlier aiokt, so a script there gets no flags, and calls end "
    "with the gateway. Replace each with `kt terminate-replica {name} REPLICA`, or tear the service down once"
)


def unreadable(namespace: str) -> GatewayUnavailable:
    return GatewayUnavailable(f"the gateway cannot read the namespace {namespace!r}; `kt check` says why")


class Controller:
    def __init__(self, settings: GatewaySettings, backend: Backend, objects: Objects, tasks: Tasks) -> None:
        self.shard_count = 1 if settings.shared is None else SHARDS
        self.shards: dict[int, Shard] = {}  # those that this gateway owns
        self.services: dict[ServiceKey, Service] = {}
        self.on_teardown: list[Callable[[ServiceKey], Awaitable[None]]] = []
        self.logs = open_logs(settings)
        self._settings = settings
        self._backend = backend
        self._objects = objects
        self._peers: set[Reach] = set()
        self._unreadable: dict[ServiceKey, str] = {}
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

    def shard_number(self, key: ServiceKey) -> int:
        return shard_of(*key, self.shard_count)

    def shard_of(self, key: ServiceKey) -> Shard:
        if (shard := self.shards.get(self.shard_number(key))) is None:
            raise GatewayUnavailable(f"this gateway no longer looks after {key.name!r:.100}")
        return shard

    def is_behind(self, shard: Shard, namespace: str) -> bool:
        """Whether it may have services there that are not known."""
        is_unread = namespace not in shard.read and namespace in self._backend.namespaces()
        return is_unread or self._backend.is_awaited(namespace)

    def has_read(self, namespace: str) -> bool:
        """Whether it knows which services there are. One of several follows all their records."""
        is_behind = any(self.is_behind(shard, namespace) for shard in self.shards.values())
        return self._settings.shared is not None or not is_behind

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

    # Looking services up

    def services_of(self, shard: Shard) -> list[Service]:
        return [service for key, service in self.services.items() if key in shard]

    def services_in(self, namespace: str) -> list[Service]:
        """In order of name, with those that are being torn down."""
        return [self.services[key] for key in sorted(self.services) if key.namespace == namespace]

    def names_in(self, namespace: str) -> set[str]:
        """With those of other gateways, as of a moment ago."""
        others = (
            name
            for name in self._backend.recent_records(namespace)
            if not self._knows(ServiceKey(namespace, name))
        )
        return {*others, *(name for shard in self.shards.values() for name in shard.routers(namespace))}

    def record_of(self, key: ServiceKey) -> Record | None:
        """That of another gateway's service is as of a moment ago."""
        if self._knows(key):
            return service.record if (service := self.running(key)) else None
        return readable_record(self._backend.recent_records(key.namespace).get(key.name, b""))

    def _knows(self, key: ServiceKey) -> bool:
        shard = self.shards.get(self.shard_number(key))
        return shard is not None and not self.is_behind(shard, key.namespace)

    async def kept(self, namespace: str) -> Kept | None:
        """What the namespace's records need, whoever owns them. None if they are not all known."""
        try:
            stored = await self._backend.records(namespace)
            records = await asyncio.to_thread(lambda: [parse_record(data) for data in stored.values()])
        except (Error, ValueError):
            return None
        records += [service.record for service in self.services_in(namespace)]
        return kept_by(records)

    def get(self, key: ServiceKey) -> Service:
        if key not in self.services:
            raise self.not_found(key)
        return self.services[key]

    def running(self, key: ServiceKey) -> Service | None:
        service = self.services.get(key)
        return None if service is None or service.stopping else service

    def not_found(self, key: ServiceKey) -> ServiceNotFound | GatewayUnavailable:
        if key in self._unreadable:
            return ServiceNotFound(f"the record of {key} cannot be read: {self._unreadable[key]}")
        if not self._knows(key):
            return GatewayUnavailable(f"the gateway has not read the record of {key.name!r:.100} yet")
        nearest = difflib.get_close_matches(key.name[:100], sorted(self.names_in(key.namespace)), n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "`kt list` shows those that there are"
        return ServiceNotFound(
            f"there is no service {key.name!r:.100} in namespace {key.namespace!r}; {hint}"
        )

    # Making them, and taking them away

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
                key,
                Record.new(ephemeral=bool(ephemeral), stamp=self.shard_of(key).origins.next_stamp()),
                stored=False,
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
        if not self._knows(key):
            raise self.not_found(key)
        service = self.services.get(key)
        if service is not None and service.stopping:
            raise Error(f"{key.name} could not be cleaned up ({service.trouble}); tear it down again first")
        if service is None and len(self.names_in(key.namespace)) >= SERVICES_PER_NAMESPACE:
            raise LimitExceeded(
                f"a namespace holds at most {SERVICES_PER_NAMESPACE} services; tear some down"
            )
        return service, warnings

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
        ttl = service.spec.inactivity_ttl or self._settings.default_ttl
        idle = time.monotonic() - service.router.stats.last_active
        return service.serving is None or (ttl is not None and idle > ttl)

"""The shards and services that this gateway has, and what it knows of the others' services."""

import asyncio
import difflib

from aiokt.wire.errors import Error, GatewayUnavailable, ServiceNotFound
from aiokt.wire.schema.keys import normal_key
from aiokt.wire.schema.shards import SHARDS, shard_of
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.control.records import Record, kept_by, parse_record, readable_record
from aiokt_gateway.control.route_table import RouteTable
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.collector import Kept


def unreadable(namespace: str) -> GatewayUnavailable:
    return GatewayUnavailable(f"the gateway cannot read the namespace {namespace!r}; `kt check` says why")


class ServiceTable:
    def __init__(self, settings: GatewaySettings, backend: Backend) -> None:
        self.shard_count = 1 if settings.shared is None else SHARDS
        self.shards: dict[int, Shard] = {}  # those that this gateway owns
        self.services: dict[ServiceKey, Service] = {}
        self.routes = RouteTable(backend.hosts)
        self._settings = settings
        self._backend = backend
        self._unreadable: dict[ServiceKey, str] = {}

    def shard_number(self, key: ServiceKey) -> int:
        return 0 if self.shard_count == 1 else shard_of(*key, self.shard_count)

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

    def has_routes_of(self, namespace: str) -> bool:
        return self.has_read(namespace) and not self._backend.is_awaited(namespace)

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

    def mounted_keys(self, namespace: str) -> dict[str, str]:
        """Each key that a serving revision or a candidate mounts, with the name of such a service."""
        if not self.has_read(namespace):
            raise unreadable(namespace)
        records = {name: self.record_of(ServiceKey(namespace, name)) for name in self.names_in(namespace)}
        return {
            normal_key(mount.source): name
            for name, record in records.items()
            for revision in (record.current() if record else ())
            for mount in revision.spec.mounts
            if not mount.is_bucket
        }

    def is_absent(self, key: ServiceKey) -> bool:
        """Whether it would be this gateway's, and there is no such service."""
        return self._knows(key) and key not in self.services and key not in self._unreadable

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

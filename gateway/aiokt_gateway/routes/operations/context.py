"""Who asks for an operation, and what it may reach from there."""

from collections.abc import Collection
from dataclasses import dataclass

from aiokt.wire.errors import Error
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.onward import OnwardSessions
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.objects.base import Blobs


@dataclass(frozen=True)
class OperationContext:
    gateway: GatewayState
    principal: Principal
    namespace: str
    onward: OnwardSessions
    shard: Shard | None = None  # that the caller's session is with; None over HTTP
    session: str | None = None  # None over HTTP, and for the gateway's own calls
    only: Collection[Shard] | None = None  # while answering for a part of the namespace

    @classmethod
    def of(
        cls, gateway: GatewayState, principal: Principal, namespace: str, shard: Shard | None = None
    ) -> "OperationContext":
        return cls(gateway, principal, namespace, OnwardSessions(gateway, principal, namespace), shard)

    def key(self, name: str) -> ServiceKey:
        return ServiceKey(self.namespace, name)

    @property
    def blobs(self) -> Blobs:
        return self.gateway.objects.blobs(self.namespace)

    def shard_for(self, name: str | None) -> Shard | None:
        """The one that serves this caller here, be it the service's or not."""
        number = 0 if name is None else self.gateway.controller.shard_number(self.key(name))
        return self.shard or self.gateway.ownership.held(number)

    def elsewhere(self, name: str) -> int | None:
        """The service's shard, if it is for another session to answer."""
        here, key = self.shard_for(name), self.key(name)
        is_here = (here is not None and key in here) or not self.gateway.is_one_of_several
        return None if is_here else self.gateway.controller.shard_number(key)

    def service(self, name: str) -> Service:
        if (service := self.gateway.controller.services.get(self.key(name))) is None:
            raise self.not_found(name)
        return service

    def not_found(self, name: str) -> Error:
        return self.gateway.not_found(self.key(name), self.principal)

    def running_service(self, name: str) -> Service:
        if (service := self.service(name)).stopping:
            raise self.not_found(name)
        return service

    async def adopted_service(self, name: str) -> Service:
        service = self.service(name)
        await service.adopted()
        return service

    def services(self) -> list[Service]:
        """Those that this gateway has."""
        services = self.gateway.controller.services_in(self.namespace)
        if (api_key := self.principal.api_key) is not None:
            services = [each for each in services if each.key.name in api_key.limits.services]
        return [each for each in services if self.answers_for(each.key)]

    def answers_for(self, key: ServiceKey) -> bool:
        return self.only is None or any(key in shard for shard in self.only)

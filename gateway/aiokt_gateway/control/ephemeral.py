"""Which client each ephemeral service lasts for. It is stored, since clients outlive gateways."""

import asyncio
from dataclasses import replace
from weakref import WeakKeyDictionary

from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard


class EphemeralServices:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._by_client: WeakKeyDictionary[Shard, dict[str, list[Service]]] = WeakKeyDictionary()

    def bind(self, client: str, service: Service) -> None:
        """Release `service` when the client's session ends."""
        shard = self._controller.shard_of(service.key)
        by_client = self._by_client.setdefault(shard, {})
        kept = [other for other in by_client.get(client, ()) if not other.stopping]
        by_client[client] = kept if service in kept else [*kept, service]
        if (origin := shard.origins.clients.get(client)) is not None:
            origin.note("owner", None)
            if client not in service.record.clients:
                service.record = replace(service.record, clients=(*service.record.clients, client))

    def adopt(self, service: Service, linger: float) -> None:
        """Its clients have `linger` seconds to come back. One of an earlier release never does."""
        if service.record.ephemeral:
            shard = self._controller.shard_of(service.key)
            for client in service.record.clients:
                self.bind(client, service)
                asyncio.get_running_loop().call_later(linger, self._release_if_away, shard, client)
            if not service.record.clients:
                self._controller.release(service)

    def _release_if_away(self, shard: Shard, client: str) -> None:
        if client not in shard.origins.clients:
            self.session_ended(shard, client)

    def session_ended(self, shard: Shard, client: str) -> None:
        for service in self._by_client.get(shard, {}).pop(client, ()):
            if not shard.given_up.is_set():
                self._controller.release(service)

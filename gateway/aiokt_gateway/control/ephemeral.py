"""Which client each ephemeral service lasts for. It is stored, since clients outlive gateways."""

import asyncio
from dataclasses import replace

from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service


class EphemeralServices:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._by_client: dict[str, list[Service]] = {}

    def bind(self, client: str, service: Service) -> None:
        """Release `service` when the client's session ends."""
        kept = [other for other in self._by_client.get(client, ()) if not other.stopping]
        self._by_client[client] = kept if service in kept else [*kept, service]
        if (origin := self._controller.origins.clients.get(client)) is not None:
            origin.note("owner", None)
            if client not in service.record.clients:
                service.record = replace(service.record, clients=(*service.record.clients, client))

    def adopt(self, service: Service, linger: float) -> None:
        """Its clients have `linger` seconds to come back. One of an earlier release never does."""
        if service.record.ephemeral:
            for client in service.record.clients:
                self.bind(client, service)
                asyncio.get_running_loop().call_later(linger, self._release_if_away, client)
            if not service.record.clients:
                self._controller.release(service)

    def _release_if_away(self, client: str) -> None:
        if client not in self._controller.origins.clients:
            self.session_ended(client)

    def session_ended(self, client: str) -> None:
        for service in self._by_client.pop(client, ()):
            self._controller.release(service)

"""Which session each ephemeral service lasts for."""

from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service


class EphemeralServices:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._by_session: dict[str, list[Service]] = {}

    def bind(self, session: str, service: Service) -> None:
        """Release `service` when the session ends."""
        kept = [other for other in self._by_session.get(session, ()) if not other.stopping]
        self._by_session[session] = kept if service in kept else [*kept, service]

    def session_ended(self, session: str) -> None:
        for service in self._by_session.pop(session, ()):
            self._controller.release(service)

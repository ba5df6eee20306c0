"""Clients' sessions: the WebSocket at /_/channel."""

import asyncio
from typing import TYPE_CHECKING, Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from aiokt.wire.accept import Handshake
from aiokt.wire.checks import check_name
from aiokt.wire.errors import AuthError, ProtocolError
from aiokt.wire.sessions import Greeting, Lobby, Session, new_session_name
from aiokt.wire.shared_memory import host_identity
from aiokt_gateway.routes.entrance import Entrance
from aiokt_gateway.routes.operations.registry import Context

if TYPE_CHECKING:
    from aiokt_gateway.control.service import Service
    from aiokt_gateway.gateway import Gateway

_CHANNEL_REQUEST = (b"GET /_/channel ", b"GET /_/channel?")
# A client's loop may stand still for long, in a notebook or a debugger. Its kernel's keep-alives
# vouch for it meanwhile.
_PATIENCE = 3600.0


class Clients:
    def __init__(self, gateway: "Gateway") -> None:
        self.lobby = Lobby(self._admit, patience=_PATIENCE, linger=gateway.settings.session_linger)
        self._gateway = gateway
        self._entrances: dict[str, Entrance] = {}
        self._ephemeral: dict[str, list[Service]] = {}

    def bind(self, session: str, service: "Service") -> None:
        """Release `service` when the session ends."""
        kept = [other for other in self._ephemeral.get(session, ()) if not other.stopping]
        self._ephemeral[session] = kept if service in kept else [*kept, service]

    def expel_revoked(self) -> None:
        for name, entrance in list(self._entrances.items()):
            context = entrance.context
            revoked = (
                self._gateway.auth.recognise(context.principal.token, context.namespace) != context.principal
            )
            if revoked and name in self.lobby.sessions:
                self.lobby.end(self.lobby.sessions[name])

    async def _admit(self, hello: Greeting, _: str, known: Session | None) -> tuple[Session, Greeting]:
        namespace = hello.get("namespace", "default")
        try:
            check_name(namespace if isinstance(namespace, str) else "", "namespace")
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        principal = await self._gateway.auth.authenticate(hello.get("token"), namespace)
        backend = self._gateway.backend.name
        same_host = (
            backend == "local" and host_identity() is not None and hello.get("host") == host_identity()
        )
        extras = {"backend": backend, "scope": principal.scope, "same_host": same_host}
        if known is not None:
            if known.name in self._entrances and self._entrances[known.name].context.principal != principal:
                raise AuthError(
                    "a session can be resumed only with the token that opened it", status_code=403
                )
            return known, extras
        name = new_session_name()
        entrance = self._entrances[name] = Entrance(
            Context(self._gateway, principal, namespace, name), same_host
        )
        return Session(entrance.callee, entrance.on_note, lambda: self._on_end(name), name), extras

    def _on_end(self, session: str) -> None:
        self._entrances.pop(session).close()
        for service in self._ephemeral.pop(session, ()):
            self._gateway.controller.release(service)

    def websocket_protocol(self) -> type[asyncio.Protocol]:
        """For uvicorn's `ws` setting. The channel bypasses ASGI, and its queue and task per message."""
        lobby = self.lobby

        class Switch(asyncio.Protocol):
            def __init__(self, **uvicorn_arguments: Any) -> None:
                self._arguments = uvicorn_arguments

            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                self._transport = transport

            def data_received(self, data: bytes) -> None:
                chosen: asyncio.Protocol
                if data.startswith(_CHANNEL_REQUEST):
                    chosen = Handshake(
                        lambda server, request: server.accept(request), lambda link, _: lobby.enter(link)
                    )
                else:
                    chosen = WebSocketsSansIOProtocol(**self._arguments)
                chosen.connection_made(self._transport)
                self._transport.set_protocol(chosen)
                chosen.data_received(data)

        return Switch

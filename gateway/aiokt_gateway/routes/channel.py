"""Clients' sessions: the WebSocket at /_/channel."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from aiokt.wire.errors import AuthError, ProtocolError
from aiokt.wire.host.shared_memory import host_identity
from aiokt.wire.schema.checks import check_name
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.sessions import AcceptedSession, Greeting, SessionServer, new_session_name
from aiokt_gateway.routes.ingress import CallIngress
from aiokt_gateway.routes.operations.registry import OperationContext
from aiokt_gateway.routes.state import GatewayState

_CHANNEL_REQUEST = (b"GET /_/channel ", b"GET /_/channel?")
# A client's loop may stand still for long, in a notebook or a debugger. Its kernel's keep-alives
# vouch for it meanwhile.
_SILENCE_TIMEOUT = 3600.0


class Clients:
    def __init__(self, gateway: GatewayState) -> None:
        self.session_server = SessionServer(
            self._admit, silence_timeout=_SILENCE_TIMEOUT, linger=gateway.settings.session_linger
        )
        self._gateway = gateway
        self._ingresses: dict[str, CallIngress] = {}

    def expel_revoked(self) -> None:
        for name, ingress in list(self._ingresses.items()):
            context = ingress.context
            revoked = (
                self._gateway.auth.recognise(context.principal.token, context.namespace) != context.principal
            )
            if revoked and name in self.session_server.sessions:
                self.session_server.end(self.session_server.sessions[name])

    async def _admit(
        self, hello: Greeting, _: str, known: AcceptedSession | None
    ) -> tuple[AcceptedSession, Greeting]:
        namespace = hello.get("namespace", "default")
        try:
            check_name(namespace if isinstance(namespace, str) else "", "namespace")
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        principal = await self._gateway.auth.authenticate(hello.get("token"), namespace)
        backend = self._gateway.backend
        same_host = (
            backend.shares_host and host_identity() is not None and hello.get("host") == host_identity()
        )
        extras = {"backend": backend.name, "scope": principal.scope, "same_host": same_host}
        if known is not None:
            if known.name in self._ingresses and self._ingresses[known.name].context.principal != principal:
                raise AuthError(
                    "a session can be resumed only with the token that opened it", status_code=403
                )
            return known, extras
        name = new_session_name()
        ingress = self._ingresses[name] = CallIngress(
            OperationContext(self._gateway, principal, namespace, name), same_host
        )
        return AcceptedSession(ingress.callee, ingress.on_note, lambda: self._on_end(name), name), extras

    def _on_end(self, session: str) -> None:
        self._ingresses.pop(session).close()
        self._gateway.ephemeral.session_ended(session)

    def websocket_protocol(self) -> type[asyncio.Protocol]:
        """For uvicorn's `ws` setting. The channel bypasses ASGI, and its queue and task per message."""
        session_server = self.session_server

        class Switch(asyncio.Protocol):
            def __init__(self, **uvicorn_arguments: Any) -> None:
                self._arguments = uvicorn_arguments

            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                self._transport = transport

            def data_received(self, data: bytes) -> None:
                chosen: asyncio.Protocol
                if data.startswith(_CHANNEL_REQUEST):
                    chosen = Handshake(
                        lambda server, request: server.accept(request),
                        lambda link, _: session_server.enter(link),
                    )
                else:
                    chosen = WebSocketsSansIOProtocol(**self._arguments)
                chosen.connection_made(self._transport)
                self._transport.set_protocol(chosen)
                chosen.data_received(data)

        return Switch

"""Clients' sessions: the WebSocket at /_/channel."""

import asyncio
import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from aiokt.wire.errors import AuthError, GatewayUnavailable, ProtocolError
from aiokt.wire.host.shared_memory import host_identity
from aiokt.wire.schema.checks import check_name
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.sessions import (
    AcceptedSession,
    Greeting,
    SessionExpired,
    SessionServer,
    new_session_name,
)
from aiokt_gateway.routes.ingress import CallIngress
from aiokt_gateway.routes.operations.registry import OperationContext
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.tasks import Tasks

_CHANNEL_REQUEST = (b"GET /_/channel ", b"GET /_/channel?")
# A client's loop may stand still for long, in a notebook or a debugger. Its kernel's keep-alives
# vouch for it meanwhile.
_SILENCE_TIMEOUT = 3600.0


class Clients:
    def __init__(self, gateway: GatewayState, tasks: Tasks) -> None:
        start_task = partial(tasks.start, "a client's connection")
        self.session_server = SessionServer(self._admit, start_task, silence_timeout=_SILENCE_TIMEOUT)
        self._gateway = gateway
        self._ingresses: dict[str, CallIngress] = {}  # by session
        self._latest: dict[
            str, tuple[int, AcceptedSession]
        ] = {}  # by client: its greeting's number, and session

    def hang_up(self) -> None:
        """Send the clients that can resume on to the next gateway. They hear no more from this one."""
        self.session_server.is_open = False
        for _, session in self._latest.values():
            session.drop_link()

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
        if known is None:
            context = OperationContext(self._gateway, principal, namespace)
            known = self._open_session(hello, context, same_host)
        elif known.name in self._ingresses and self._ingresses[known.name].context.principal != principal:
            raise AuthError("a session can be resumed only with the token that opened it", status_code=403)
        origins, window = self._gateway.controller.origins, self._gateway.settings.resume_window
        return known, extras | {"epoch": origins.epoch, "stamp": origins.stamp, "window": window}

    def _open_session(self, hello: Greeting, context: OperationContext, same_host: bool) -> AcceptedSession:
        client, number = _client_name(hello, context.namespace), _whole(hello, "greeting")
        epoch, returning = self._gateway.controller.origins.epoch, bool(hello.get("session"))
        if returning and (client is None or _whole(hello, "epoch") in (0, epoch)):
            raise SessionExpired
        if returning and self._gateway.backend.is_awaited(context.namespace):
            raise GatewayUnavailable(f"the gateway cannot read the namespace {context.namespace!r} yet")
        last_number, last = self._latest.get(client or "", (-1, None))
        if _whole(hello, "epoch") > epoch or number <= last_number:
            raise GatewayUnavailable("this client has been with a later gateway, or on a later connection")
        name = new_session_name()
        ingress = self._ingresses[name] = CallIngress(
            replace(context, session=client or name), same_host, client
        )
        ingress.callee.returning = returning
        session = AcceptedSession(
            ingress.callee, ingress.on_note, name=name, linger=self._gateway.settings.session_linger
        )
        session.on_end = partial(self._on_end, session, client)
        if client is not None:
            self._latest[client] = number, session
        if last is not None:  # its welcome never arrived
            self.session_server.end(last)
        return session

    def _on_end(self, session: AcceptedSession, client: str | None) -> None:
        self._ingresses.pop(session.name).close(for_good=session.said_bye)
        if client is None:
            self._gateway.ephemeral.session_ended(session.name)
        elif self._latest[client][1] is session:
            del self._latest[client]
            self._gateway.ephemeral.session_ended(client)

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


def _client_name(hello: Greeting, namespace: str) -> str | None:
    """Pods and records hold the name. Only the client knows the secret, which claims its calls."""
    if not isinstance(secret := hello.get("secret"), bytes):
        return None
    return hashlib.sha256(namespace.encode() + b"/" + secret).hexdigest()[:24]


def _whole(hello: Greeting, name: str) -> int:
    if type(value := hello.get(name, 0)) is not int or value < 0:
        raise ProtocolError(f"a greeting's {name} must be a whole number")
    return value

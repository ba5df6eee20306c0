"""Clients' sessions: the WebSocket at /_/channel."""

import hashlib
from functools import partial

from aiokt.wire.errors import AuthError, GatewayUnavailable, ProtocolError
from aiokt.wire.host.shared_memory import host_identity
from aiokt.wire.schema.checks import check_name
from aiokt.wire.schema.shards import SHARD_HEADER
from aiokt.wire.transport.sessions import (
    AcceptedSession,
    Greeting,
    SessionExpired,
    SessionServer,
    new_session_name,
)
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.control.table import unreadable
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.ingress import CallIngress
from aiokt_gateway.routes.onward import OnwardSessions
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.tasks import Tasks

# A client's loop may stand still for long, in a notebook or a debugger. Its kernel's keep-alives
# vouch for it meanwhile.
_SILENCE_TIMEOUT = 3600.0
# What the first release lacks. A client looks for the name in its welcome before it relies on one.
_FEATURES = (
    "api_keys",
    "audit",
    "canaries",
    "data",
    "editing",
    "job_control",
    "mounts",
    "pinning",
    "pools",
    "queueing",
    "reports",
    "routes",
    "schedules",
)


class Clients:
    def __init__(self, gateway: GatewayState, tasks: Tasks) -> None:
        start_task = partial(tasks.start, "a client's connection")
        self.session_server = SessionServer(
            self._admit, start_task, silence_timeout=_SILENCE_TIMEOUT, quick=gateway.is_one_of_several
        )
        self._gateway = gateway
        self._ingresses: dict[str, CallIngress] = {}  # by session
        # By client: its greeting's number, and session.
        self._latest: dict[tuple[Shard, str], tuple[int, AcceptedSession]] = {}

    def hang_up(self, shard: Shard) -> None:
        """Send the clients that can resume on to the next owner. They hear no more from this one."""
        for session, ingress in self._sessions_of(shard):
            if ingress.callee.name is not None:
                session.drop_link()

    def end_sessions(self, shard: Shard) -> None:
        for session, _ in self._sessions_of(shard):
            self.session_server.end(session)

    def has_earlier_release(self, shard: Shard) -> bool:
        """Whether a client is here whose calls and ephemeral services would end with a change of owner."""
        return any(ingress.callee.name is None for _, ingress in self._sessions_of(shard))

    def _sessions_of(self, shard: Shard) -> list[tuple[AcceptedSession, CallIngress]]:
        sessions, ingresses = self.session_server.sessions, self._ingresses.items()
        return [
            (sessions[name], each) for name, each in ingresses if each.shard is shard and name in sessions
        ]

    def expel_revoked(self) -> None:
        for name, ingress in list(self._ingresses.items()):
            revoked = not self._gateway.auth.still_has(ingress.context.principal, ingress.context.namespace)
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
        controller = self._gateway.controller
        shard = controller.shards.get(_whole(hello, "shard") % controller.shard_count)
        if shard is None or (known is not None and self._shard_of(known) is not shard):
            raise ConnectionAbortedError(f"the shard has moved, or a proxy drops the header {SHARD_HEADER}")
        if known is None:
            known = self._open_session(hello, shard, principal, namespace, same_host)
        elif self._ingresses[known.name].context.principal != principal:
            raise AuthError("a session can be resumed only with the token that opened it", status_code=403)
        extras = {"backend": backend.name, "scope": principal.scope, "same_host": same_host}
        extras |= dict.fromkeys(_FEATURES, True)
        extras |= {"epoch": shard.epoch, "stamp": shard.origins.stamp, "shards": controller.shard_count}
        return known, extras | {"window": self._gateway.settings.resume_window}

    def _shard_of(self, session: AcceptedSession) -> Shard:
        if session.name not in self._ingresses:  # it ended while the token was checked
            raise SessionExpired
        return self._ingresses[session.name].shard

    def _open_session(
        self, hello: Greeting, shard: Shard, principal: Principal, namespace: str, same_host: bool
    ) -> AcceptedSession:
        client, number = _client_name(hello, namespace), _whole(hello, "greeting")
        gateway, returning = self._gateway, bool(hello.get("session"))
        if returning and (client is None or _whole(hello, "epoch") in (0, shard.epoch)):
            raise SessionExpired
        if returning and gateway.controller.is_behind(shard, namespace):
            raise unreadable(namespace)
        last_number, last = self._latest.get((shard, client or ""), (-1, None))
        if _whole(hello, "epoch") > shard.epoch or number <= last_number:
            raise GatewayUnavailable("this client has been with a later gateway, or on a later connection")
        name, onward = (
            new_session_name(),
            OnwardSessions(gateway, principal, namespace, cannot_resume=not client),
        )
        context = OperationContext(gateway, principal, namespace, onward, shard, client or name)
        ingress = self._ingresses[name] = CallIngress(context, same_host, client)
        ingress.callee.returning = returning
        session = AcceptedSession(
            ingress.callee, ingress.on_note, name=name, linger=gateway.settings.session_linger
        )
        session.on_end = partial(self._on_end, session, shard, client)
        if client is not None:
            self._latest[shard, client] = number, session
        if last is not None:  # its welcome never arrived
            self.session_server.end(last)
        return session

    def _on_end(self, session: AcceptedSession, shard: Shard, client: str | None) -> None:
        self._ingresses.pop(session.name).close(for_good=session.said_bye)
        if client is None:
            self._gateway.ephemeral.session_ended(shard, session.name)
        elif self._latest[shard, client][1] is session:
            del self._latest[shard, client]
            self._gateway.ephemeral.session_ended(shard, client)


def _client_name(hello: Greeting, namespace: str) -> str | None:
    """Pods and records hold the name. Only the client knows the secret, which claims its calls."""
    if not isinstance(secret := hello.get("secret"), bytes):
        return None
    return hashlib.sha256(namespace.encode() + b"/" + secret).hexdigest()[:24]


def _whole(hello: Greeting, name: str) -> int:
    if type(value := hello.get(name, 0)) is not int or value < 0:
        raise ProtocolError(f"a greeting's {name} must be a whole number")
    return value

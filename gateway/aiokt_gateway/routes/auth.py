"""Who a token belongs to, and what it allows."""

import asyncio
import contextlib
import hashlib
import hmac
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from aiokt.wire.calls.web import Headers
from aiokt.wire.errors import AuthError, Error
from aiokt_gateway.backends.base import EVERY_NAMESPACE, Backend, Token
from aiokt_gateway.clock import clock
from aiokt_gateway.control.loader import SERVICE_TOKEN_PREFIX, service_token
from aiokt_gateway.control.table import ServiceTable, unreadable
from aiokt_gateway.routes.api_keys.key import ApiKey
from aiokt_gateway.routes.api_keys.ledger import RateLedger
from aiokt_gateway.service_key import ServiceKey

_REFRESH_INTERVAL = 0.5  # so that wrong tokens cannot flood the backend with reads


@dataclass(frozen=True)
class Principal:
    name: str
    namespace: str
    scope: Literal["deploy", "call"]
    token: str = field(repr=False)
    expires: float | None = None
    api_key: ApiKey | None = None  # the same one for as long as its limits are

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= clock()

    @property
    def label(self) -> str:
        """For logs. A service and a token may have the same name."""
        return f"service:{self.name}" if self.token.startswith(SERVICE_TOKEN_PREFIX) else self.name

    @property
    def is_owner(self) -> bool:
        return self.namespace == EVERY_NAMESPACE

    def may_call(self, service: str) -> bool:
        return self.api_key is None or service in self.api_key.limits.services

    @property
    def may_use_keys(self) -> bool:
        return self.scope == "deploy" or self.token.startswith(SERVICE_TOKEN_PREFIX)


def pool_refusal() -> AuthError:
    return AuthError("a pool runs any code, so using one needs a token of scope deploy", status_code=403)


def _fingerprint(token: str) -> bytes:
    # Looking up a hash takes no longer for a nearly right token than for a wrong one.
    return hashlib.sha256(token.encode(errors="replace")).digest()


def credentials(headers: Headers) -> tuple[str, str | None]:
    """The token of an HTTP request, and the header that carried it."""
    found: tuple[str, str | None] = ("", None)
    for name, value in headers:
        if name == b"x-aiokt-token":
            return value.decode("latin-1").strip(), "x-aiokt-token"
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            found = value[7:].decode("latin-1").strip(), "authorization"
    return found


class Auth:
    def __init__(self, backend: Backend, services: ServiceTable) -> None:
        self.ledger = RateLedger()
        self._backend = backend
        self._services = services
        self._users: dict[bytes, list[Principal]] = {}
        self._refreshing = asyncio.Lock()
        self._refreshed_at = 0.0

    def reload(self) -> None:
        earlier, self._users = self.api_keys(), {}
        for token in self._backend.tokens():
            if token.value:
                key = self._api_key(token, earlier.get((token.namespace, token.name)))
                principal = Principal(
                    token.name, token.namespace, token.scope, token.value, token.limits.expires, key
                )
                self._users.setdefault(_fingerprint(token.value), []).append(principal)
        self.ledger.forget_idle()

    def _api_key(self, token: Token, earlier: ApiKey | None) -> ApiKey | None:
        if not token.limits.services:
            return None
        id = _fingerprint(token.value).hex()[:12]
        is_same = earlier is not None and (earlier.id, earlier.limits) == (id, token.limits)
        return earlier if is_same else ApiKey(token.name, id, token.limits, self.ledger)

    def api_keys(self) -> dict[tuple[str, str], ApiKey]:
        """By namespace and name."""
        principals = (principal for each in self._users.values() for principal in each)
        return {(each.namespace, each.name): each.api_key for each in principals if each.api_key}

    def expiries(self) -> list[float]:
        return [each.expires for group in self._users.values() for each in group if each.expires is not None]

    def still_has(self, principal: Principal, namespace: str) -> bool:
        return self.recognise(principal.token, namespace) == principal

    def recognise(self, token: str, namespace: str) -> Principal | None:
        for principal in self._users.get(_fingerprint(token), ()):
            if principal.namespace in (namespace, EVERY_NAMESPACE):
                return None if principal.expires is not None and principal.has_expired else principal
        if token.startswith(SERVICE_TOKEN_PREFIX):
            name = token.removeprefix(SERVICE_TOKEN_PREFIX).partition(".")[0]
            record = self._services.record_of(ServiceKey(namespace, name))
            expected = service_token(name, record.credential) if record else ""
            if record and hmac.compare_digest(_fingerprint(token), _fingerprint(expected)):
                newest = record.revision(record.candidate or record.serving)
                if newest and (scope := newest.spec.serving.token_scope):
                    return Principal(name, namespace, scope, token)
        return None

    async def authenticate(self, token: object, namespace: str) -> Principal:
        if not token or not isinstance(token, str):
            raise AuthError(
                "this needs a token: send `Authorization: Bearer <token>`; `kt token` prints yours"
            )
        principal = self.recognise(token, namespace)
        if principal is None and _fingerprint(token) not in self._users:
            await self._catch_up(namespace)
            principal = self.recognise(token, namespace)
        if principal is not None:
            return principal
        lacks_record = token.startswith(SERVICE_TOKEN_PREFIX) and not self._services.has_read(namespace)
        if lacks_record or self._backend.is_awaited(namespace):
            raise unreadable(namespace)  # the token may well be right, so callers try again
        for known in self._users.get(_fingerprint(token), ()):
            if known.has_expired:
                when = datetime.fromtimestamp(max(known.expires or 0, 0), UTC)
                raise AuthError(f"the token expired at {when:%Y-%m-%d %H:%M:%S} UTC; ask for a new one")
        if _fingerprint(token) in self._users:
            raise AuthError(f"the token belongs to another namespace than {namespace!r:.70}", status_code=403)
        raise AuthError(
            f"the token is wrong or revoked; `kt token` prints one for namespace {namespace!r:.70}"
        )

    async def _catch_up(self, namespace: str) -> None:
        if self._refreshing.locked() or time.monotonic() - self._refreshed_at >= _REFRESH_INTERVAL:
            asked = time.monotonic()
            async with self._refreshing:
                if self._refreshed_at < asked:
                    with contextlib.suppress(Error, OSError, ValueError):
                        await self._backend.refresh_tokens(namespace)
                    self._refreshed_at = time.monotonic()
                    self.reload()

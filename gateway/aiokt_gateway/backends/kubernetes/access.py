"""One namespace's user tokens and service credentials, kept in memory as their Secrets change."""

import json
from collections.abc import Callable

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema import cluster
from aiokt.wire.schema.tokens import NO_LIMITS, TokenLimits
from aiokt_gateway.backends.base import Token
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import (
    Json,
    label,
    metadata,
    name_of,
    path,
    pruned,
    secret,
    secret_values,
)
from aiokt_gateway.backends.kubernetes.templates import CREDENTIAL_KEY, TRUST_KEY
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.tasks import Tasks

# Before the scope of a token that has limits. The first release takes no token whose scope it does not know.
_LIMITED = "limited-"


class Access:
    def __init__(
        self,
        api: KubernetesApi,
        tasks: Tasks,
        namespace: str,
        trust: bytes | None,
        tokens_changed: Callable[[], None],
    ) -> None:
        """`trust` is what pods check the gateway's certificate against, if it has one."""
        self.tokens: dict[str, Token] = {}  # by the name of the Secret
        self._api = api
        self._namespace = namespace
        self._trust = trust
        self._tokens_changed = tokens_changed
        selector = f"{cluster.KIND_LABEL} in ({cluster.TOKEN_KIND},{cluster.CREDENTIAL_KIND})"
        self.secrets = Mirror(
            api, tasks, path("secrets", namespace), self._secret_changed, labelSelector=selector
        )

    def credential(self, service: str) -> str | None:
        item = self.secrets.items.get(cluster.CREDENTIAL_PREFIX + service)
        return _text(item, CREDENTIAL_KEY) if item else None

    async def save_credential(self, service: str, credential: str, owners: list[Json]) -> None:
        meta = metadata(cluster.CREDENTIAL_PREFIX + service, cluster.CREDENTIAL_KIND, service)
        values = {CREDENTIAL_KEY: credential.encode()} | pruned(**{TRUST_KEY: self._trust})
        await self._apply(secret(meta | {"ownerReferences": owners}, values))

    async def renew_trust(self) -> None:
        """The gateway may have had another certificate, or none, when the credentials were saved."""
        for name, item in list(self.secrets.items.items()):
            service = name.removeprefix(cluster.CREDENTIAL_PREFIX)
            if (credential := self.credential(service)) and secret_values(item).get(TRUST_KEY) != self._trust:
                await self.save_credential(service, credential, item["metadata"].get("ownerReferences", []))

    async def save_token(self, token: Token) -> None:
        meta = metadata(cluster.TOKEN_PREFIX + token.name, cluster.TOKEN_KIND)
        await self._apply(secret(meta, stored_token(token)))
        await self.secrets.refresh()

    async def delete_token(self, name: str) -> None:
        await self._api.delete(path("secrets", self._namespace, cluster.TOKEN_PREFIX + name))
        await self.secrets.refresh()

    async def _apply(self, item: Json) -> None:
        await self._api.apply(path("secrets", self._namespace, name_of(item)), item)

    def _secret_changed(self, before: Json | None, after: Json | None) -> None:
        old = self.tokens.pop(name_of(before), None) if before else None
        new = token_in(after, self._namespace) if after else None
        if after and new:
            self.tokens[name_of(after)] = new
        if old != new:
            self._tokens_changed()


def stored_token(token: Token) -> dict[str, bytes]:
    values = {"token": token.value, "scope": str(token.scope)}
    if token.limits != NO_LIMITS:
        values |= {"scope": _LIMITED + token.scope, "limits": json.dumps(dataclass_codec.dump(token.limits))}
    return {name: value.encode() for name, value in values.items()}


def token_in(item: Json, namespace: str) -> Token | None:
    name, value, stored_scope = name_of(item), _text(item, "token"), _text(item, "scope").lower()
    if label(item, cluster.KIND_LABEL) != cluster.TOKEN_KIND or not name.startswith(cluster.TOKEN_PREFIX):
        return None
    scope, limits = stored_scope.removeprefix(_LIMITED), NO_LIMITS
    if not value or scope not in ("deploy", "call"):
        return None
    if scope != stored_scope or _text(item, "limits"):
        try:
            limits = dataclass_codec.load(TokenLimits, json.loads(_text(item, "limits")))
            limits.check(scope)
        except (ValueError, RecursionError):  # also for a later release's limit, which we could not enforce
            return None
    name = name.removeprefix(cluster.TOKEN_PREFIX)
    return Token(name, namespace, "deploy" if scope == "deploy" else "call", value, limits)


def _text(item: Json, key: str) -> str:
    """A Secret made from a file has the file's newline, and perhaps its BOM."""
    return secret_values(item).get(key, b"").decode("utf-8-sig", errors="replace").strip()

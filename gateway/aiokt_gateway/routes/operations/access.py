"""Tokens, and stopping a local gateway."""

import contextlib
import secrets
from typing import Any, Literal

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError, Error, TransientError
from aiokt.wire.schema.checks import check_name
from aiokt.wire.schema.rules import require
from aiokt.wire.schema.tokens import TokenLimits
from aiokt_gateway.backends.base import Token
from aiokt_gateway.clock import clock
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.operations.registry import operation

_LONGEST_LIFE = 100 * 365 * 86400


def _tokens(context: OperationContext) -> list[Token]:
    return [token for token in context.gateway.backend.tokens() if token.namespace == context.namespace]


async def _tell_every_gateway(context: OperationContext) -> None:
    """They would hear of it within moments, but a revoked token must not work once we have said so."""
    try:
        if context.gateway.is_one_of_several:
            await perform(context, "tokens.refresh", {})
    finally:
        context.gateway.tokens_changed()


@operation("tokens.refresh", scope="deploy", merge=lambda _: None)
async def refresh_tokens(context: OperationContext) -> None:
    await context.gateway.backend.refresh_tokens(context.namespace)


@operation(
    "tokens.create", scope="deploy", unrepeatable=True, audited="name scope services lifetime rate_limit"
)
async def create_token(
    context: OperationContext,
    name: str,
    scope: Literal["deploy", "call"] = "call",
    services: tuple[str, ...] = (),
    lifetime: float | None = None,
    rate_limit: str | None = None,
) -> str:
    check_name(name, "the token's name")
    require(
        lifetime is None or 0 < lifetime <= _LONGEST_LIFE, "--expires must be above 0, and within 100 years"
    )
    expires, own_end = None if lifetime is None else clock() + lifetime, context.principal.expires
    if own_end is not None and (expires is None or expires > own_end):
        raise AuthError(
            f"this token expires in {own_end - clock():.0f} s, and cannot make one that outlasts it; "
            "give a shorter --expires",
            status_code=403,
        )
    limits = TokenLimits(tuple(dict.fromkeys(services)), expires, rate_limit)
    limits.check(scope)
    if any(token.name == name for token in _tokens(context)):
        raise ValueError(f"there is a token named {name!r} already; revoke it, or choose another name")
    token = Token(name, context.namespace, scope, f"kt_{secrets.token_urlsafe(32)}", limits)
    await context.gateway.backend.save_token(token)
    with contextlib.suppress(Error):  # it is stored, and this is the only chance to hand it out
        await _tell_every_gateway(context)
    return token.value


@operation("tokens.list", scope="deploy")
async def list_tokens(context: OperationContext) -> list[dict[str, Any]]:
    return [
        {"name": token.name, "scope": token.scope, **dataclass_codec.dump(token.limits)}
        for token in sorted(_tokens(context), key=lambda t: t.name)
    ]


@operation("tokens.revoke", scope="deploy", unrepeatable=True, audited="name")
async def revoke_token(context: OperationContext, name: str) -> None:
    if not any(token.name == name for token in _tokens(context)):
        raise ValueError(f"there is no token named {name!r}; `kt token list` shows them")
    await context.gateway.backend.delete_token(context.namespace, name)
    try:
        await _tell_every_gateway(context)
    except TransientError as error:
        raise TransientError(
            f"the token {name!r} is revoked, but works at a gateway until that has heard of it: {error}"
        ) from None


@operation("shutdown", scope="deploy", audited="if_idle")
async def shutdown(context: OperationContext, if_idle: bool = False) -> bool:
    gateway = context.gateway
    if not context.principal.is_owner:
        raise AuthError("only the owner of a local gateway can stop it", status_code=403)
    if if_idle and gateway.controller.services:
        return False
    services = list(gateway.controller.services.values())
    for removal in [gateway.controller.discard(service, purge=True) for service in services]:
        await removal.wait()
    gateway.stop(stop_replicas=True)
    return True

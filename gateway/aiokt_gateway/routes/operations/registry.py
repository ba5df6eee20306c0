"""The table of operations."""

import inspect
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError, ProtocolError
from aiokt.wire.schema.shards import service_named
from aiokt.wire.signatures import signature_of
from aiokt.wire.version import VERSION
from aiokt_gateway.routes.api_keys.key import forbidden
from aiokt_gateway.routes.operations.auditing import AuditedOperation
from aiokt_gateway.routes.operations.context import OperationContext

F = TypeVar("F", bound=Callable[..., Any])
Scope = Literal["call", "keys", "deploy"]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    scope: Scope
    signature: inspect.Signature
    annotations: dict[str, Any]
    service: Callable[[OperationContext, Arguments], Awaitable[str]] | None
    merge: Callable[[list[Any]], Any] | None
    unrepeatable: bool
    for_api_keys: bool
    audited: tuple[str, ...] | None


OPERATIONS: dict[str, Operation] = {}


def operation(
    name: str,
    *,
    scope: Scope,
    service: Callable[[OperationContext, Arguments], Awaitable[str]] | None = None,
    merge: Callable[[list[Any]], Any] | None = None,
    unrepeatable: bool = False,
    for_api_keys: bool = False,
    audited: str | None = None,
) -> Callable[[F], F]:
    """Register a coroutine or async generator that takes a context and typed arguments.

    It runs at the owner of the service that its argument `name` names, or that `service` finds. Failing
    those, one with a `merge` runs at every owner, for that one's services, and `merge` joins the answers.
    A change of owner waits for an `unrepeatable` coroutine, which its client cannot ask of the next.
    One that is `for_api_keys` may be asked by them too, about their own services, and must show them no more.
    One that is `audited` goes in the audit log, with the arguments that this names, between spaces.
    """

    def register(function: F) -> F:
        signature, hints = signature_of(function), typing.get_type_hints(function)
        shown = None if audited is None else tuple(audited.split())
        OPERATIONS[name] = Operation(
            function, scope, signature, hints, service, merge, unrepeatable, for_api_keys, shown
        )
        return function

    return register


def prepare(context: OperationContext, name: str, arguments: Arguments) -> Callable[[], Any]:
    """Raises unless the caller may ask this. What it gives performs the operation here."""
    found = OPERATIONS.get(name)
    if found is None:
        raise ProtocolError(f"this gateway (aiokt {VERSION}) has no operation {name!r:.60}", status_code=404)
    if (api_key := context.principal.api_key) is not None:
        if not found.for_api_keys:
            raise forbidden(repr(name))
        if (service := service_named(name, arguments)) is not None:
            api_key.check_service(service)
    if found.scope == "deploy" and context.principal.scope != "deploy":
        raise AuthError(
            f"{name!r} needs a token with scope 'deploy'; this one may only call", status_code=403
        )
    if found.scope == "keys" and not context.principal.may_use_keys:
        raise AuthError(
            f"{name!r} needs a token with scope 'deploy', or a service's own; this one may only call",
            status_code=403,
        )
    try:
        found.signature.bind(context, **arguments)
        checked = {
            key: dataclass_codec.load(found.annotations[key], value) for key, value in arguments.items()
        }
    except (TypeError, ValueError) as error:
        raise ProtocolError(f"bad arguments for {name!r}: {error}") from None
    work = partial(found.function, context, **checked)
    if found.audited is None or api_key is not None:  # a customer must not be able to flood that log
        return work
    given = {"name": service_named(name, arguments), **checked}
    shown = {key: given[key] for key in found.audited if given.get(key) is not None}
    audited = AuditedOperation(context, name, shown, work)
    return audited.stream if inspect.isasyncgenfunction(found.function) else audited.answer

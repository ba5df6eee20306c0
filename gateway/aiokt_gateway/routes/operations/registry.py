"""The table of operations. The channel and the HTTP API both go through `perform`."""

import asyncio
import inspect
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError, ProtocolError
from aiokt.wire.signatures import signature_of
from aiokt.wire.version import VERSION
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.objects.base import Blobs

F = TypeVar("F", bound=Callable[..., Any])
Scope = Literal["call", "deploy"]


@dataclass(frozen=True)
class OperationContext:
    gateway: GatewayState
    principal: Principal
    namespace: str
    session: str | None = None  # None over HTTP

    @property
    def blobs(self) -> Blobs:
        return self.gateway.objects.blobs(self.namespace)

    def key(self, name: str) -> ServiceKey:
        return ServiceKey(self.namespace, name)

    def service(self, name: str) -> Service:
        return self.gateway.controller.get(self.key(name))

    async def adopted_service(self, name: str) -> Service:
        service = self.service(name)
        await service.adopted()
        return service

    def services(self) -> list[Service]:
        return self.gateway.controller.services_in(self.namespace)


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    scope: Scope
    signature: inspect.Signature
    annotations: dict[str, Any]
    unrepeatable: bool


OPERATIONS: dict[str, Operation] = {}


def operation(name: str, *, scope: Scope, unrepeatable: bool = False) -> Callable[[F], F]:
    """Register a coroutine or async generator that takes a Context and typed arguments.

    A stopping gateway waits for an `unrepeatable` coroutine, which its client cannot ask of the next.
    """

    def register(function: F) -> F:
        OPERATIONS[name] = Operation(
            function, scope, signature_of(function), typing.get_type_hints(function), unrepeatable
        )
        return function

    return register


def perform(context: OperationContext, name: str, arguments: dict[str, Any]) -> Any:
    found = OPERATIONS.get(name)
    if found is None:
        raise ProtocolError(f"this gateway (aiokt {VERSION}) has no operation {name!r:.60}", status_code=404)
    if found.scope == "deploy" and context.principal.scope != "deploy":
        raise AuthError(
            f"{name!r} needs a token with scope 'deploy'; this one may only call", status_code=403
        )
    try:
        found.signature.bind(context, **arguments)
        checked = {
            key: dataclass_codec.load(found.annotations[key], value) for key, value in arguments.items()
        }
    except (TypeError, ValueError) as error:
        raise ProtocolError(f"bad arguments for {name!r}: {error}") from None
    work = found.function(context, **checked)
    return _delaying_a_stop(context.gateway, work) if found.unrepeatable else work


async def _delaying_a_stop(gateway: GatewayState, work: Awaitable[Any]) -> Any:
    gateway.unrepeatable.add(ended := asyncio.Event())
    try:
        return await work
    finally:
        gateway.unrepeatable.remove(ended)
        ended.set()

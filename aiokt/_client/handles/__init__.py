"""What `kt.fn`, `kt.cls`, `kt.asgi`, `kt.app` and `kt.pool` give.

The kinds are imported together, so that a result that holds a handle imports nothing on the loop.
"""

from typing import Any

from aiokt._client.client import AsyncClient
from aiokt._client.handles.app import App
from aiokt._client.handles.cls import Cls, Method
from aiokt._client.handles.fn import Fn
from aiokt._client.handles.handle import NO_OPTIONS, Handle, Prefixes, prefixes_of
from aiokt._client.handles.pool import Pool
from aiokt._client.options import CallOptions
from aiokt._client.service import ServiceRef
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.status import Interface, ServiceInfo

_BY_KIND: dict[str, type[Handle[Any]]] = {"fn": Fn, "cls": Cls, "pool": Pool}


def handle_on(
    service: ServiceRef, awaitable: bool, options: CallOptions = NO_OPTIONS, method: str = ""
) -> Handle[Any]:
    """Of the class that suits the service's kind."""
    suited: type[Handle[Any]] = Method if method else _BY_KIND.get(service.kind, App)
    return suited._of(service, awaitable, options, method)


def from_state(state: dict[str, Any]) -> Handle[Any]:
    service = ServiceRef(state["kind"], given_name=state["name"], namespace=state["namespace"])
    if "info" in state:
        service.info, service.exact = dataclass_codec.load(ServiceInfo, state["info"], strict=False), True
    else:
        service.names = dataclass_codec.load(list[str], state["names"])
        service.expected = dataclass_codec.load(Interface, state["interface"], strict=False)
    return handle_on(service, bool(state["async"]), CallOptions.load(state["options"]), str(state["method"]))


async def find(
    name: str, namespace: str | None = None, reload_prefixes: Prefixes = (), client: AsyncClient | None = None
) -> Any:
    """An awaitable handle on the service, of whichever kind that is."""
    service = ServiceRef("", None, name, namespace, prefixes_of(reload_prefixes), client=client)
    service.kind = (await service.resolve()).kind
    return handle_on(service, True)

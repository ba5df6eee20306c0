"""What a command is aimed at: its gateway, and the service or replica that a word stands for."""

from typing import TYPE_CHECKING

from aiokt._config import config
from aiokt.wire.errors import ServiceHealthError, ServiceNotFound

if TYPE_CHECKING:
    from aiokt._client.client import AsyncClient
    from aiokt.wire.schema.status import ServiceStatus

_COMPLETION_SECONDS = 3


def client() -> "AsyncClient":
    from aiokt._client.client import default_client

    return default_client()


async def own_service(name: str, *, exact: bool = False) -> "ServiceStatus":
    """A change never falls through to another user's or another branch's service."""
    from aiokt._declared.document import suggestion
    from aiokt._names import own_names

    existing = {service.name: service for service in await client().services()}
    for candidate in [name] if exact else own_names(name):
        if candidate in existing:
            return existing[candidate]
    raise ServiceNotFound(f"{config.namespace} has no service named {name!r}{suggestion(name, existing)}")


def choose_replica(service: "ServiceStatus", given: str | None) -> str:
    """By its name or by its place in `kt status`. With neither, the first that is ready."""
    if not (names := [replica.name for replica in service.replicas]):
        raise ServiceHealthError(f"{service.name} has no replica just now. A call or `kt scale` starts one.")
    if given is None:
        return min(service.replicas, key=lambda replica: replica.state != "ready").name
    if given.isdecimal() and int(given) < len(names):
        return names[int(given)]
    if given not in names:
        raise ValueError(f"{service.name} has no replica {given!r}. It has {', '.join(names)}.")
    return given


def service_names(incomplete: str) -> list[str]:
    """For the shell's completion, which is no reason to start a local gateway."""
    import asyncio

    from aiokt._blocking import run
    from aiokt._client.connection.local import gateway_status

    try:
        if config.backend == "local" and not config.api_url and not gateway_status(config.home):
            return []
        services = run(asyncio.wait_for(client().services(), _COMPLETION_SECONDS))
    except Exception:  # The shell has nowhere to show an error.
        return []
    return [service.name for service in services if service.name.startswith(incomplete)]

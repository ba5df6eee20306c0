"""What lives as long as a client is held by a lease, which the client renews until it closes or exits.

That is done on the background loop, so a lease outlasts the user's loops, and any that is blocked.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import secrets

from aiokt import _blocking
from aiokt._client.connection.locators import is_not_running
from aiokt._client.connection.repeating import SessionSource
from aiokt._client.data.access import DataAccess
from aiokt.wire.errors import Error

_RENEW_EVERY = 30.0  # after a pause of any length, a gateway waits twice this before it collects
_RELEASE_TIMEOUT = 3.0  # what is not released expires


class Lease:
    def __init__(self, client: SessionSource, namespace: str) -> None:
        self.owner = secrets.token_hex(16)
        self.client = client
        self.namespace = namespace
        loop = _blocking.background_loop()
        self._renewing = contextvars.Context().run(asyncio.run_coroutine_threadsafe, self._renew(), loop)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            await self._tell("data.renew", _RENEW_EVERY, owner=self.owner)

    async def release(self) -> None:
        self._renewing.cancel()
        await self._tell("data.release", _RELEASE_TIMEOUT, owner=self.owner)

    async def _tell(self, operation: str, timeout: float, **arguments: str) -> None:
        """It never starts a local gateway."""
        with contextlib.suppress(Error, OSError, ValueError):
            async with asyncio.timeout(timeout):
                if not await is_not_running(self.client._locator):
                    await DataAccess(self.namespace, self.client).gateway(operation, arguments)


_leases: dict[tuple[SessionSource, str], Lease] = {}
os.register_at_fork(after_in_child=_leases.clear)


def owner_for(client: SessionSource, namespace: str) -> str:
    if (lease := _leases.get((client, namespace))) is None:
        lease = _leases.setdefault((client, namespace), Lease(client, namespace))
        atexit.unregister(_release_all)
        atexit.register(_release_all)  # anew, so that it runs before the sessions end
    return lease.owner


async def delete_early(owner: str, id: str) -> None:
    """Of an object that is no longer needed. It goes with its lease at the latest, and may have already."""
    for lease in [lease for lease in list(_leases.values()) if lease.owner == owner]:
        await lease._tell("data.delete", _RENEW_EVERY, id=id)


def client_of(owner_tag: object) -> SessionSource | None:
    leases = list(_leases.values()) if isinstance(owner_tag, str) else []
    return next((lease.client for lease in leases if lease.owner.startswith(str(owner_tag))), None)


async def release(client: SessionSource) -> None:
    await asyncio.gather(*(_leases.pop(key).release() for key in list(_leases) if key[0] is client))


def _release_all() -> None:
    for client in {client for client, _ in _leases}:
        _blocking.run(release(client))

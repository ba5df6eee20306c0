"""Hosts a service's web app in a worker: an ASGI app directly, or a command behind a hop to its port."""

import contextlib
from collections.abc import AsyncIterator
from typing import cast

from aiokt.wire.calls.web import App
from aiokt.wire.errors import StartupError
from aiokt.wire.schema.spec import Target
from aiokt_pod.worker.web.lifespan import lifespan
from aiokt_pod.worker.web.prefix import with_root_below_prefix
from aiokt_pod.worker.web.site import AsgiHost


@contextlib.asynccontextmanager
async def hosting(target: Target, app: object | None) -> AsyncIterator[AsgiHost]:
    """Entered once the app is ready for requests. Leaving lets those that still run end first."""
    if target.kind == "app":
        from aiokt_pod.worker.web.command import running

        async with running(target) as command:
            yield command
        return
    if not callable(app):
        raise StartupError(f"{target.name} is a {type(app).__name__}, not an ASGI app")
    async with lifespan(cast(App, app)) as state:
        site = AsgiHost(with_root_below_prefix(cast(App, app)), state)
        yield site
        await site.drain()

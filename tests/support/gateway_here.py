"""A local gateway that runs in the test's process."""

import contextlib

from aiokt_gateway.backends.local import occupy
from aiokt_gateway.gateway import Gateway
from aiokt_gateway.settings import GatewaySettings
from support.gateway_tasks import owned_tasks


@contextlib.asynccontextmanager
async def gateway_here(home, shared=None):
    settings = GatewaySettings(home.data, shared)
    async with owned_tasks() as tasks:
        with occupy(home, settings, tasks, "127.0.0.1", None) as (backend, _):
            gateway = Gateway(settings, backend, tasks)
            gateway.state.stop_replicas = True
            async with gateway.running():
                yield gateway

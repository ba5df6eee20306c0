"""Runs a gateway under uvicorn until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import anyio
import uvicorn
from starlette.types import ASGIApp

from aiokt.wire.version import VERSION
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.gateway import Gateway
from aiokt_gateway.http.app import create_app
from aiokt_gateway.http.shortcut import ShortcutProtocol
from aiokt_gateway.http.upgrades import Upgrade
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks, task_group

logger = logging.getLogger(__name__)

_LAST_REPLIES = 2.0
_KEEP_ALIVE = 75  # longer than any client's, so that the client is the one to close


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would close connections at once; we drain first.
        yield


async def serve(
    settings: GatewaySettings,
    backend: Backend,
    tasks: Tasks,
    listeners: list[socket.socket],
    on_ready: Callable[[], None],
) -> None:
    """After SIGTERM the replicas stay, for the next gateway to adopt. Ctrl-C stops local ones too."""
    gateway = Gateway(settings, backend, tasks)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: gateway.state.stop(stop_replicas=False))
    loop.add_signal_handler(signal.SIGINT, lambda: gateway.state.stop(stop_replicas=True))
    app = create_app(gateway.state)
    servers = [_Server(_configuration(gateway, app, each.getsockname()[1])) for each in listeners]

    def close_connections() -> None:
        for server in servers:
            server.config.encoded_headers.append((b"connection", b"close"))

    def stop_listening() -> None:
        for server in servers:
            server.should_exit = True

    async with task_group() as group:
        closed = asyncio.Event()

        async def listen() -> None:
            async with anyio.create_task_group() as serving:
                for server, listener in zip(servers, listeners, strict=True):
                    serving.start_soon(server.serve, [listener])
            closed.set()

        async with gateway.running():
            group.start_soon(listen)
            port = listeners[0].getsockname()[1]
            logger.info("aiokt %s gateway, %s backend, port %d", VERSION, backend.name, port)
            on_ready()
            await _until_stopped(gateway)
            await gateway.drain(close_connections, stop_listening)
        with anyio.move_on_after(_LAST_REPLIES):
            await closed.wait()


def _configuration(gateway: Gateway, app: ASGIApp, port: int) -> uvicorn.Config:
    # On the other port a path names no service, and no certificate could name every host.
    is_main = port != gateway.settings.names_port
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=ShortcutProtocol,
        ws=cast(type[asyncio.Protocol], partial(Upgrade, gateway)),
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        ssl_certfile=gateway.settings.tls_cert if is_main else None,
        ssl_keyfile=gateway.settings.tls_key if is_main else None,
    )


async def _until_stopped(gateway: Gateway) -> None:
    limit, was_idle = gateway.settings.idle_exit, False
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if limit is None else max(limit / 2, 0.1)):
                await gateway.state.stop_requested.wait()
                return
        idle = not gateway.controller.services and not gateway.clients.session_server.sessions
        if idle and was_idle:
            logger.info("stopping, with no service and no client")
            return
        was_idle = idle

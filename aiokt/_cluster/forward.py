"""Give a port of a pod a local address. Each connection is a byte-exact tunnel through the API server."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import anyio
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from aiokt._cluster.api import ClusterApi, Refused, path_to
from aiokt._cluster.lookups import lacking_right, not_installed
from aiokt._cluster.manifests import GATEWAY_SELECTOR
from aiokt._cluster.rollout import is_ready, is_stopping
from aiokt._tasks import task_group
from aiokt.wire.errors import Error, GatewayUnavailable
from aiokt.wire.schema.cluster import GATEWAY_PORT

_DATA = b"\0"  # the first byte of a message names its stream; the other stream is for errors
_CHUNK = 2**16


class ForwardTarget(NamedTuple):
    namespace: str
    pod: str
    port: int
    tls: bool = False  # the tunnel's own end speaks it, so that the local address is plain


def gateway_destination(api: ClusterApi, namespace: str) -> ForwardTarget:
    try:
        pods = api.items("Pod", namespace, labelSelector=GATEWAY_SELECTOR)
    except Refused:
        raise lacking_right(f"list the pods in {namespace!r}", namespace) from None
    if not pods:
        raise not_installed(api, namespace)
    pods.sort(key=is_stopping)
    if (pod := next(filter(is_ready, pods), None)) is None:
        raise GatewayUnavailable("the gateway's pod is not ready. `kt check` says why.")
    tls = pod["spec"]["containers"][0]["ports"][0]["name"] == "https"
    return ForwardTarget(namespace, pod["metadata"]["name"], GATEWAY_PORT, tls)


async def forward(
    api: ClusterApi,
    find: Callable[[], ForwardTarget],
    port: int,
    on_listening: Callable[[int], None],
    on_error: Callable[[object], None],
) -> None:
    """Serve on loopback until cancelled. `find` is asked for each connection, since pods are replaced."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            destination = await asyncio.to_thread(find)
            async with _tunnel(api, destination) as (far_reader, far_writer), task_group() as group:
                # The tunnel cannot pass on a half close, so either end finishes both.
                group.start_soon(_copy, reader, far_writer)
                await _copy(far_reader, writer)
                group.cancel_scope.cancel()
        except (Error, OSError, WebSocketException) as error:
            on_error(error)
        finally:
            writer.close()

    await asyncio.to_thread(find)
    async with task_group() as connections:

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            """A coroutine, since anyio may refuse to start a task from a callback."""
            connections.start_soon(serve, reader, writer)

        try:
            server = await asyncio.start_server(accept, "127.0.0.1", port)
        except OSError as error:
            failure = error
        else:
            with contextlib.closing(server):
                on_listening(server.sockets[0].getsockname()[1])
                await anyio.sleep_forever()
    raise ValueError(f"cannot listen on port {port} ({failure.strerror}). Choose another with --port.")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()


@contextlib.asynccontextmanager
async def _tunnel(
    api: ClusterApi, to: ForwardTarget
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    path = f"{path_to('Pod', to.namespace, to.pod)}/portforward?ports={to.port}"
    url, options = await asyncio.to_thread(api.websocket, path)
    try:
        websocket = await connect(url, **options)
    except InvalidStatus as error:
        if error.response.status_code == 403:
            raise lacking_right(f"forward the ports of pods in {to.namespace!r}", to.namespace) from None
        raise
    near, far = socket.socketpair()  # asyncio speaks TLS only over a socket
    with near, far:
        async with websocket, task_group() as group:
            far_reader, far_writer = await asyncio.open_connection(sock=far)
            group.start_soon(_send, far_reader, websocket)
            group.start_soon(_receive, websocket, far_writer)
            secure = {"ssl": _unverified(), "server_hostname": ""} if to.tls else {}
            reader, writer = await asyncio.open_connection(sock=near, **secure)  # type: ignore[arg-type]
            with contextlib.closing(writer):
                yield reader, writer


def _unverified() -> ssl.SSLContext:
    """The API server has already vouched for the pod."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


async def _send(reader: asyncio.StreamReader, websocket: ClientConnection) -> None:
    with contextlib.suppress(ConnectionError, WebSocketException):
        while data := await reader.read(_CHUNK):
            await websocket.send(_DATA + data)
    await websocket.close()


async def _receive(websocket: ClientConnection, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, WebSocketException):
        for _ in range(2):  # each stream opens with the port's number
            await websocket.recv()
        while True:
            message = await websocket.recv(decode=False)
            if message[:1] != _DATA:
                raise Error(message[1:].decode(errors="replace"))
            writer.write(message[1:])
            await writer.drain()

"""Carries an ASGI WebSocket to the server on a port."""

import contextlib
from collections.abc import Iterable

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from aiokt.wire.calls import web
from aiokt.wire.calls.web import Headers, Receive, Scope, Send
from aiokt.wire.errors import Error
from aiokt_pod.worker.background import beside
from aiokt_pod.worker.web.connections import ConnectionPool

_MESSAGE_LIMIT = 16 * 1024 * 1024
_HANDSHAKE = frozenset({b"host", b"sec-websocket-protocol", b"sec-websocket-accept", b"content-length"})
_NO_STATUS, _LOST = 1005, 1006  # these say what happened, and may not be sent


class _Dial(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # a redirect is for the client to follow


async def carry(pool: ConnectionPool, target: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    try:
        server = await _dial(pool, target, scope)
    except InvalidStatus as refusal:
        response = refusal.response
        headers = _encoded(response.headers.raw_items())
        await send(
            {"type": "websocket.http.response.start", "status": response.status_code, "headers": headers}
        )
        await send({"type": "websocket.http.response.body", "body": response.body or b""})
        return
    except (OSError, ValueError, WebSocketException) as error:
        raise Error(f"the app did not open the WebSocket: {error}", status_code=502) from None

    assert server.response is not None
    headers = _encoded(server.response.headers.raw_items())
    try:
        async with beside(_to_server(receive, server)):
            await send({"type": "websocket.accept", "subprotocol": server.subprotocol, "headers": headers})
            with contextlib.suppress(ConnectionClosed, ConnectionResetError):
                async for item in server:
                    await send(web.socket_message("websocket.send", item))
            code = {_NO_STATUS: 1000, _LOST: 1011, None: 1011}.get(server.close_code, server.close_code)
            await send({"type": "websocket.close", "code": code, "reason": server.close_reason})
    finally:
        server.transport.close()


async def _dial(pool: ConnectionPool, target: bytes, scope: Scope) -> ClientConnection:
    host = web.header(scope["headers"], b"host") or b"localhost"
    headers = web.end_to_end(scope["headers"], _HANDSHAKE)
    return await _Dial(
        (b"ws://" + host + target).decode("latin-1"),
        host=pool.host,
        port=pool.port,
        proxy=None,
        subprotocols=scope["subprotocols"] or None,
        additional_headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers],
        user_agent_header=None,
        compression=None,
        open_timeout=None,  # the client decides how long to wait
        ping_interval=None,
        max_size=_MESSAGE_LIMIT,
    )


async def _to_server(receive: Receive, server: ClientConnection) -> None:
    with contextlib.suppress(ConnectionClosed):
        while (message := await receive())["type"] == "websocket.receive":
            await server.send(web.socket_item(message))
        code: int = message["code"]
        await server.close({_NO_STATUS: 1000, _LOST: 1001}.get(code, code), message["reason"])


def _encoded(headers: Iterable[tuple[str, str]]) -> Headers:
    raw = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in headers]
    return web.end_to_end(raw, _HANDSHAKE)

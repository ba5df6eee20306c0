"""Answer a WebSocket handshake, and carry on as a Link."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import cast

from websockets.exceptions import SecurityError
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from aiokt.wire.transport.link import GREETING_LIMIT, Link

_TIMEOUT = 10.0


class Handshake(asyncio.Protocol):
    """Reads one HTTP request and sends what `respond` gives. If that is a 101, calls `on_link`.

    `respond` gets the library's protocol too, for its `accept(request)` and `reject(status, text)`.
    """

    def __init__(
        self,
        respond: Callable[[ServerProtocol, Request], Response],
        on_link: Callable[[Link, Request, Response], None],
    ) -> None:
        self._respond = respond
        self._on_link = on_link
        self._server = ServerProtocol()
        self._size = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_TIMEOUT, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        self._server.receive_data(data)
        request = next((e for e in self._server.events_received() if isinstance(e, Request)), None)
        if request is None:
            if self._server.handshake_exc is not None or self._size > GREETING_LIMIT:
                self._refuse()
            return
        response = self._respond(self._server, request)
        self._transport.write(response.serialize())
        if response.status_code != 101:
            self._transport.close()
            return
        self._timer.cancel()
        _probe_when_idle(self._transport.get_extra_info("socket"))
        link = Link()
        link.connection_made(self._transport)
        self._transport.set_protocol(link)
        self._on_link(link, request, response)

    def _refuse(self) -> None:
        error = self._server.handshake_exc
        if error is None or any(isinstance(each, SecurityError) for each in (error, error.__cause__)):
            response = self._server.reject(431, "The request's address or headers are too long.\n")
        else:
            response = self._server.reject(400, "Expected a GET request with no body.\n")
        self._transport.write(response.serialize())
        self._transport.close()


def _probe_when_idle(connection: socket.socket) -> None:
    # The peer's kernel answers these even while its program is busy or paused in a debugger.
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in ("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

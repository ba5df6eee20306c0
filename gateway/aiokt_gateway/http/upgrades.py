"""Where a WebSocket goes: to the channel, to a web app, or byte for byte to the gateway that owns it."""

import asyncio
from collections.abc import Callable
from typing import Any, cast
from urllib.parse import unquote

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from aiokt.wire.errors import Error, GatewayUnavailable
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.schema.shards import SHARD_HEADER
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.dial import CHANNEL_PATH
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.gateway import Gateway
from aiokt_gateway.ownership.base import Owner
from aiokt_gateway.ownership.peers import PEER_HEADER, PeerConnection
from aiokt_gateway.routes.relayed import RELAYED, RequestSource
from aiokt_gateway.routes.services import service_for
from aiokt_gateway.service_key import ServiceKey

_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
_LAST_BYTES = 30.0  # for a side that does not read what the other sent before it closed


class _Side(asyncio.Protocol):
    """Of a tunnel. It reads only as fast as the other side takes."""

    transport: asyncio.Transport
    other: asyncio.Transport | None = None

    def data_received(self, data: bytes) -> None:
        if self.other is not None and not self.other.is_closing():
            self.other.write(data)

    def pause_writing(self) -> None:
        if self.other is not None and not self.other.is_closing():
            self.other.pause_reading()

    def resume_writing(self) -> None:
        if self.other is not None and not self.other.is_closing():
            self.other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.other is not None and not self.other.is_closing():
            self.other.close()
            if self.other.get_write_buffer_size():
                asyncio.get_running_loop().call_later(_LAST_BYTES, self.other.abort)


class _OwnerSide(_Side, PeerConnection):
    pass


class Upgrade(_Side):
    """For uvicorn's `ws` setting. The channel bypasses ASGI, and its queue and task per message."""

    def __init__(self, gateway: Gateway, **uvicorn_arguments: Any) -> None:
        self._gateway = gateway
        self._arguments = uvicorn_arguments
        self._stop_looking: Callable[[], None] = ignore

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_looking()
        self._gateway.state.relayed.discard(self)

    def data_received(self, data: bytes) -> None:
        if self.other is not None:
            super().data_received(data)
        elif self._stop_looking is ignore:
            self._begin(data)

    def _begin(self, head: bytes) -> None:
        """uvicorn gives the whole head at once, with its names in lower case."""
        line, *fields = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
        headers = [(name, value) for name, _, value in (field.partition(b": ") for field in fields)]
        named = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
        path = unquote(line.split(b" ")[1].partition(b"?")[0].decode("latin-1"))
        state = self._gateway.state
        peer, own = (self.transport.get_extra_info(end) for end in ("peername", "sockname"))
        try:
            source = state.arrivals.source_of(headers, path, peer and peer[:2], own and own[1])
        except Error:
            self._serve("", head)  # which refuses it in the usual form
            return
        key = service_for(source, path)
        if source.route is not None:
            path = ""  # it is the service's, whatever it looks like
        if path == CHANNEL_PATH and PEER_HEADER in named and state.ownership.peers:
            self._become(state.ownership.peers.answer(named[PEER_HEADER]), head)
            return
        number = self._shard_for(path, key, named.get(SHARD_HEADER, ""))
        if number is None or state.ownership.peers is None or state.ownership.held(number):
            self._serve(path, head)
            return
        if path != CHANNEL_PATH:  # a session only needs another connection, but an app's would be lost
            state.relayed.add(self)
        self.transport.pause_reading()
        unrelayed = b"".join(
            each + b"\r\n" for each in (line, *fields) if not each.startswith(RELAYED + b":")
        )
        look = state.tasks.start("a tunnel", lambda: self._find_owner(number, path, head, unrelayed, source))
        self._stop_looking = look.cancel

    def _shard_for(self, path: str, key: ServiceKey | None, asked: str) -> int | None:
        controller = self._gateway.controller
        if path == CHANNEL_PATH:
            return int(asked) % controller.shard_count if asked.isdecimal() and len(asked) < 9 else 0
        return None if key is None else controller.shard_number(key)

    async def _find_owner(
        self, number: int, path: str, head: bytes, unrelayed: bytes, source: RequestSource
    ) -> None:
        async def connect(owner: Owner) -> None:
            far = await owner.peer.connect(_OwnerSide)
            far.other, self.other = self.transport, far.transport
            far.transport.write(unrelayed + source.header_for(owner) + b"\r\n")

        try:
            place = await self._gateway.ownership.reach(number, connect, source.epoch)
        except GatewayUnavailable as error:
            self.transport.write(_UNAVAILABLE % (len(body := str(error).encode()), body))
            self.transport.close()
            return
        if self.transport.is_closing():
            super().connection_lost(None)
            return
        self.transport.resume_reading()
        if isinstance(place, Shard):
            self._gateway.state.relayed.discard(self)
            self._serve(path, head)

    def _serve(self, path: str, head: bytes) -> None:
        if path == CHANNEL_PATH:
            enter = self._gateway.clients.session_server.enter
            self._become(
                Handshake(lambda server, request: server.accept(request), lambda link, *_: enter(link)), head
            )
        else:
            self._become(WebSocketsSansIOProtocol(**self._arguments), head)

    def _become(self, protocol: asyncio.Protocol, head: bytes) -> None:
        protocol.connection_made(self.transport)
        self.transport.set_protocol(protocol)
        protocol.data_received(head)

"""HTTP/1.1 connections to a port on this machine, kept for reuse."""

import asyncio
import time
from collections import deque

import h11

_READ_SIZE = 64 * 1024
# Shorter than any common server's keep-alive, since a request on a closing connection cannot be repeated.
_IDLE_SECONDS = 1.0


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)
        self.idle_since = 0.0

    async def send(self, *events: h11.Event) -> None:
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        await self._writer.drain()

    async def response(self) -> h11.Response:
        while not isinstance(event := await self._next_event(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionError("the connection closed with no response")
        return event

    async def read(self) -> tuple[bytes, bool]:
        """The body as far as it has arrived, and whether more is to come."""
        pieces = []
        event: object = await self._next_event()
        while isinstance(event, h11.Data):
            pieces.append(event.data)
            event = self._http.next_event()
        return b"".join(pieces), event is h11.NEED_DATA

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_READ_SIZE))
        return event

    def recycle(self) -> bool:
        """Get ready for another request, if this one has ended cleanly."""
        if not self._http.our_state is self._http.their_state is h11.DONE or self._http.trailing_data[0]:
            return False
        self._http.start_next_cycle()
        self.idle_since = time.monotonic()
        return True

    @property
    def fresh(self) -> bool:
        closed = self._reader.at_eof() or self._writer.is_closing()
        return not closed and time.monotonic() - self.idle_since < _IDLE_SECONDS

    def close(self) -> None:
        self._writer.transport.abort()


class ConnectionPool:
    """It holds at most as many connections as the worker runs calls."""

    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.port = port
        self._idle: deque[Connection] = deque()
        self._sweeper: asyncio.TimerHandle | None = None

    async def take(self) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if connection.fresh:
                return connection
            connection.close()
        return await self.connect()

    async def connect(self) -> Connection:
        return Connection(*await asyncio.open_connection(self.host, self.port))

    def give_back(self, connection: Connection) -> None:
        if connection.recycle():
            self._idle.append(connection)
            if self._sweeper is None:
                self._sweep()
        else:
            connection.close()

    def _sweep(self) -> None:
        """Close idle connections in time: a server with one thread serves no one else meanwhile."""
        while self._idle and not self._idle[0].fresh:
            self._idle.popleft().close()
        loop = asyncio.get_running_loop()
        self._sweeper = loop.call_later(_IDLE_SECONDS, self._sweep) if self._idle else None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

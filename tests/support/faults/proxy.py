"""A proxy on loopback that also stalls, delays and silences connections, and a client behind it."""

import asyncio
import contextlib
import dataclasses
import re
from urllib.parse import urlsplit

import aiokt as kt
from support.cutter import Cutter

_OVERLAP = 256  # a pattern may span two reads


class _Loss:
    """One direction of one connection, which carries nothing more once a pattern has shown."""

    def __init__(self, pattern, passes):
        self.pattern, self.passes = re.compile(pattern), passes
        self.begun = asyncio.Event()
        self._writer = None
        self._tails = {}

    def filter(self, writer, data):
        if writer is self._writer:
            self.begun.set()
            return b""
        tail = self._tails.get(writer, b"")
        self._tails[writer] = (tail + data)[-_OVERLAP:]
        if self._writer is not None or not (found := self.pattern.search(tail + data)):
            return data
        self._writer = writer
        if self.passes:
            return data
        self.begun.set()
        return data[: max(found.start() - len(tail), 0)]


class Proxy(Cutter):
    def __init__(self, port=None, address="127.0.0.1"):
        super().__init__(port, address=address)
        self.host = address
        self._losses = {}  # by direction
        self.delay = 0.0
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._silenced = set()

    @contextlib.contextmanager
    def stalled(self):
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextlib.contextmanager
    def delayed(self, seconds):
        self.delay = seconds
        try:
            yield
        finally:
            self.delay = 0.0

    def silence(self):
        """The present connections swallow everything from now on, even a close. New ones work."""
        self._silenced |= self._writers

    def lose(self, direction, pattern, *, passes=False):
        """Swallow what goes "up" or "down" a connection from `pattern` on, or after it if it `passes`.

        Gives an event that is set once something has been swallowed. Later connections work.
        """
        self._losses[direction] = loss = _Loss(pattern, passes)
        return loss.begun

    async def _serve(self, reader, writer):
        self.connections += 1
        self._tasks.add(task := asyncio.current_task())
        ends = {writer}
        self._writers |= ends
        try:
            with contextlib.suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(self.host, self.upstream)
                ends.add(far_writer)
                self._writers |= ends
                await asyncio.gather(
                    self._pass(reader, far_writer, "up"), self._pass(far_reader, writer, "down")
                )
        finally:
            for end in ends:
                end.transport.abort()
            self._writers -= ends
            self._tasks.discard(task)

    async def _pass(self, reader, writer, direction):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**18):
                await self._flowing.wait()
                await asyncio.sleep(self.delay)
                if direction in self._losses:
                    data = self._losses[direction].filter(writer, data)
                if writer not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.transport.abort()


class _Detour:
    def __init__(self, locator, proxy):
        self._locator, self._proxy = locator, proxy

    async def locate(self, namespace, *, failed=None, resuming=False):
        address = await self._locator.locate(namespace, failed=failed, resuming=resuming)
        url = urlsplit(address.url)
        self._proxy.host, self._proxy.upstream = url.hostname, url.port or 443
        options = {**address.socket_options, "host": "127.0.0.1", "port": self._proxy.port}
        return dataclasses.replace(address, proxy=False, socket_options=options)


def client_behind(proxy):
    """A client of the configured gateway, local or on a cluster."""
    client = kt.AsyncClient()
    client._locator = _Detour(client._locator, proxy)
    return client

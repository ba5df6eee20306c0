"""The other gateways: whether each answers, and connections to it.

Pod addresses are reused, and what is relayed holds users' tokens. So nothing goes to a gateway unless a link
on which it has proved itself is open, and that link also tells at once when its process ends.
"""

import asyncio
import hmac
import secrets
import ssl
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar, cast
from urllib.parse import urlsplit

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from aiokt.wire.codecs import plain
from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.transport.accept import Handshake
from aiokt.wire.transport.dial import Rejected, dial
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import proof
from aiokt_gateway.store.leases import Member
from aiokt_gateway.tasks import Tasks

PEER_HEADER = "x-aiokt-peer"  # "<challenge> <proof>" in a request, and a proof in its answer
_BEAT = 1.0
_SILENT_BEATS = 2
_DIAL_TIMEOUT = 2.0
_LAST_DIAL_TIMEOUT = 0.5  # for one that has closed its link: a deleted pod's address does not even refuse
_PAUSE = 0.2
_LAST_BYTES = 2.0  # how long what a gateway has sent before it left has to arrive
_UNREAD_LIMIT = 1024**2  # a gateway that is this far behind with our news has frozen
_BEAT_OF_A_LISTENER = b"+"  # an earlier gateway sends another, and would take news for epochs


class NewsReader(Protocol):
    """News is what gateways tell each other with no answer, and can do without."""

    def hear(self, news: dict[str, Any]) -> None: ...

    def summary(self) -> dict[str, Any]:
        """For a gateway that begins to listen."""


class PeerConnection(asyncio.Protocol):
    """It is cut when its gateway is given up for lost."""

    transport: asyncio.Transport

    def __init__(self, peer: "Peer") -> None:
        self.peer = peer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.peer.connections.discard(self)


C = TypeVar("C", bound=PeerConnection)


class Peer:
    def __init__(self, member: Member, group: "PeerGroup") -> None:
        self.member = member
        self.group = group
        self.is_reachable = self.has_ended = False
        self.epochs: list[int] = []  # of the shards, as it last read them
        self.connections: set[PeerConnection] = set()

    async def connect(self, make: Callable[["Peer"], C]) -> C:
        place, loop = urlsplit(f"//{self.member.address}"), asyncio.get_running_loop()
        async with asyncio.timeout(_DIAL_TIMEOUT):
            _, connection = await loop.create_connection(
                lambda: make(self), place.hostname or "", place.port or 0, **self.group.tls_options
            )
        if not self.is_reachable:
            connection.transport.abort()
            raise ConnectionAbortedError(f"{self.member.name} has stopped answering")
        return connection

    def cut(self) -> None:
        for connection in list(self.connections):
            connection.transport.abort()

    async def watch(self, on_change: Callable[[], None]) -> None:
        hung_up = False
        try:
            while True:
                try:
                    link = await self._dial(_LAST_DIAL_TIMEOUT if hung_up else _DIAL_TIMEOUT)
                except OSError as error:
                    if (
                        hung_up or isinstance(error, ConnectionRefusedError | Rejected)
                    ) and not self.has_ended:
                        self.has_ended = True
                        on_change()
                    await asyncio.sleep(_PAUSE)
                    continue
                self.is_reachable, self.has_ended = True, False
                on_change()
                link.deliver_to(partial(self._hear, on_change))
                hung_up = await _until_silent(link)
                self.is_reachable = False
                on_change()
        finally:
            self.is_reachable = False

    def _hear(self, on_change: Callable[[], None], message: Buffer) -> None:
        if isinstance(heard := plain.unpack(bytes(message)), dict):
            self.group.reader.hear(heard)
        elif heard != self.epochs:
            self.epochs = heard
            on_change()

    async def _dial(self, timeout: float) -> Link:
        challenge, name = secrets.token_hex(16), self.member.id
        headers = {PEER_HEADER: f"{challenge} {self.group.prove('ask', name, challenge)}"}
        link, answer = await self.group.dial(self.member, headers, timeout)
        if not _is_same(answer.get(PEER_HEADER, ""), self.group.prove("answer", name, challenge)):
            link.abort()
            raise ConnectionRefusedError(f"something else has the address of {self.member.name}")
        return link


async def _until_silent(link: Link) -> bool:
    """Says whether it was the far end that closed it."""
    silent = 0
    try:
        while silent < _SILENT_BEATS:
            link.heard = False
            link.write(_BEAT_OF_A_LISTENER)
            if (await asyncio.wait([link.closed], timeout=_BEAT))[0]:
                return True
            silent = 0 if link.heard else silent + 1
        return False
    finally:
        link.abort()


def _is_same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class PeerGroup:
    def __init__(
        self,
        me: Member,
        secret: str,
        tls: tuple[ssl.SSLContext, str] | None,
        tasks: Tasks,
        on_change: Callable[[], None],
        reader: NewsReader,
    ) -> None:
        """`tls` checks the certificate that all gateways have, which is for the name given with it."""
        self.me = me
        self.reader = reader
        self._listeners: set[Link] = set()
        self.by_id: dict[str, Peer] = {}
        self.tls_options: dict[str, Any] = {"ssl": tls[0], "server_hostname": tls[1]} if tls else {}
        self._secret = secret
        self._epochs = plain.pack([])
        self._relay_key = self.prove("relay", "", "")
        self._tasks = tasks
        self._on_change = on_change
        self._stop_watching: dict[str, Callable[[], None]] = {}

    def follow(self, members: Collection[Member], epochs: list[int]) -> None:
        """The `epochs` are told to whoever watches this gateway, who may be cut off from the database."""
        self._epochs = plain.pack(epochs)
        wanted = {member.id: member for member in members if member.id != self.me.id}
        for name in self.by_id.keys() - wanted.keys():
            self._stop_watching.pop(name)()
            peer = self.by_id.pop(name)
            asyncio.get_running_loop().call_later(_LAST_BYTES if peer.member.leaving else 0, peer.cut)
        for name, member in wanted.items():
            if name not in self.by_id:
                self._add(member)
            self.by_id[name].member = member

    def _add(self, member: Member) -> None:
        peer = self.by_id[member.id] = Peer(member, self)
        watch = self._tasks.keep_running(f"the watch of {member.name}", lambda: peer.watch(self._on_change))
        self._stop_watching[member.id] = watch.cancel

    async def dial(
        self, member: Member, headers: Mapping[str, str], timeout: float
    ) -> tuple[Link, Mapping[str, str]]:
        url = f"{'https' if self.tls_options else 'http'}://{member.address}"
        return await dial(url, headers=headers, timeout=timeout, **self.tls_options)

    def prove(self, role: str, member: str, challenge: str) -> str:
        return proof(self._secret, f"{role}:{member}", challenge)

    def answer(self, question: str) -> Handshake:
        """For another gateway's watch. One that is not asking this gateway gets no proof, and no link."""
        challenge, _, given = question.partition(" ")

        def respond(server: ServerProtocol, request: Request) -> Response:
            if not _is_same(given, self.prove("ask", self.me.id, challenge)):
                return server.reject(403, "This is another gateway.\n")
            response = server.accept(request)
            response.headers[PEER_HEADER] = self.prove("answer", self.me.id, challenge)
            return response

        return Handshake(respond, lambda link, *_: self._be_watched(link))

    def _be_watched(self, link: Link) -> None:
        def on_beat(beat: Buffer) -> None:
            link.write(self._epochs)
            if bytes(beat) == _BEAT_OF_A_LISTENER and link not in self._listeners:
                self._listeners.add(link)
                link.write(plain.pack(self.reader.summary()))

        link.closed.add_done_callback(lambda _: self._listeners.discard(link))
        link.deliver_to(on_beat)

    def tell(self, news: dict[str, Any]) -> None:
        message = plain.pack(news)
        for link in self._listeners:
            if link.transport.get_write_buffer_size() < _UNREAD_LIMIT:
                link.write(message)

    def vouch(self, text: str) -> str:
        """A header's value, which tells another gateway that `text` is a gateway's word."""
        return f"{self._relay_key} {text}"

    def vouched(self, value: str) -> str | None:
        key, _, text = value.partition(" ")
        return text if _is_same(key, self._relay_key) else None

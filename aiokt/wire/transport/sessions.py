"""Sessions: how a channel is opened on a link, watched for silence, and resumed on the next link."""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure, unpack_failure
from aiokt.wire.errors import CallLost, Error, Overloaded, ProtocolError, VersionMismatchError
from aiokt.wire.host.shared_memory import host_identity
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore
from aiokt.wire.transport.link import Link
from aiokt.wire.version import PROTOCOL, VERSION

HEARTBEAT = 3.0
SILENCE_TIMEOUT = 15.0
_QUICK_HEARTBEAT, _QUICK_SILENCE_TIMEOUT = 1.0, 3.0  # where a redial can find another gateway
LINGER = 30.0
CHALLENGE_HEADER = "X-Aiokt-Challenge"
_GREETING_TIMEOUT = 10.0
_STRANGER_LIMIT = 512
_BACKLOG_LIMIT = 1024**3

Greeting = dict[str, Any]


class SessionExpired(Exception):
    """The peer no longer has the session that was to be resumed."""


def proof(credential: str, role: str, challenge: str) -> str:
    """Shows that the gateway or a pod holds a service's credential, without sending it."""
    return hmac.new(credential.encode(), f"{role}:{challenge}".encode(), "sha256").hexdigest()


async def carry(
    channel: Channel,
    link: Link,
    received: int = 0,
    silence_timeout: float | None = SILENCE_TIMEOUT,
    *,
    quick: bool = False,
) -> None:
    """Run `channel` over `link` until that closes, or is silent for `silence_timeout` seconds.

    When cancelled it leaves the link open, so that whoever ends the session can say so.
    """
    try:
        channel.attach(link, received)
    except ProtocolError:
        link.close()
        raise
    link.deliver_to(channel.receive)
    silence, beat = 0.0, _QUICK_HEARTBEAT if quick else HEARTBEAT
    while not (await asyncio.wait([link.closed], timeout=beat))[0]:
        # Counted in beats, not by the clock: a stall of our own loop says nothing of the peer.
        silence = 0.0 if link.heard else silence + beat
        link.heard = False
        channel.acknowledge()
        if channel.backlog > _BACKLOG_LIMIT:
            link.fault = ProtocolError("the peer does not read what it is sent")
        if link.fault or (silence_timeout is not None and silence >= silence_timeout):
            link.abort()
    if channel.carrier is link:
        channel.detach()
    if link.fault is not None:
        raise link.fault


class Dialer:
    """The calling end of a session. After `greet`, `carry` it; when that returns, greet on a new link."""

    def __init__(self) -> None:
        self.caller = Caller()
        self.channel = Channel(self.caller, asyncio.get_running_loop().call_soon)
        self._session: str | None = None
        self._peer_received = 0
        self._quick = False
        self.started_over = False  # whether the last greeting began a session in place of an earlier one

    async def greet(self, link: Link, hello: Greeting) -> Greeting:
        """Raises the peer's refusal, SessionExpired, or OSError if the link fails."""
        resume = {"session": self._session, "received": self.channel.received, "host": host_identity()}
        link.write(plain.pack({"protocol": PROTOCOL, "version": VERSION, **resume, **hello}))
        try:
            welcome = await _read_greeting(link)
            if isinstance(welcome.get("failure"), bytes):
                raise unpack_failure(welcome["failure"])
            if not isinstance(welcome.get("session"), str):
                raise SessionExpired
        except BaseException:
            link.close()
            raise
        self.started_over = self._session not in (None, welcome["session"])
        if self.started_over:
            self.channel.start_over()
        self._session, self._peer_received = welcome["session"], welcome.get("received", 0)
        self._quick = welcome.get("quick") is True
        self.caller.same_host = welcome.get("same_host") is True
        return welcome

    async def carry(self, link: Link, silence_timeout: float = SILENCE_TIMEOUT) -> None:
        timeout = _QUICK_SILENCE_TIMEOUT if self._quick else silence_timeout
        await carry(self.channel, link, self._peer_received, timeout, quick=self._quick)

    def hang_up(self) -> None:
        """End the session at the peer, so that it is not kept for a return. The calls here stay open."""
        self.caller.note("bye", None)
        self.channel.flush()
        if isinstance(link := self.channel.carrier, Link):
            link.close()

    def close(self, error: Exception) -> None:
        self.hang_up()
        self.channel.close(error)


def new_session_name() -> str:
    return secrets.token_urlsafe(18)


@dataclass(eq=False)
class AcceptedSession:
    """The answering end. Whoever admits it sets the callbacks."""

    callee: Callee
    on_note: Callable[[str, Any], None] = ignore
    on_end: Callable[[], None] = ignore
    name: str = field(default_factory=new_session_name)
    linger: float = LINGER  # how long it is kept after its link drops
    on_ending: Callable[[], None] = ignore  # its open calls are about to be cancelled
    said_bye: bool = False
    link: Link | None = None
    expiry: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.channel = Channel(self.callee, asyncio.get_running_loop().call_soon)

    def drop_link(self) -> None:
        if self.link is not None:
            self.channel.flush()
            self.link.close()


# Given the hello, the link's challenge and the session to resume, if it is known. Raises to refuse,
# or SessionExpired; else gives the session and what to add to the welcome.
Admit = Callable[[Greeting, str, AcceptedSession | None], Awaitable[tuple[AcceptedSession, Greeting]]]


class SessionServer:
    """Greets new links, and keeps each session for a while after its link drops.

    `start_task` gives each link's task an owner. They all end soon after `close`.
    With `quick` heartbeats, dialers give up a silent link within seconds.
    """

    def __init__(
        self,
        admit: Admit,
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], object],
        *,
        silence_timeout: float,
        quick: bool = False,
    ) -> None:
        self.sessions: dict[str, AcceptedSession] = {}
        self.is_open = True  # to new links
        self._admit = admit
        self._start_task = start_task
        self._silence_timeout = silence_timeout
        self._quick = quick
        self._strangers: dict[Link, None] = {}

    def enter(self, link: Link, challenge: str = "") -> None:
        if not self.is_open:
            link.close()
            return
        if len(self._strangers) >= _STRANGER_LIMIT:
            # Honest peers greet at once, so the oldest is the one least likely to be missed.
            self._turn_away(next(iter(self._strangers)), Overloaded("too many connections have not greeted"))
        self._strangers[link] = None
        self._start_task(partial(self._host, link, challenge))

    def end(self, session: AcceptedSession) -> None:
        if self.sessions.pop(session.name, None) is None:
            return
        if session.expiry is not None:
            session.expiry.cancel()
        session.channel.flush()
        session.on_ending()
        session.channel.close(CallLost("the session ended"))
        if session.link is not None:
            session.link.close()
        session.on_end()

    def close(self) -> None:
        self.is_open = False
        for session in list(self.sessions.values()):
            self.end(session)
        for link in self._strangers:
            link.abort()

    async def _host(self, link: Link, challenge: str) -> None:
        try:
            hello = await _read_greeting(link)
            session = await self._welcome(link, hello, challenge)
            self._strangers.pop(link, None)
            await self._serve(
                session, link, hello.get("received", 0) if session.name == hello.get("session") else 0
            )
        except SessionExpired:
            link.write(plain.pack({"session": None}))
        except (Error, OSError) as error:
            self._turn_away(link, error)
        finally:
            self._strangers.pop(link, None)
            link.close()

    def _turn_away(self, link: Link, error: Exception) -> None:
        self._strangers.pop(link, None)
        link.write(plain.pack({"failure": pack_failure(error)}))
        link.close()

    async def _welcome(self, link: Link, hello: Greeting, challenge: str) -> AcceptedSession:
        if hello.get("protocol") != PROTOCOL:
            raise VersionMismatchError(
                f"aiokt {hello.get('version')!s:.40} cannot talk to aiokt {VERSION} at the other end; "
                "install the same release on both (`kt install` upgrades a cluster's gateway)"
            )
        wanted = hello.get("session")
        known = self.sessions.get(wanted) if isinstance(wanted, str) else None
        session, extras = await self._admit(hello, challenge, known)
        if known and known.name not in self.sessions:
            raise SessionExpired
        if not self.is_open:
            link.close()  # with no word, as if it had come a moment later
        if session.link is not None:
            session.link.abort()  # before counting, so that nothing more arrives on the old link
        if session.expiry is not None:
            session.expiry.cancel()
        session.link = link
        self.sessions[session.name] = session
        session.callee.on_note = lambda topic, data: self._take_note(session, topic, data)
        counts = {"session": session.name, "received": session.channel.received}
        pace = {"quick": True} if self._quick else {}
        link.write(plain.pack({"protocol": PROTOCOL, "version": VERSION, **counts, **pace, **extras}))
        return session

    def _take_note(self, session: AcceptedSession, topic: str, data: Any) -> None:
        if topic == "bye":
            session.said_bye = True
            self.end(session)
        else:
            session.on_note(topic, data)

    async def _serve(self, session: AcceptedSession, link: Link, received: int) -> None:
        try:
            await carry(session.channel, link, received, self._silence_timeout, quick=self._quick)
        except ProtocolError:
            self.end(session)
        if session.link is link and session.name in self.sessions:
            session.link = None
            session.expiry = asyncio.get_running_loop().call_later(session.linger, self.end, session)


async def _read_greeting(link: Link) -> Greeting:
    async with asyncio.timeout(_GREETING_TIMEOUT):
        greeting = plain.unpack(await link.read())
    if not isinstance(greeting, dict):
        raise ProtocolError("the first message must be a map")
    return greeting

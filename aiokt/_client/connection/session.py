"""A client's session with a gateway: made on first use, resumed when its link drops, ended with its loop."""

import asyncio
import atexit
import itertools
import os
import time
from typing import Any, Protocol

import anyio

from aiokt import _blocking
from aiokt._client.connection.address import Address, Locator
from aiokt._client.connection.attempt import Unsent
from aiokt._client.connection.limiter import CallLimiter
from aiokt._client.connection.locators import is_loopback
from aiokt._tasks import BackgroundTask
from aiokt.wire.backoff import backoff
from aiokt.wire.calls.operations import PEER
from aiokt.wire.calls.request import Request
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import AuthError, CallLost, GatewayUnavailable
from aiokt.wire.transport.dial import dial
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import HEARTBEAT, LINGER, Dialer, Greeting, SessionExpired

_FIRST_DIALS = 3
_STALL = 3 * HEARTBEAT  # a loop that stood still for this long may have missed the end of its session

SessionKey = tuple[object, str, asyncio.AbstractEventLoop]
_sessions: dict[SessionKey, "ClientSession"] = {}
_inherited: list["ClientSession"] = []


class SessionOwner(Protocol):
    def _new_session(self, key: SessionKey) -> "ClientSession": ...


def session_for(owner: SessionOwner, namespace: str) -> "ClientSession":
    key = (owner, namespace, asyncio.get_running_loop())
    if (session := _sessions.get(key)) is None:
        for abandoned in [other for other in list(_sessions.values()) if other.loop.is_closed()]:
            abandoned.abandon()
        session = _sessions[key] = owner._new_session(key)
    return session


async def close_sessions(owner: object) -> None:
    loop, ending = asyncio.get_running_loop(), []
    for (holder, _, home), session in list(_sessions.items()):
        if holder is owner and home is loop:
            session.task.stop()
            ending.append(session.task)
        elif holder is owner and not home.is_closed():
            home.call_soon_threadsafe(session.task.stop)
    await asyncio.gather(*ending, return_exceptions=True)


class ClientSession:
    first_room: float = 0  # what a service is taken to have until the gateway says

    def __init__(self, key: SessionKey, locator: Locator) -> None:
        _, self.namespace, self.loop = self._key = key
        self._locator = locator
        self._dialer = Dialer()
        self._link: Link | None = None
        self._descriptor = -1
        self._linked = asyncio.Event()
        self._stalled = self._expired = self._gateway_gone = False
        self._watch: asyncio.TimerHandle | None = None
        self._ending: Exception | None = None
        self.caller = self._dialer.caller
        self.caller.on_note = self._on_note
        self.limiters = _Limiters(self)
        self.trusted_until = 0.0  # by the wall clock, which also runs while a laptop sleeps
        self.metering = False  # whether a look at its open calls is due
        self.address: Address
        self.welcome: Greeting = {}
        self.task = BackgroundTask(self._run, self._on_task_end, "aiokt session")

    async def ready(self) -> bool:
        """Wait for a link. False means that this session is over, and a new one may well work."""
        while self._ending is None and time.time() >= self.trusted_until:
            self._linked.clear()
            await self._linked.wait()
        if self._ending is not None and not (self._stalled or self._expired or self._gateway_gone):
            raise self._ending.with_traceback(None)
        return self._ending is None

    def end(self, error: Exception) -> None:
        """Calls that were sent fail with CallLost. The others move to a new session, or fail with `error`."""
        if self._ending is not None:
            return
        self._ending = error
        self._forget()
        self._linked.set()
        failure = pack_failure(error)
        for limiter in self.limiters.values():
            limiter.fail_waiting(lambda: Unsent(failure, self._stalled or self._expired))
        self._dialer.close(CallLost(f"the call may or may not have run: {error}"))

    def abandon(self) -> None:
        """Its loop closed without cancelling it. The garbage collector closes the socket."""
        self._ending = self._ending or GatewayUnavailable("the session's event loop was closed")
        self._forget()
        self.task.abandon()

    def leave_to_parent(self) -> None:
        """In a forked child: give up the socket without a word, and without touching the loop."""
        self._ending = self._ending or GatewayUnavailable("the session belongs to the parent process")
        self._dialer.channel.detach()
        self._forget()
        if self._link is not None and not self._link.closed.done() and not self.loop.is_closed():
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self._descriptor, inheritable=False)
        _inherited.append(self)  # finalizers would unregister the socket from the poller that both share

    def _forget(self) -> None:
        self.trusted_until = 0.0
        if _sessions.get(self._key) is self:
            del _sessions[self._key]

    def _on_task_end(self, error: Exception | None) -> None:
        self.end(error or GatewayUnavailable("the client was closed"))

    async def _run(self) -> None:
        try:
            link = await self._connect()
            while True:
                await self._carry(link)
                link = await self._resume()
        except SessionExpired:
            self._expired = True
            self.end(GatewayUnavailable("the gateway restarted, or gave up waiting for this client"))

    async def _connect(self) -> Link:
        failed, give_up = None, self.loop.time() + LINGER
        for attempt in itertools.count(1):
            self.address = await self._locator.locate(self.namespace, failed=failed)
            try:
                return await self._dial()
            except OSError as error:
                failed = error
            # A proxy in front of a gateway that is restarting answers for it.
            restarting = getattr(failed, "status", None) in (502, 503, 504) and self.loop.time() < give_up
            if attempt >= _FIRST_DIALS and not restarting:
                break
            await anyio.sleep(backoff(attempt, 0.2, 1.0))
        raise self._unreachable(failed)

    async def _resume(self) -> Link:
        failed: Exception | None = None
        with anyio.move_on_after(LINGER):
            for failures in itertools.count(1):
                try:
                    # To locate a local gateway is to start it, and this one may have been stopped.
                    if failed is not None and self.welcome.get("backend") != "local":
                        self.address = await self._locator.locate(self.namespace, failed=failed)
                    return await self._dial()
                except (OSError, GatewayUnavailable) as error:
                    failed = error
                if isinstance(failed, ConnectionRefusedError) and is_loopback(self.address.url):
                    self._gateway_gone = True  # and our session with it
                    break
                await anyio.sleep(backoff(failures, 0.05, 2.0))
        raise self._unreachable(failed)

    def _unreachable(self, cause: Exception | None) -> GatewayUnavailable:
        return GatewayUnavailable(
            f"cannot reach the gateway at {self.address.url}: {str(cause or '') or 'no answer'}. "
            "`kt check` looks for the cause"
        )

    async def _dial(self) -> Link:
        try:
            return await self._greet(self.address)
        except AuthError as error:
            refused = self.address.token
            self.address = await self._locator.locate(self.namespace, failed=error)
            if self.address.token == refused:
                raise
        return await self._greet(self.address)  # the token had been replaced

    async def _greet(self, to: Address) -> Link:
        link, _ = await dial(to.url, headers=to.headers, tls=to.tls, proxy=to.proxy, **to.socket_options)
        self._link, self._descriptor = link, link.transport.get_extra_info("socket").fileno()
        self.welcome = await self._dialer.greet(link, {"token": to.token, "namespace": self.namespace})
        return link

    async def _carry(self, link: Link) -> None:
        self._trust()
        try:
            await self._dialer.carry(link)
        finally:
            self._distrust()

    def _trust(self, *_: object) -> None:
        if self._ending is None:
            self._distrust()
            self._stalled = False
            self._renew_trust()
            self._linked.set()
            for limiter in self.limiters.values():
                limiter.drain()

    def _distrust(self) -> None:
        self._stalled = self._stalled or 0 < self.trusted_until <= time.time()
        self.trusted_until = 0.0
        if self._watch is not None:
            self._watch.cancel()

    def _renew_trust(self) -> None:
        if not 0 < self.trusted_until <= time.time():
            self.trusted_until = time.time() + _STALL
            self._watch = self.loop.call_later(HEARTBEAT, self._renew_trust)
            return
        # Calls sent on a link that died while this loop stood still would be lost, so they wait
        # until the gateway has answered something. Any answer will do.
        self._distrust()
        probe = Request(self.caller, self.loop.create_future())
        probe.answer.cancel()
        probe.on_end = self._trust
        probe.start(PEER, "lookup", "", {}, plain.pack({"names": []}))

    def _on_note(self, topic: str, data: Any) -> None:
        match topic, data:
            case "limit", [str(service), int(limit)]:
                self.limiters[service].set_limit(limit)
            case "room", [str(service), int(room)]:
                self.limiters[service].set_room(room)
            case "stopping", str(service):
                self.limiters[service].pause_paced()


class _Limiters(dict[str, CallLimiter]):
    def __init__(self, session: ClientSession) -> None:
        self._session = session

    def __missing__(self, service: str) -> CallLimiter:
        limiter = self[service] = CallLimiter(self._session, service)
        return limiter


def _leave_to_parent() -> None:
    for session in list(_sessions.values()):
        session.leave_to_parent()


@atexit.register
def _say_bye() -> None:
    """A loop of the user's own ends its sessions by cancelling them. Ours never stops."""

    async def stop(task: BackgroundTask) -> None:
        task.stop()

    for session in list(_sessions.values()):
        if _blocking.is_background(session.loop):
            _blocking.run(stop(session.task))


os.register_at_fork(after_in_child=_leave_to_parent)

"""A client's session: made on first use, resumed on a new link or gateway, ended with its loop.

With several gateways a client has one for each shard that it uses, so a shard's change of owner is to it
a change of gateway. What concerns no one service goes to shard 0.
"""

import asyncio
import atexit
import itertools
import math
import os
import time
from typing import Any, Protocol

import anyio

from aiokt import _blocking
from aiokt._client.connection.address import Address, GatewayStopped, Locator
from aiokt._client.connection.allowance import Allowance
from aiokt._client.connection.attempt import Attempt, Unsent
from aiokt._client.connection.limiter import CallLimiter
from aiokt._client.connection.locators import is_local, is_loopback
from aiokt._client.console.output import notice
from aiokt._tasks import StandaloneTask
from aiokt.wire.backoff import THROTTLED_TIMEOUT, backoff, pause_when_throttled
from aiokt.wire.calls.operations import PEER
from aiokt.wire.calls.request import Request
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import AuthError, CallLost, GatewayUnavailable, Overloaded
from aiokt.wire.protocol.frames import ERROR
from aiokt.wire.schema.resuming import RESUME_WINDOW
from aiokt.wire.schema.shards import SHARD_HEADER, shard_of
from aiokt.wire.transport.dial import DIAL_TIMEOUT, Rejected, dial
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import HEARTBEAT, LINGER, Dialer, Greeting, SessionExpired

_FIRST_DIALS = 3
_BRIEF_DIAL = 1.0  # in a cluster, a dial that was routed to the last gateway's pod is never answered
_SAY_SO_AFTER = 10.0  # seconds of waiting for a gateway
_LOCAL_STARTS = 3  # that fail in a row
_STALL = 3 * HEARTBEAT  # a loop that stood still for this long may have missed the end of its session

SessionKey = tuple["SessionOwner", str, asyncio.AbstractEventLoop, int]  # with a namespace and a shard
_sessions: dict[SessionKey, "ClientSession"] = {}
_inherited: list["ClientSession"] = []


class SessionOwner(Protocol):
    _shards: int  # as the last welcome said

    def _new_session(self, key: SessionKey) -> "ClientSession": ...


def session_for(owner: SessionOwner, namespace: str, service: str | None = None) -> "ClientSession":
    shard = 0 if owner._shards == 1 or service is None else shard_of(namespace, service, owner._shards)
    key = (owner, namespace, asyncio.get_running_loop(), shard)
    if (session := _sessions.get(key)) is None:
        for abandoned in [other for other in list(_sessions.values()) if other.loop.is_closed()]:
            abandoned.abandon()
        session = _sessions[key] = owner._new_session(key)
    return session


async def close_sessions(owner: object) -> None:
    loop, ending = asyncio.get_running_loop(), []
    for (holder, _, home, _), session in list(_sessions.items()):
        if holder is owner and home is loop:
            session.task.stop()
            ending.append(session.task)
        elif holder is owner and not home.is_closed():
            home.call_soon_threadsafe(session.task.stop)
    await asyncio.gather(*ending, return_exceptions=True)


class ClientSession:
    first_room: float = 0  # what a service is taken to have until the gateway says

    def __init__(self, key: SessionKey, locator: Locator) -> None:
        self._owner, self.namespace, self.loop, self._shard = self._key = key
        self._locator = locator
        self._dialer = Dialer()
        self._secret = os.urandom(16)  # by which the next gateway knows this session's calls
        self._greetings = itertools.count()
        self._stamp = 0
        self._brief_dial = _BRIEF_DIAL
        self._owns_services = False
        self._link: Link | None = None
        self._descriptor = -1
        self._linked = asyncio.Event()
        self._stalled = self._expired = self._gateway_gone = False
        self._watch: asyncio.TimerHandle | None = None
        self._ending: Exception | None = None
        self.caller = self._dialer.caller
        self.caller.on_note = self._on_note
        self.limiters = _Limiters(self)
        self._allowances: dict[str, Allowance] = {}
        self.trusted_until = 0.0  # by the wall clock, which also runs while a laptop sleeps
        self.metering = False  # whether a look at its open calls is due
        self.address: Address
        self.welcome: Greeting = {}
        self.task = StandaloneTask(self._run, self._on_task_end, "aiokt session")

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
        except GatewayStopped:
            self._gateway_gone = True
            self.end(GatewayUnavailable("the local gateway was stopped, and its services with it"))

    async def _connect(self) -> Link:
        failed: Exception | None = None
        began = self.loop.time()
        for attempt in itertools.count(1):
            known = None if failed else self._address_of_another()
            self.address = known or await self._locator.locate(self.namespace, failed=failed)
            try:
                return await self._dial()
            except (OSError, Overloaded) as error:
                failed = error
            if attempt >= _FIRST_DIALS and self.loop.time() - began >= self._worth_waiting(failed):
                break
            await anyio.sleep(self._pause(failed, attempt, 0.1))
        raise self._unreachable(failed)

    def _address_of_another(self) -> Address | None:
        """One more shard must not need the API server, which may be away."""
        others = (_sessions.get((*self._key[:3], shard)) for shard in range(self._owner._shards))
        return next((each.address for each in others if each and each.trusted_until), None)

    def _worth_waiting(self, failure: Exception) -> float:
        if self._is_from_own_service:
            return RESUME_WINDOW  # a service's own gateway exists, so it is only being replaced
        # A crowded gateway turns connections away, and a proxy answers for one that is restarting.
        crowded = isinstance(failure, Overloaded | ConnectionAbortedError) or self._owner._shards > 1
        return LINGER if crowded or getattr(failure, "status", None) in (429, 502, 503, 504) else 0

    async def _resume(self) -> Link:
        """Reach this gateway again, or the next."""
        failed: Exception | None = None
        failed_starts, window = 0, self.welcome.get("window", LINGER)
        say_so_at = self.loop.time() + _SAY_SO_AFTER
        with anyio.move_on_after(window):
            for failures in itertools.count(1):
                try:
                    # To locate a local gateway is to start it.
                    if failed is not None and (self._needs_gateway or not is_local(self._locator)):
                        self.address = await self._locator.locate(
                            self.namespace, failed=failed, resuming=True
                        )
                    return await self._dial()
                except (OSError, GatewayUnavailable, Overloaded) as error:
                    failed = error
                refused = isinstance(failed, ConnectionRefusedError) and is_loopback(self.address.url)
                if refused and not self._needs_gateway:
                    self._gateway_gone = True  # and our session with it
                    break
                failed_starts += isinstance(failed, GatewayUnavailable) and is_local(self._locator)
                if failed_starts == _LOCAL_STARTS:
                    raise failed
                if self._needs_gateway and self.loop.time() >= say_so_at:
                    say_so_at = math.inf
                    notice(f"calls wait for up to {window:g} s: {self._unreachable(failed)}")
                await anyio.sleep(self._pause(failed, failures, 0.02))
        raise self._unreachable(failed)

    @property
    def _needs_gateway(self) -> bool:
        """Whether this session has anything that the next gateway would take up."""
        is_idle = not any(limiter.backlog for limiter in self.limiters.values())
        return "epoch" in self.welcome and (bool(self.caller.calls) or self._owns_services or not is_idle)

    @property
    def _is_from_own_service(self) -> bool:
        return "KT_SERVICE_NAME" in os.environ and self.address.url == os.environ.get("AIOKT_API_URL")

    def _pause(self, failure: Exception, failures: int, first: float) -> float:
        if isinstance(failure, Rejected) and failure.status == 429:
            return min(pause_when_throttled(failures, failure.retry_after), THROTTLED_TIMEOUT)
        return backoff(failures, first, 0.25 if is_loopback(self.address.url) else 1.0)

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
        is_brief = self._is_from_own_service or self._owner._shards > 1
        timeout = min(self._brief_dial, DIAL_TIMEOUT) if is_brief else DIAL_TIMEOUT
        headers = {**to.headers, SHARD_HEADER: str(self._shard)}
        try:
            link, _ = await dial(
                to.url, headers=headers, tls=to.tls, proxy=to.proxy, timeout=timeout, **to.socket_options
            )
        except TimeoutError:
            self._brief_dial = 1.5 * timeout  # the gateway may only be busy
            raise
        self._brief_dial = _BRIEF_DIAL
        self._link, self._descriptor = link, link.transport.get_extra_info("socket").fileno()
        hello = {"token": to.token, "namespace": self.namespace, "shard": self._shard, "secret": self._secret}
        hello |= {"epoch": self.welcome.get("epoch", 0), "greeting": next(self._greetings)}
        self.welcome = await self._dialer.greet(link, hello)
        self._owner._shards = self.welcome.get("shards", 1)
        elsewhere = self._send_elsewhere()
        if self._dialer.started_over:
            self._bring_calls_back(elsewhere)
        if self._dialer.started_over or not self._stamp:
            self._stamp = self.welcome.get("stamp", 0)
        return link

    def _send_elsewhere(self) -> list[CallLimiter]:
        """Calls made before the shards were known may be in the wrong session. Gives their limiters."""
        shards, limiters = self._owner._shards, []
        for key in list(self.limiters):
            if shards > 1 and shard_of(self.namespace, key[0], shards) != self._shard:
                limiters.append(self.limiters.pop(key))
                limiters[-1].pass_waiting_to(session_for(self._owner, self.namespace, key[0]).limiters[key])
        return limiters

    def _bring_calls_back(self, elsewhere: list[CallLimiter]) -> None:
        """Pods have the calls, or can say that they never came. Operations ended with the gateway."""
        ended = []
        for number, call in self.caller.calls.items():
            if isinstance(call, Attempt) and not call.ended and call.limiter not in elsewhere:
                call.limiter.resume(call, self._stamp)
            else:
                ended.append(number)
        self.caller.note("resumed", None)
        for allowance in self._allowances.values():
            allowance.start_over()
        failure = pack_failure(CallLost("the gateway was replaced before this had ended"))
        for number in ended:
            self.caller.deliver([ERROR, number, False, failure])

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

    def allowance(self, service: str) -> Allowance:
        if service not in self._allowances:
            self._allowances[service] = Allowance(self, service)
        return self._allowances[service]

    def _on_note(self, topic: str, data: Any) -> None:
        match topic, data:
            case "limit", [str(service), int(limit)]:
                self.allowance(service).set_limit(limit)
            case "room", [str(service), int(room)]:
                self.allowance(service).set_room(room)
            case "share", [str(service), int() | None as share]:
                self.allowance(service).share = share
            case "receipt", _:
                self.caller.note("receipt", None)
            case "stamp", int(stamp):
                self._stamp = stamp
            case "owner", _:
                self._owns_services = True
            case "stopping", str(service):
                self.allowance(service).paused = True


class _Limiters(dict[tuple[str, int], CallLimiter]):
    """By service and priority."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session

    def __missing__(self, key: tuple[str, int]) -> CallLimiter:
        limiter = self[key] = CallLimiter(self._session, self._session.allowance(key[0]))
        return limiter


def _leave_to_parent() -> None:
    for session in list(_sessions.values()):
        session.leave_to_parent()


@atexit.register
def _say_bye() -> None:
    """A loop of the user's own ends its sessions by cancelling them. Ours never stops."""

    async def stop(task: StandaloneTask) -> None:
        task.stop()

    for session in list(_sessions.values()):
        if _blocking.is_background(session.loop):
            _blocking.run(stop(session.task))


os.register_at_fork(after_in_child=_leave_to_parent)

"""The gateway's session with one pod: dialled as soon as there is an address, resumed when it drops."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import AuthError, CallLost, GatewayUnavailable, PodTerminatedError
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.transport.dial import dial
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import CHALLENGE_HEADER, LINGER, Dialer, SessionExpired, proof
from aiokt_gateway.control.reach import Reach

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_PAUSE_GROWTH = 1.1  # slow, since a pod that is starting will listen at any moment
_VERDICT_WAIT = 3.0
_DIAL_TIMEOUT = 10.0
_PROBE_TIMEOUT = 3.0


@dataclass(frozen=True)
class PodGreeting:
    credential: str = field(repr=False)
    epoch: int
    window: float  # how long the pod is to wait for the next gateway
    linger: float  # and then for its clients
    on_fenced: Callable[[], None] = ignore


class _Fenced(Exception):
    """The pod has proved that it answers only to a later gateway."""


class PodConnection:
    def __init__(
        self,
        pod: str,
        greeting: PodGreeting,
        peers: set[Reach],
        on_note: Callable[[str, Any], None],
        on_change: Callable[[], None],
    ) -> None:
        self._pod = pod
        self._credential = greeting.credential
        self._terms = {"epoch": greeting.epoch, "window": greeting.window, "linger": greeting.linger}
        self._on_fenced = greeting.on_fenced
        self.fenced = False  # whether the pod answers only to a later gateway
        self._on_note = on_note
        self._on_change = on_change
        self.reach = Reach(peers, greeting.window)
        self._outage_timeout = max(greeting.window, LINGER)
        self.trouble: str | None = None
        self._is_suspended = False  # whether there is a session to resume
        self._begin()

    @property
    def connected(self) -> bool:
        return self.reach.connected

    def _begin(self) -> None:
        self._dialer = Dialer()
        self.caller = self._dialer.caller
        self.caller.on_note = self._on_note

    def end_session(self, error: Exception) -> None:
        """Fail the calls that are open on it. The next connection starts afresh."""
        dialer, self.reach.connected, self._is_suspended = self._dialer, False, False
        self._begin()
        self._on_change()
        dialer.close(error)

    def hang_up(self) -> None:
        """Leave the calls to the pod, for the next gateway. Nothing that is sent from now on reaches it."""
        self._dialer.hang_up()

    async def maintain(self, address: str, port: int) -> None:
        try:
            await self._maintain(address, port)
        finally:
            self.reach.leave()

    async def _maintain(self, address: str, port: int) -> None:
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._connect_and_carry(url)
                failures = 0
            except SessionExpired:
                # If the pod has ended, the backend knows how, and says so within moments.
                await asyncio.sleep(_VERDICT_WAIT)
                self._lose_calls(f"{self._pod} no longer has its session with the gateway")
            except Exception as error:  # whatever has the address may refuse with any class
                if isinstance(error, _Fenced) and not self.fenced:
                    # If so, we soon hear of it and send our clients there, with their calls intact.
                    self._on_fenced()
                    await asyncio.sleep(_VERDICT_WAIT)
                self.trouble = self._explain(error)
                self.fenced = isinstance(error, _Fenced)
                if self.fenced and self._is_suspended:
                    self._lose_calls(str(error))
                failures += 1
                pause = backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE, factor=_PAUSE_GROWTH)
                host_answers = not self.reach.is_in_doubt or await _takes_connections(address, port)
                # Capped, since a stall of our own loop says nothing of the pod.
                spent = min(time.monotonic() - began, _DIAL_TIMEOUT + _PROBE_TIMEOUT) + pause
                self.reach.failed(spent, host_answers=host_answers)
                self._give_up_if_due()
                await asyncio.sleep(pause)

    def _give_up_if_due(self) -> None:
        if self._is_suspended and self.reach.blamed > LINGER:
            self.end_session(PodTerminatedError(self._pod, "Unreachable"))
        elif self._is_suspended and self.reach.blamed + self.reach.excused > self._outage_timeout:
            self._lose_calls(f"the gateway could not reach {self._pod} for {self._outage_timeout:g} s")

    def _lose_calls(self, why: str) -> None:
        self.end_session(CallLost(f"the call may or may not have run: {why}"))

    def _explain(self, error: Exception) -> str | None:
        if not isinstance(error, OSError):
            return str(error)
        # A pod that is starting does not listen yet.
        return f"the gateway cannot reach it: {str(error) or 'timed out'}" if self.reach.was_reached else None

    async def _connect_and_carry(self, url: str) -> None:
        link, headers = await dial(url, timeout=_DIAL_TIMEOUT)
        dialer = self._dialer
        try:
            await self._prove(dialer, link, headers.get(CHALLENGE_HEADER, ""))
            if dialer is self._dialer:
                self.reach.succeeded()
                self.trouble, self._is_suspended, self.fenced = None, False, False
                self._on_change()
                await dialer.carry(link)
        finally:
            link.close()
            if self.connected:
                self.reach.connected, self._is_suspended = False, True
                self._on_change()

    async def _prove(self, dialer: Dialer, link: Link, theirs: str) -> None:
        ours = secrets.token_hex(16)
        hello = {"proof": proof(self._credential, f"gateway:{self._pod}", theirs), "challenge": ours}

        def is_from_pod(given: object, role: str) -> bool:
            expected = proof(self._credential, f"{role}:{self._pod}", ours)
            return hmac.compare_digest(str(given).encode(errors="replace"), expected.encode())

        try:
            welcome = await dialer.greet(link, hello | self._terms)
        except GatewayUnavailable as error:
            if is_from_pod(vars(error).get("proof"), "fence"):
                raise _Fenced(str(error)) from None
            raise
        if not is_from_pod(welcome.get("proof"), "pod"):
            raise AuthError(f"what answers at the address of {self._pod} is not that pod")


async def _takes_connections(address: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, address, port)
    except OSError:
        return False
    transport.close()
    return True

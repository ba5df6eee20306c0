"""Sessions with another shard's owner, in a caller's name. The owner checks the caller's token itself.

They carry the operations that span shards, and the calls of clients of the first release, which know of none.
Each dials this gateway's own port, and is passed to the owner as a client's connection would be.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import CallLost, Error, GatewayUnavailable
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.schema.shards import SHARD_HEADER
from aiokt.wire.transport.dial import Rejected
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import Dialer
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.state import GatewayState

_DIAL_TIMEOUT = 20.0  # longer than the wait for an owner
_DIALS = 5


class _OnwardSession:
    def __init__(self, gateway: GatewayState, shard: int, hello: dict[str, Any]) -> None:
        self._gateway = gateway
        self._shard = shard
        self._hello = hello | {"shard": shard}
        self._dialer = Dialer()
        self.caller = self._dialer.caller  # what it sends waits for the link
        self.close = gateway.tasks.start(f"a session with shard {shard}", self._run).cancel

    async def _run(self) -> None:
        error: Exception = GatewayUnavailable("the gateway is stopping")
        try:
            link = await self._connect()
            error = CallLost("the call may or may not have run: its service has changed its gateway")
            await self._dialer.carry(link)
        except Error as failure:
            error = failure
        finally:
            self._dialer.close(error)

    async def _connect(self) -> Link:
        peers = self._gateway.ownership.peers
        assert peers is not None
        for failures in range(1, _DIALS + 1):
            try:
                link, _ = await peers.dial(peers.me, {SHARD_HEADER: str(self._shard)}, _DIAL_TIMEOUT)
                await self._dialer.greet(link, self._hello)
                return link
            except Rejected as refusal:
                raise GatewayUnavailable(refusal.body) from None
            except OSError as error:  # the shard moved meanwhile
                failure = error
            await asyncio.sleep(backoff(failures, 0.02, 1.0))
        raise GatewayUnavailable(f"the service's gateway cannot be reached: {failure}")


class OnwardSessions:
    """Those of one caller. If it `cannot_resume`, its ephemeral services last as long as they do."""

    def __init__(
        self, gateway: GatewayState, principal: Principal, namespace: str, *, cannot_resume: bool = False
    ) -> None:
        self.on_note: Callable[[str, Any], None] = ignore
        self._gateway = gateway
        self._hello = {"token": principal.token, "namespace": namespace}
        self._cannot_resume = cannot_resume
        self._kept: dict[int, _OnwardSession] = {}

    def for_calls(self, shard: int) -> Caller:
        session = self._kept.get(shard)
        if session is None or session.caller.closed:
            session = self._kept[shard] = _OnwardSession(self._gateway, shard, self._hello)
            session.caller.on_note = self.on_note
        return session.caller

    def note(self, shard: int, topic: str, data: Any) -> None:
        if shard in self._kept:
            self._kept[shard].caller.note(topic, data)

    @contextlib.contextmanager
    def for_operation(self, shard: int, *, of_one_service: bool = True) -> Iterator[Caller]:
        if self._cannot_resume and of_one_service:
            yield self.for_calls(shard)
            return
        # With a secret, it does not keep the shard from moving.
        session = _OnwardSession(self._gateway, shard, self._hello | {"secret": os.urandom(16)})
        try:
            yield session.caller
        finally:
            session.close()

    def close(self) -> None:
        for session in self._kept.values():
            session.close()

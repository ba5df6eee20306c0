"""Operations end with their gateway. Those that are safe to repeat are asked of the next one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from aiokt._client.connection.address import GatewayStopped, Locator
from aiokt._client.connection.cursors import cursor_for
from aiokt._client.connection.locators import is_local
from aiokt.wire.backoff import backoff
from aiokt.wire.errors import CallLost, GatewayUnavailable, ServiceNotFound
from aiokt.wire.schema.shards import service_named

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession

T = TypeVar("T")

_SAFE = frozenset(
    {
        *("lookup", "services", "status", "describe", "metrics", "scale", "teardown", "release"),
        *("secrets.put", "secrets.get", "secrets.list", "secrets.delete", "tokens.list"),
        *("volumes.create", "volumes.get", "volumes.list", "volumes.delete", "jobs.get", "jobs.list"),
        *("jobs.totals", "schedules.put", "schedules.list", "schedules.delete"),
        *("blobs.read", "blobs.check", "backup.service", "backup.jobs", "backup.secret"),
        *("batches.get", "batches.list", "keys.exist", "set_traffic", "promote"),
        *("restore.service", "restore.jobs", "calls", "stacks", "gateways", "data.pods"),
    }
)
_IF_GONE = {"teardown": None, "release": True}  # the answer, if the earlier try had removed the service
_OUTAGE_TIMEOUT = 60.0


class SessionSource(Protocol):
    _locator: Locator

    async def _session(self, namespace: str | None = None, service: str | None = None) -> "ClientSession": ...


async def was_stopped(locator: Locator, namespace: str) -> bool:
    """Whether this is a local gateway that was stopped on purpose. One that died is started again."""
    try:
        if is_local(locator):
            await locator.locate(namespace, resuming=True)
    except GatewayStopped:
        return True
    return False


class _Tries:
    """Tells when one operation may be asked again.

    It is the session that waits for the next gateway, and once that has given up, so has this. The `patient`
    also wait where no session does: for a first connection, and for a gateway of an earlier release.
    """

    def __init__(
        self, client: SessionSource, namespace: str | None, service: str | None, *, patient: bool
    ) -> None:
        self.is_repeat = False
        self._client = client
        self._namespace = namespace
        self._service = service
        self._patient = patient
        self._session: ClientSession | None = None
        self._epoch: int | None = None
        self._failures = 0
        self._away_since = 0.0

    async def session(self) -> "ClientSession":
        while True:
            try:
                self._session = session = await self._client._session(self._namespace, self._service)
            except GatewayUnavailable as error:
                if self.is_repeat and not self._patient:
                    raise CallLost(f"the gateway was lost before this had ended: {error}") from error
                if is_local(self._client._locator):  # it could not be started, and waiting cures nothing
                    raise
                await self._wait_or_raise(error)
            else:
                self._epoch = session.welcome.get("epoch")
                return session

    async def allow_another(self, error: CallLost | GatewayUnavailable) -> None:
        """Returns once there may be another gateway to ask. Otherwise raises `error`."""
        session, self.is_repeat = self._session, True
        assert session is not None
        try:
            if await session.ready():
                has_changed = session.welcome.get("epoch") != self._epoch
            elif await was_stopped(self._client._locator, session.namespace):
                raise error
            else:
                has_changed = True
        except GatewayUnavailable:
            has_changed = False
        if has_changed or isinstance(error, CallLost):  # it was there until now
            self._failures = 0
        if not has_changed:
            await self._wait_or_raise(error)

    async def _wait_or_raise(self, error: Exception) -> None:
        if not self._failures:
            self._away_since = time.monotonic()
        if (
            not self._patient
            or self._epoch is not None
            or time.monotonic() - self._away_since > _OUTAGE_TIMEOUT
        ):
            raise error
        self._failures += 1
        await asyncio.sleep(backoff(self._failures, 0.2, 1.0))


async def repeat(
    client: SessionSource,
    namespace: str | None,
    work: Callable[["ClientSession"], Awaitable[T]],
    *,
    service: str | None = None,
    patient: bool = False,
) -> T:
    """Do `work` from its start, until one gateway has lasted to its end."""
    tries = _Tries(client, namespace, service, patient=patient)
    while True:
        session = await tries.session()
        try:
            return await work(session)
        except (CallLost, GatewayUnavailable) as error:
            await tries.allow_another(error)


async def operate(client: SessionSource, namespace: str | None, name: str, arguments: dict[str, Any]) -> Any:
    asked = 0

    async def ask(session: "ClientSession") -> Any:
        from aiokt.wire.calls import operations

        nonlocal asked
        asked += 1
        try:
            return await operations.operate(session.caller, name, arguments)
        except ServiceNotFound:
            if asked == 1 or name not in _IF_GONE:
                raise
        return _IF_GONE[name]

    service = service_named(name, arguments)
    if name in _SAFE:
        return await repeat(client, namespace, ask, service=service)
    return await ask(await client._session(namespace, service))


async def follow(
    client: SessionSource,
    namespace: str | None,
    name: str,
    arguments: dict[str, Any],
    service: str | None = None,
) -> AsyncGenerator[Any, None]:
    """The items of an operation that answers with a stream, each once."""
    service = service or service_named(name, arguments)
    tries = _Tries(client, namespace, service, patient=name.startswith("jobs."))
    session = await tries.session()
    from aiokt.wire.calls import operations

    cursor = cursor_for(name, arguments)
    while True:
        can_resume = "epoch" in session.welcome
        try:
            items = operations.follow(session.caller, *cursor.request(can_resume=can_resume))
            async with contextlib.aclosing(items):
                async for item in items:
                    if (news := cursor.advance(item)) is not None:
                        yield news
            return
        except ServiceNotFound:
            if not (tries.is_repeat and cursor.ends_with_service):
                raise
            return
        except (CallLost, GatewayUnavailable) as error:
            if cursor.needs_resuming and not can_resume:
                raise
            await tries.allow_another(error)
            session = await tries.session()
            if cursor.needs_resuming and "epoch" not in session.welcome:
                raise

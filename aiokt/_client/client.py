"""`kt.AsyncClient`: one gateway, and the operations that manage its services."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from aiokt._client.batches.handle import Batch
from aiokt._client.connection import repeating
from aiokt._client.connection.address import Locator
from aiokt._client.connection.features import require_feature
from aiokt._client.connection.locators import is_local, locator_for
from aiokt._client.console.launch import launch
from aiokt._client.jobs import Job, State
from aiokt._client.log_search import USUAL_TAIL, Since, search_arguments
from aiokt._client.modes import Awaited
from aiokt._client.options import Serialization, if_set, whole_number
from aiokt._client.rollouts import canary_of, settled
from aiokt._config import config
from aiokt._names import lookup_names, own_names
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import JobNotFound, ProtocolError, ServiceNotFound
from aiokt.wire.schema.rules import check_amount, check_traffic
from aiokt.wire.schema.status import CallStatus, Description, LogLine, ServiceStatus

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession, SessionKey
    from aiokt.wire.schema.schedules import Schedule
    from aiokt.wire.storage.blobs import Openable

_defaults: dict[tuple[Locator, str], "AsyncClient"] = {}


def default_client() -> "AsyncClient":
    """The client for the settings as they are now. It may read the settings file."""
    client = AsyncClient()
    return _defaults.setdefault((client._locator, client.namespace), client)


@functools.cache
def _import_connection() -> None:
    import encodings.idna  # noqa: F401  (for host names)

    import aiokt._client.connection.session
    import aiokt._tasks
    import aiokt.wire.calls.job_values
    import aiokt.wire.calls.operations
    import aiokt.wire.codecs.packed
    import aiokt.wire.codecs.text
    import aiokt.wire.host.shared_memory

    aiokt._tasks.load_backend()
    aiokt.wire.host.shared_memory.host_identity()  # reads a file once, for every greeting


async def load_connection(locator: Locator | None = None, namespace: str = "") -> None:
    """Import off the loop what sessions need, anyio included. A local gateway starts meanwhile."""
    if not _import_connection.cache_info().currsize:
        locating = [locator.locate(namespace)] if locator and is_local(locator) else []
        await asyncio.gather(*locating, asyncio.to_thread(_import_connection))


class AsyncClient:
    """What is not given comes from the settings. It connects on first use, in any loop or thread."""

    _shards = 1

    def __init__(
        self, url: str | None = None, token: str | None = None, namespace: str | None = None
    ) -> None:
        self._locator = locator_for(url, token)
        self._public_url: str | None = None
        self.namespace = namespace or config.namespace

    def __repr__(self) -> str:
        return f"<aiokt.AsyncClient in the namespace {self.namespace!r}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Disconnect. The gateway cancels this client's calls and removes its refs and ephemeral services."""
        await load_connection()
        if (leases := sys.modules.get("aiokt._client.data.leases")) is not None:
            await leases.release(self)
        from aiokt._client.connection.session import close_sessions

        await close_sessions(self)

    async def services(self) -> list[ServiceStatus]:
        return [self._status(data) for data in await self._operate("services", {})]

    async def status(self, name: str) -> ServiceStatus:
        return await self._first(await asyncio.to_thread(lookup_names, name))

    async def watch(self, name: str) -> AsyncGenerator[ServiceStatus, None]:
        """The status now, and then at each change."""
        async with contextlib.aclosing(self._watch(await self._find(name))) as changes:
            async for status in changes:
                yield status

    async def _watch(self, exact_name: str) -> AsyncGenerator[ServiceStatus, None]:
        async with contextlib.aclosing(self._follow("watch", {"name": exact_name})) as changes:
            async for data in changes:
                yield self._status(data)

    async def logs(
        self,
        name: str | None,
        *,
        follow: bool = False,
        tail: int | None = USUAL_TAIL,
        replica: str | None = None,
        since: Since | None = None,
        request_id: str | None = None,
        events: bool = False,
    ) -> AsyncGenerator[LogLine, None]:
        """A service's last `tail` lines (None: all that are kept). The name None is the gateway's own.

        `since` and `request_id` search all that is kept under the name, with no `tail` unless one is given.
        """
        arguments = {"follow": follow, "replica": replica} | search_arguments(tail, since, request_id, events)
        names: Sequence[str | None]
        try:
            names, missing = [None if name is None else await self._find(name)], None
        except ServiceNotFound as error:  # its logs outlast it
            names, missing = await asyncio.to_thread(lookup_names, str(name)), error
        for each in names:
            with contextlib.suppress(ServiceNotFound) if missing else contextlib.nullcontext():
                async with contextlib.aclosing(self._follow("logs", arguments | {"name": each})) as reports:
                    async for report in reports:
                        for data in report["lines"]:
                            yield dataclass_codec.load(LogLine, data, strict=False)
                return
        assert missing is not None
        raise missing

    async def _exceptions(self, name: str, request_id: str) -> list[LogLine]:
        """What a request raised, as lines. A gateway of an earlier release keeps none."""
        try:
            names: Sequence[str] = [await self._find(name)]
        except ServiceNotFound:
            names = await asyncio.to_thread(lookup_names, name)
        for each in names:
            with contextlib.suppress(ServiceNotFound, ProtocolError):
                asked = {"name": each, "kind": "failures", "request_id": request_id}
                return [
                    LogLine(
                        one["traceback"].rstrip() or one["error"], one["replica"] or "gateway", one["time"]
                    )
                    for one in (await self._operate("logs.latest", asked))["lines"]
                ]
        return []

    async def download_logs(self, name: str | None, directory: str | os.PathLike[str]) -> list[Path]:
        """Write all the lines that are kept, as one `<replica>.log` for each replica."""
        replicas: dict[str, list[str]] = {}
        async for line in self.logs(name, tail=None):
            replicas.setdefault(line.replica, []).append(line.text + "\n")
        return await asyncio.to_thread(_write_logs, Path(directory), replicas)

    async def scale(self, name: str, replicas: int) -> None:
        await self._change("scale", name, replicas=whole_number("replicas", replicas))

    async def terminate_replica(self, name: str, replica: str, *, force: bool = False) -> None:
        """Drain and stop one replica, or with `force` fail its calls now. Another takes its place."""
        await self._change("terminate_replica", name, replica=replica, **if_set(force=force))

    async def calls(self, name: str) -> list[CallStatus]:
        """The calls and jobs that its workers have just now, the oldest first."""
        rows = await self._operate("calls", {"name": await self._find(name)})
        calls = (dataclass_codec.load(CallStatus, row, strict=False) for row in rows)
        return sorted(calls, key=lambda call: -call.age)

    async def stacks(self, name: str, replica: str | None = None) -> dict[str, str]:
        """For each worker, the stacks of its threads and tasks."""
        return dict(await self._operate("stacks", {"name": await self._find(name), "replica": replica}))

    async def rollback(self, name: str, revision: int | None = None) -> ServiceStatus:
        """Withdraw a canary, or else serve an earlier revision again: by default, the one before this."""
        name = await self._find(name, own=True)
        await launch(self._follow("rollback", {"name": name, "revision": revision}), name, logs=False)
        return await self._first([name])

    async def set_traffic(self, name: str, percent: float) -> ServiceStatus:
        """Give the canary this share of the calls, and hold it there."""
        check_traffic(percent)
        return await self._change_canary("set_traffic", name, percent=percent)

    async def promote(self, name: str) -> ServiceStatus:
        """Make the canary the serving revision."""
        return await self._change_canary("promote", name)

    async def _change_canary(self, operation: str, name: str, **arguments: Any) -> ServiceStatus:
        service = await self._first(await asyncio.to_thread(own_names, name))
        await self._operate(
            operation, {"name": service.name, "revision": canary_of(service).number, **arguments}
        )
        return await self._first([service.name])

    async def wait(
        self, name: str, *, revision: int | None = None, timeout: float | None = None
    ) -> ServiceStatus:
        """Wait for a deploy to end, an automatic canary's too, and raise if it has failed."""
        check_amount(timeout, "timeout")
        revision = None if revision is None else whole_number("revision", revision)
        return await settled(self.watch(name), name, revision, timeout)

    async def teardown(self, name: str, purge: bool = False) -> None:
        """With `purge`, the service is forgotten even if cleaning up fails."""
        await self._remove(await self._find(name, own=True), purge=purge)

    async def jobs(
        self, name: str | None = None, *, limit: int = 100, state: State | None = None
    ) -> list[Job[Any, Awaited]]:
        """The newest jobs of one service, which may be gone by now, or of all."""
        if state is not None and state not in get_args(State):
            raise ValueError(f"state must be one of {', '.join(get_args(State))}, not {state!r:.80}")
        filters = {"limit": whole_number("limit", limit)} | ({"state": state} if state else {})
        return [self._job(row) for row in await self._about_jobs("jobs.list", name, filters)]

    async def _job_totals(self, name: str | None) -> dict[str, int]:
        return dict(await self._about_jobs("jobs.totals", name, {}))

    async def _about_jobs(self, operation: str, name: str | None, arguments: Mapping[str, Any]) -> Any:
        """The answer for the first service that `name` may mean and that has any."""
        for candidate in [None] if name is None else await asyncio.to_thread(lookup_names, name):
            if answer := await self._operate(operation, {"name": candidate, **arguments}):
                break
        return answer

    async def job(self, job_id: str, *, serialization: Serialization | None = None) -> Job[Any, Awaited]:
        """A pickled result is loaded only with `serialization="pickle"`."""
        return self._job(await self._operate("jobs.get", {"id": job_id}), serialization == "pickle")

    async def schedules(self, name: str | None = None) -> list["Schedule"]:
        """Those of one service, or of all."""
        service, rows = name and await self._find(name), await self._schedule_rows(self.namespace)
        from aiokt.wire.schema.schedules import Schedule

        return [Schedule.of(row) for row in rows if service in (None, row["service"])]

    async def unschedule(self, name: str, *, service: str | None = None) -> None:
        """The jobs that it has spawned go on. `service` is needed if several have a schedule of that name."""
        schedules = await self.schedules(service)
        if not (services := [each.service for each in schedules if each.name == name]):
            known = ", ".join(dict.fromkeys(each.name for each in schedules)) or "none"
            raise JobNotFound(f"{service or self.namespace} has no schedule {name!r:.100}; it has {known}")
        if len(services) > 1:
            raise ValueError(f"{' and '.join(services)} each have a schedule {name}; name the service too")
        await self._operate("schedules.delete", {"name": services[0], "schedule": name})

    async def _schedule_rows(self, namespace: str) -> list[dict[str, Any]]:
        require_feature((await self._session(namespace)).welcome, "schedules", "schedules")
        return list(await self._operate("schedules.list", {}, namespace))

    def _job(self, row: dict[str, Any], unpickle: bool = False) -> Job[Any, Awaited]:
        return Job(self, self.namespace, row, True, unpickle)

    async def batches(self, name: str | None = None, *, limit: int = 100) -> list[Batch[Any, Awaited]]:
        """The newest batches of one service, which may be gone by now, or of all."""
        limit = whole_number("limit", limit)
        for service in [None] if name is None else await asyncio.to_thread(lookup_names, name):
            if rows := await self._operate("batches.list", {"service": service, "limit": limit}):
                return [Batch(self, self.namespace, row, True, False) for row in rows]
        return []

    async def batch(self, name: str, *, serialization: Serialization | None = None) -> Batch[Any, Awaited]:
        """Pickled results are loaded only with `serialization="pickle"`."""
        row = await self._operate("batches.get", {"batch": name})
        return Batch(self, self.namespace, row, True, serialization == "pickle")

    async def _change(self, operation: str, name: str, **arguments: Any) -> None:
        await self._operate(operation, {"name": await self._find(name, own=True), **arguments})

    async def _remove(self, name: str, namespace: str | None = None, *, purge: bool = False) -> None:
        await self._operate("teardown", {"name": name, "purge": purge}, namespace)

    async def _release(self, name: str, namespace: str | None = None) -> bool:
        """Remove an ephemeral service. False if a plain deploy has taken it over."""
        if await repeating.was_stopped(self._locator, namespace or self.namespace):
            return True
        return bool(await self._operate("release", {"name": name}, namespace))

    async def _describe(self, name: str, namespace: str | None = None) -> Description:
        return dataclass_codec.load(
            Description, await self._operate("describe", {"name": name}, namespace), strict=False
        )

    async def _find(self, name: str, *, own: bool = False) -> str:
        """The service that `name` means. With `own`, never someone else's."""
        names = await asyncio.to_thread(own_names if own else lookup_names, name)
        return names[0] if len(names) == 1 else (await self._first(names)).name

    async def _first(self, names: Sequence[str], namespace: str | None = None) -> ServiceStatus:
        """Of the first of these exact names that is a service's."""
        for name in names:
            with contextlib.suppress(ServiceNotFound):
                return self._status(await self._operate("status", {"name": name}, namespace))
        raise ServiceNotFound(
            f"the namespace {namespace or self.namespace} has no service named {' or '.join(names)}; "
            "`kt list` shows those that it has"
        )

    def _status(self, data: Any) -> ServiceStatus:
        status = dataclass_codec.load(ServiceStatus, data, strict=False)
        return replace(status, endpoint=f"{self._public_url}{status.endpoint}")

    def _new_session(self, key: "SessionKey") -> "ClientSession":
        from aiokt._client.connection.session import ClientSession

        return ClientSession(key, self._locator)

    async def _session(self, namespace: str | None = None, service: str | None = None) -> "ClientSession":
        """This loop's session with the service's gateway, once it has a link."""
        await load_connection(self._locator, namespace or self.namespace)
        from aiokt._client.connection.session import session_for

        find = functools.partial(session_for, self, namespace or self.namespace, service)
        while not await (session := find()).ready() or session is not find():  # a welcome tells of shards
            pass
        self._public_url = session.address.public_url.rstrip("/")
        return session

    async def _operate(self, name: str, arguments: dict[str, Any], namespace: str | None = None) -> Any:
        return await repeating.operate(self, namespace, name, arguments)

    def _follow(
        self, name: str, arguments: dict[str, Any], namespace: str | None = None
    ) -> AsyncGenerator[Any, None]:
        return repeating.follow(self, namespace, name, arguments)

    async def _upload(self, blobs: Mapping[str, "Openable | bytes"], namespace: str | None = None) -> None:
        """The next gateway is asked afresh what it lacks, so only a file that was half sent is sent twice."""
        from aiokt.wire.storage.blobs import push

        operate = functools.partial(self._operate, namespace=namespace)
        await repeating.repeat(self, namespace, lambda _: push(operate, blobs))


def _write_logs(directory: Path, replicas: dict[str, list[str]]) -> list[Path]:
    directory = directory.expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    files = {directory / f"{Path(replica).name}.log": lines for replica, lines in replicas.items()}
    for file, lines in files.items():
        file.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
    return sorted(files)

"""Comparing declared services with those that run, and deploying them together."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from aiokt._client.client import AsyncClient
from aiokt._client.deploy.mounts import foreseen_mounts
from aiokt._client.rollouts import candidate_of
from aiokt._declared.difference import Change, changes
from aiokt._declared.documents import only_documents
from aiokt._declared.schedules import apply_schedules, schedule_changes
from aiokt._declared.service import Packaged
from aiokt._resources.logging_config import LevelFilter
from aiokt._resources.secret import Secret
from aiokt._resources.volume import Volume
from aiokt._tasks import task_group
from aiokt.wire.errors import SecretNotFound, ServiceNotFound
from aiokt.wire.schema.spec import SecretRef, ServiceSpec, VolumeRef
from aiokt.wire.schema.status import Description, ServiceStatus

_HOPELESS = ("unavailable", "stopping")
_NO_DEPLOY = ("keep", "reschedule")


@dataclass
class Outcome:
    """What is to become, or has become, of one service."""

    name: str
    namespace: str
    action: str  # "create", "update", "reschedule", "keep" or "remove"
    changes: list[Change] = field(default_factory=list)
    # Then "starting", and "deployed", "accepted", "canary", "unchanged", "failed", "skipped" or "removed".
    state: str = "pending"
    detail: str | None = None
    revision: int | None = None
    endpoint: str | None = None
    unsent: list[str] = field(default_factory=list)  # documents, in which alone it differs
    if_changed: bool = False  # a deploy may be under way that asks for the same, and need not start again


Listener = Callable[[Outcome, dict[str, Any]], None]  # told of each change, and of each event of a launch


async def launch(
    client: AsyncClient, service: Packaged, **manner: Any
) -> AsyncGenerator[dict[str, Any], None]:
    """Deploy, and give the events of the `deploy` operation. `manner` is as for `submit`."""
    for warning in service.package.warnings:
        yield {"warning": warning}
    level = LevelFilter((shown := service.compute.logging_config).level)
    _, events = await service.submit(client, **manner)
    async with contextlib.aclosing(events):
        async for event in events:
            if not shown.include_events:
                event.pop("progress", None)
            lines = [each for each in event.pop("lines", ()) if level.passes(each["replica"], each["text"])]
            yield event | {"lines": lines} if lines and shown.stream_logs is not False else event


async def compare(client: AsyncClient, service: Packaged, *, always: bool) -> Outcome:
    """What deploying would do. It changes nothing, and raises if a secret or a volume is missing."""
    for name in service.stand_ins:
        if await _describe(client, service.namespace, name):
            return Outcome(name, service.namespace, "keep")
    wanted = await _foreseen(client, service)
    current = await _describe(client, service.namespace, service.name)
    rescheduled = await schedule_changes(client, service)
    if current is None:
        return Outcome(service.name, service.namespace, "create", changes(None, wanted) + rescheduled)
    spec, status = current.spec, current.status
    if status.revision and not spec.autoscaling:  # `kt scale` leaves the spec as it was
        spec = replace(spec, replicas=status.desired_replicas)
    differences = changes(spec, wanted)
    if status.state in _HOPELESS or status.revision is None:
        differences.append(Change("state", status.state, "ready"))
    if status.lost_files:
        differences.append(Change("files", "lost by the gateway", "sent again"))
    unsent = []
    if not always and [each.key for each in differences] == ["code.manifest"]:
        unsent = await only_documents(client, service, spec)
        differences = [] if unsent else differences
    other = _other_deploy(status)
    if other and not differences:  # it must not come to serve, nor pass for this file's outcome
        differences.append(Change("last deploy", other, "this one"))
    action = "update" if differences or always else "reschedule" if rescheduled else "keep"
    may_stand = bool(other) and not always and status.state not in _HOPELESS and spec == current.spec
    return Outcome(
        service.name,
        service.namespace,
        action,
        differences + rescheduled,
        unsent=unsent,
        if_changed=may_stand,
    )


def _other_deploy(status: ServiceStatus) -> str | None:
    """The last deploy, if that is not the one that serves."""
    if (candidate := candidate_of(status)) is not None:
        return f"revision {candidate.number}, a {candidate.state}"
    return status.failure and status.failure.partition(":")[0]


async def orphans(client: AsyncClient, owner: str, declared: Sequence[str]) -> list[Outcome]:
    """The services that a file once declared, and no longer does."""
    return [
        Outcome(service.name, service.namespace, "remove")
        for service in await client.services()
        if service.owner == owner and service.name not in declared
    ]


class Rollout:
    """Deploys services at once, but each only after those that it needs. One that fails stops no other."""

    def __init__(
        self, client: AsyncClient, listener: Listener, *, traffic: float | None = None, wait: bool = True
    ) -> None:
        self._traffic = traffic
        self._wait = wait
        self._needed: set[str] = set()  # these are waited for in any case
        self._unfinished = False  # an old revision still serves beside a new one
        self._client = client
        self._listener = listener
        self._settled: dict[str, anyio.Event] = {}
        self._serving: set[str] = set()
        self.errors: dict[str, Exception] = {}

    async def run(
        self, services: Sequence[Packaged], outcomes: Sequence[Outcome], orphans: Sequence[Outcome]
    ) -> None:
        self._settled = {service.name: anyio.Event() for service in services}
        self._needed = {name for service in services for name in service.needs}
        async with task_group() as tasks:
            for service, outcome in zip(services, outcomes, strict=True):
                tasks.start_soon(self._settle_and_signal, service, outcome)
        for orphan in orphans:
            if self.errors or self._unfinished:  # an old revision that still serves may need it
                self._tell(
                    orphan, "skipped", f"kept, since a deploy {'failed' if self.errors else 'goes on'}"
                )
            else:
                await self._client._remove(orphan.name, orphan.namespace)
                self._tell(orphan, "removed", None)

    async def _settle_and_signal(self, service: Packaged, outcome: Outcome) -> None:
        if await self._settle(service, outcome):
            self._serving.add(service.name)
        self._settled[service.name].set()

    async def _settle(self, service: Packaged, outcome: Outcome) -> bool:
        try:
            if outcome.action in _NO_DEPLOY and service.compute.secrets and not service.stand_ins:
                await self._notice_new_secrets(service, outcome)
            if outcome.action not in _NO_DEPLOY:
                if not await self._needs_are_met(service, outcome):
                    return False
                self._tell(outcome, "starting", "sending code")
                wait = self._wait or service.name in self._needed
                events = launch(
                    self._client, service, if_changed=outcome.if_changed, traffic=self._traffic, wait=wait
                )
                async with contextlib.aclosing(events):
                    async for event in events:
                        self._tell(outcome, "starting", event.get("progress", outcome.detail), event)
                outcome.revision = event["done"]["revision"]
            if outcome.action != "keep":
                await apply_schedules(self._client, service)
            status = await self._client._first([outcome.name], outcome.namespace)
        except Exception as error:
            self.errors[service.name] = error
            self._tell(outcome, "failed", str(error))
            return False
        outcome.revision, outcome.endpoint = outcome.revision or status.revision, status.endpoint
        state = "unchanged" if outcome.action == "keep" else "deployed"
        if (outcome.revision or 0) > (status.revision or 0):
            candidate, self._unfinished = candidate_of(status), True
            state = "canary" if candidate and candidate.state == "canary" else "accepted"
        self._tell(outcome, state, None)
        return True

    async def _notice_new_secrets(self, service: Packaged, outcome: Outcome) -> None:
        """Only storing a secret shows whether its values are new."""
        for secret in service.compute.secrets:
            await secret._provide(self._client, service.namespace)
        again = await compare(self._client, service, always=False)
        outcome.action, outcome.changes, outcome.if_changed = again.action, again.changes, again.if_changed

    async def _needs_are_met(self, service: Packaged, outcome: Outcome) -> bool:
        for name in sorted(service.needs & self._settled.keys()):
            self._tell(outcome, "pending", f"waiting for {name}")
            await self._settled[name].wait()
            if name not in self._serving:
                self._tell(outcome, "skipped", f"it needs {name}")
                return False
        return True

    def _tell(
        self, outcome: Outcome, state: str, detail: str | None, event: dict[str, Any] | None = None
    ) -> None:
        outcome.state, outcome.detail = state, detail
        self._listener(outcome, event or {})


async def _describe(client: AsyncClient, namespace: str, name: str) -> Description | None:
    try:
        return await client._describe(name, namespace)
    except ServiceNotFound:
        return None


async def _foreseen(client: AsyncClient, service: Packaged) -> ServiceSpec:
    """The spec that `launch` would send, worked out without creating secrets or volumes."""
    compute, namespace = service.compute, service.namespace
    spec = await asyncio.to_thread(service.draft)
    secrets = [await _secret(client, namespace, secret) for secret in compute.secrets]
    volumes = [await _volume(client, namespace, volume) for volume in compute.volumes]
    pod = replace(spec.pod, secrets=tuple(secrets), volumes=tuple(volumes))
    return replace(spec, pod=pod, mounts=await foreseen_mounts(client, namespace, service.name, spec.mounts))


async def _secret(client: AsyncClient, namespace: str, secret: Secret) -> SecretRef:
    if not secret._has_source:
        return await secret._provide(client, namespace)
    _, mount_path = await asyncio.to_thread(secret._read)
    try:
        version = (await client._operate("secrets.get", {"name": secret.name}, namespace))["version"]
    except SecretNotFound:
        version = ""
    return SecretRef(secret.name, version, mount_path)


async def _volume(client: AsyncClient, namespace: str, volume: Volume) -> VolumeRef:
    return await volume._provide(client, namespace) if volume.size is None else volume._reference()

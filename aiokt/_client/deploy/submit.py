"""Deploying: package the target while the gateway starts, send what it lacks, and follow the launch."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from aiokt._client.client import AsyncClient
from aiokt._client.connection.features import require_feature
from aiokt._client.connection.locators import is_loopback
from aiokt._client.console.launch import launch
from aiokt._client.console.output import notice
from aiokt._client.deploy.displaced import note_deploy, note_reuse
from aiokt._client.deploy.mounts import provide_mounts
from aiokt._client.deploy.uploads import BlobUpload
from aiokt._client.options import if_set
from aiokt._client.service import CommandTarget, NoTarget, ServiceRef, interface_of, load_call_path
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import SerializationError, ServiceNotFound, StartupError
from aiokt.wire.host.servers import essentials
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.rules import check_traffic
from aiokt.wire.schema.spec import Host, ServiceSpec

if TYPE_CHECKING:
    from aiokt._code import Package
    from aiokt._resources.compute import Compute


class DeployOptions(NamedTuple):
    """The arguments of `to`."""

    compute: "Compute"
    init_args: dict[str, Any] | None = None
    stream_logs: bool | None = None
    get_if_exists: bool = False
    reload_prefixes: Sequence[str] = ()
    dryrun: bool = False
    client: AsyncClient | None = None
    if_changed: bool = False
    keep_state: bool = False
    traffic: float | None = None
    wait: bool = True
    verbosity: str | None = None


@dataclass(frozen=True)
class DeployBundle:
    """All that a deploy sends, put together with no word to the gateway."""

    name: str
    namespace: str
    compute: "Compute"
    serialization: str
    package: "Package"
    host: Host
    owner: str | None = None  # the services file that declares it
    keep_state: bool = False

    @classmethod
    def pack(cls, service: ServiceRef, order: DeployOptions, namespace: str) -> Self:
        """All that reads files or imports libraries. Blocks."""
        from aiokt import _code
        from aiokt.wire.codecs import encode

        target: Any = service.target
        if isinstance(target, CommandTarget):
            package = _code.package_command(
                target.words, port=target.port, health_check=target.health_check, directory=target.directory
            )
        elif isinstance(target, NoTarget):
            package = _code.package_pool()
        else:
            kind: Any = service.kind
            package = _code.package(target, kind, freeze=order.compute.freeze)
        if order.init_args:
            package = _with_init_args(package, service, order)
        if service.serialization == "pickle":
            encode(None, "pickle")  # imports the codec
        name = service.own_name(order.reload_prefixes)
        host, codec = _code.host(package.root), service.serialization
        return cls(name, namespace, order.compute, codec, package, host, keep_state=order.keep_state)

    def draft(self) -> ServiceSpec:
        """The spec, with secrets and volumes as this process knows them. Blocks."""
        return self._completed(self.compute._spec(self.package.code))

    async def submit(
        self,
        client: AsyncClient,
        *,
        ephemeral: bool = False,
        follow: bool = False,
        if_changed: bool = False,
        traffic: float | None = None,
        wait: bool = True,
    ) -> tuple[ServiceSpec, AsyncGenerator[Any, None]]:
        """Upload, and give the spec and the gateway's reports up to `{"done": ...}`. Reading them deploys.

        With `follow`, the service's lines go on from there until it ends.
        """
        spec, blobs = await self.compute._prepare(client, self.namespace, self.package.code)
        mounts = await provide_mounts(client, self.namespace, self.name, spec.mounts)
        spec = self._completed(replace(spec, mounts=mounts))
        upload = BlobUpload(client, self.namespace, self.package.blobs | blobs)
        await upload.send(spec.code.manifest)
        session = await client._session(self.namespace)
        manner = ({} if traffic is None else {"traffic": traffic}) | ({} if wait else {"wait": False})
        for is_used, feature, use in [
            (spec.code.target.kind == "pool", "pools", "pools"),
            (spec.keep_state or spec.serving.preload, "editing", "keep_state or preload"),
            (spec.serving.routes, "routes", "routes"),
            (spec.needs_reports, "reports", "kt.report"),
            (manner or spec.serving.update == "canary", "canaries", "canaries, and no deploy without a wait"),
        ]:
            if is_used:
                require_feature(session.welcome, feature, use)
        if "epoch" not in session.welcome:  # a gateway of the first release, which would refuse the field
            spec = replace(spec, code=replace(spec.code, argv=None))
        arguments = {
            "name": self.name,
            "spec": dataclass_codec.dump(spec),
            "ephemeral": ephemeral,
            "follow": follow,
            **if_set(if_changed=if_changed),
            **manner,
        }
        arguments |= await host_argument(client, self.namespace, self.host)
        return spec, self._explained(
            upload.follow(lambda: client._follow("deploy", arguments, self.namespace))
        )

    async def _explained(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Say why the service lacks a module or a file, if that is because it was not sent."""
        left_out, is_command = self.package.left_out, self.package.code.target.kind == "app"
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event
                    for line in event.get("lines", ()) if is_command else ():  # it has no other errors
                        if left_out and (reason := left_out.explain(line["text"])):
                            yield {"warning": reason}
        except StartupError as error:
            if left_out and (reason := left_out.explain(str(error))):
                error.args = (f"{error}\n{reason}",)
            raise

    def _completed(self, spec: ServiceSpec) -> ServiceSpec:
        codec = self.serialization
        allowed = tuple(dict.fromkeys([*spec.allowed_serialization, codec]))
        spec = replace(spec, serialization=codec, allowed_serialization=allowed, owner=self.owner)
        spec = replace(spec, keep_state=self.keep_state)
        check_spec(spec)
        return spec


async def host_argument(client: AsyncClient, namespace: str, host: Host) -> dict[str, Any]:
    """Only a local gateway takes one. The environment holds the user's keys, which stay on this machine."""
    session = await client._session(namespace)
    if session.welcome.get("backend") != "local":
        return {}
    env = host.env if is_loopback(session.address.url) else essentials(host.env)
    return {"host": dataclass_codec.dump(replace(host, env=env))}


async def deploy(service: ServiceRef, order: DeployOptions) -> None:
    client, namespace = await asyncio.to_thread(destination, service, order)
    if order.dryrun:
        spec = await asyncio.to_thread(lambda: DeployBundle.pack(service, order, namespace).draft())
        service.compute, service.spec, service.init_args = order.compute, spec, order.init_args
        return
    if order.get_if_exists:
        with contextlib.suppress(ServiceNotFound):
            await service.find(client, namespace, order.reload_prefixes)
            service.compute = service.spec = service.deployed = None
            service.reload_prefixes = order.reload_prefixes or service.reload_prefixes
            note_reuse(service)
            return

    await asyncio.to_thread(_import_tasks)
    from aiokt._tasks import task_group

    async with task_group() as tasks:
        tasks.start_soon(client._session, namespace)
        bundle = await asyncio.to_thread(DeployBundle.pack, service, order, namespace)
    await load_call_path()
    name = bundle.name
    for warning in bundle.package.warnings:
        notice(f"warning: {name}: {warning}")
    spec, events = await bundle.submit(
        client,
        ephemeral=service.ephemeral,
        if_changed=order.if_changed,
        traffic=order.traffic,
        wait=order.wait,
    )
    service.shown = shown = order.compute.logging_config
    logs = next(
        wish for wish in (order.stream_logs, shown.stream_logs, service.stream_logs) if wish is not None
    )
    if order.verbosity is not None:
        logs, shown = logs and order.verbosity != "critical", replace(shown, level=order.verbosity)
    if not service.resolved:  # even a launch that fails may leave something to tear down
        service.client, service.namespace, service.deployed = client, namespace, name
    info = await launch(events, name, logs=logs, shown=shown)
    if not (order.wait or info.interface.methods):  # no worker has described it yet
        info = replace(info, interface=interface_of(service.target, service.kind))
    service.settle(client, info)
    service.compute = order.compute._bound(client, namespace, name)
    service.spec, service.init_args, service.deployed = spec, order.init_args, name
    service.left_out = bundle.package.left_out
    note_deploy(service, spec.code)


@functools.cache
def _import_tasks() -> None:
    from aiokt._tasks import load_backend

    load_backend()


def destination(service: ServiceRef, order: DeployOptions) -> tuple[AsyncClient, str]:
    """Check an order, and give the client and the namespace that it goes to. Blocks."""
    _check(service, order)
    order.compute._check_kubeconfig()
    client = service.read_settings(order.client)
    return client, order.compute.namespace or service.namespace or client.namespace


def _check(service: ServiceRef, order: DeployOptions) -> None:
    if os.environ.get("AIOKT_IMPORTING"):
        raise StartupError(
            "this module deploys a service while a worker is importing it, which would never end. "
            'Move the deploy under `if __name__ == "__main__":`'
        )
    if service.target is None:
        raise ValueError(
            f"this handle has only the name of {service.name}; to deploy, make one from the object"
        )
    if not hasattr(order.compute, "_prepare"):
        raise TypeError(f"a deploy needs a kt.Compute, as in .to(kt.Compute(cpus=1)), not {order.compute!r}")
    for flag, value in {"keep_state": order.keep_state, "wait": order.wait}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{flag} must be True or False, not {value!r}")
    if order.traffic is not None:
        check_traffic(order.traffic)
    if order.init_args is None:
        return
    if not isinstance(order.init_args, dict) or not all(isinstance(key, str) for key in order.init_args):
        raise TypeError(f"init_args must be a dict of keyword arguments, not {order.init_args!r:.80}")
    if order.init_args and service.kind != "cls":
        raise TypeError("init_args go to a class's constructor, so only kt.cls takes them")


def _with_init_args(package: "Package", service: ServiceRef, order: DeployOptions) -> "Package":
    from aiokt._client.data.refs import noting_refs
    from aiokt.wire.codecs import encode
    from aiokt.wire.storage.blobs import digest_of

    codec = "pickle" if service.serialization == "pickle" else "msgpack"
    with noting_refs() as refs:
        try:
            blob = encode(order.init_args, codec, root="init_args", inline=True)
        except SerializationError:
            if codec == "pickle" or "pickle" not in order.compute._spec(package.code).allowed_serialization:
                raise
            codec = "pickle"
            blob = encode(order.init_args, codec, root="init_args", inline=True)
    assert isinstance(blob, bytes)
    digest = digest_of(blob)
    code = replace(package.code, init_args=digest, init_codec=codec, refs=tuple(refs))
    return replace(package, code=code, blobs=package.blobs | {digest: blob})

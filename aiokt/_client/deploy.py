"""Deploying: package the target while the gateway starts, send what it lacks, and follow the launch."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiokt._client.client import AsyncClient
from aiokt._client.launch import launch
from aiokt._client.output import notice
from aiokt._client.service import Command, Service
from aiokt._config import config
from aiokt.wire import shapes
from aiokt.wire.checks import check_spec
from aiokt.wire.errors import SerializationError, ServiceNotFound, StartupError
from aiokt.wire.spec import Code, Host, ServiceSpec

if TYPE_CHECKING:
    from aiokt._code import Package
    from aiokt._resources.compute import Compute


@dataclass(frozen=True)
class Order:
    """The arguments of `to`."""

    compute: "Compute"
    init_args: dict[str, Any] | None = None
    stream_logs: bool | None = None
    get_if_exists: bool = False
    reload_prefixes: Sequence[str] = ()
    dryrun: bool = False
    client: AsyncClient | None = None


async def deploy(service: Service, order: Order) -> None:
    _check(service, order)
    client = await asyncio.to_thread(_choose_client, service, order)
    namespace = order.compute.namespace or service.namespace or client.namespace
    if order.get_if_exists and not order.dryrun:
        with contextlib.suppress(ServiceNotFound):
            await service.find(client, namespace, order.reload_prefixes)
            service.compute = service.spec = service.deployed = None
            service.reload_prefixes = order.reload_prefixes or service.reload_prefixes
            return
    packing = asyncio.to_thread(_pack, service, order)
    if order.dryrun:
        _, package, _ = await packing
        spec = await asyncio.to_thread(order.compute._spec, package.code)
        service.compute, service.spec = order.compute, _with_serialization(spec, service.serialization)
        service.init_args = order.init_args
        return

    connecting = asyncio.create_task(client._session(namespace))
    try:
        name, package, host = await packing
        await connecting
    finally:
        connecting.cancel()
        connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
    for warning in package.warnings:
        notice(f"warning: {name}: {warning}")
    spec, blobs = await order.compute._prepare(client, namespace, package.code)
    spec = _with_serialization(spec, service.serialization)
    events = submit(
        client, namespace, name, spec, {**package.blobs, **blobs}, host, ephemeral=service.ephemeral
    )
    logs = service.stream_logs if order.stream_logs is None else order.stream_logs
    if not service.resolved:  # even a launch that fails may leave something to tear down
        service.client, service.namespace, service.deployed = client, namespace, name
    service.settle(client, await launch(events, name, logs=logs))
    service.compute = order.compute._bound(client, namespace, name)
    service.spec, service.init_args, service.deployed = spec, order.init_args, name


async def submit(
    client: AsyncClient,
    namespace: str | None,
    name: str,
    spec: ServiceSpec,
    blobs: Mapping[str, Path | bytes],
    host: Host,
    *,
    ephemeral: bool = False,
    follow: bool = False,
) -> AsyncGenerator[Any, None]:
    """Upload and deploy. Gives the gateway's reports, up to `{"done": ...}`.

    With `follow`, the service's lines go on from there until it ends.
    """
    from aiokt.wire.blobs import push

    await push(functools.partial(client._operate, namespace=namespace), blobs)
    arguments = {"name": name, "spec": shapes.dump(spec), "ephemeral": ephemeral, "follow": follow}
    if (await client._session(namespace)).welcome.get("backend") == "local":
        arguments["host"] = shapes.dump(host)
    async with contextlib.aclosing(client._follow("deploy", arguments, namespace)) as events:
        async for event in events:
            yield event


def _check(service: Service, order: Order) -> None:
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
    if order.init_args is None:
        return
    if not isinstance(order.init_args, dict) or not all(isinstance(key, str) for key in order.init_args):
        raise TypeError(f"init_args must be a dict of keyword arguments, not {order.init_args!r:.80}")
    if order.init_args and service.kind != "cls":
        raise TypeError("init_args go to a class's constructor, so only kt.cls takes them")


def _choose_client(service: Service, order: Order) -> AsyncClient:
    if wanted := order.compute.kubeconfig_path:
        used = config.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        if (
            config.backend != "kubernetes"
            or Path(wanted).expanduser().resolve() != Path(used).expanduser().resolve()
        ):
            raise ValueError(
                f"kubeconfig_path is {wanted}, which is not the cluster that the settings name. "
                "Set kt.config.kubeconfig and kt.config.backend, or run `kt connect`"
            )
    return service.read_settings(order.client)


def _pack(service: Service, order: Order) -> tuple[str, "Package", Host]:
    """All that reads files or imports libraries."""
    from aiokt import _code
    from aiokt.wire.codecs import encode

    target: Any = service.target
    if isinstance(target, Command):
        package = _code.package_command(
            target.words, port=target.port, health_check=target.health_check, directory=target.directory
        )
    else:
        kind: Any = service.kind
        package = _code.package(target, kind, freeze=order.compute.freeze)
    if order.init_args:
        package = replace(package, code=_with_init_args(package, service, order))
    if service.serialization == "pickle":
        encode(None, "pickle")  # imports the codec
    return service.own_name(order.reload_prefixes), package, _code.host(package.root)


def _with_init_args(package: "Package", service: Service, order: Order) -> Code:
    from aiokt.wire.blobs import digest_of
    from aiokt.wire.codecs import encode

    codec = "pickle" if service.serialization == "pickle" else "msgpack"
    try:
        blob = encode(order.init_args, codec, root="init_args", inline=True)
    except SerializationError:
        if codec == "pickle" or "pickle" not in order.compute._spec(package.code).allowed_serialization:
            raise
        codec = "pickle"
        blob = encode(order.init_args, codec, root="init_args", inline=True)
    assert isinstance(blob, bytes)
    package.blobs[digest := digest_of(blob)] = blob
    return replace(package.code, init_args=digest, init_codec=codec)


def _with_serialization(spec: ServiceSpec, codec: str) -> ServiceSpec:
    allowed = tuple(dict.fromkeys([*spec.allowed_serialization, codec]))
    check_spec(spec := replace(spec, serialization=codec, allowed_serialization=allowed))
    return spec

"""Operations on secrets, volumes and images."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, SecretNotFound
from aiokt.wire.schema.rules import check_name, check_secret, check_volume
from aiokt.wire.schema.spec import ImageStep
from aiokt_gateway.backends.base import VolumeInfo
from aiokt_gateway.control.table import unreadable
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.deploys import deploy
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.log_runs import Position


@operation("secrets.put", scope="deploy", audited="name override")
async def put_secret(
    context: OperationContext,
    name: str,
    values: dict[str, bytes | str],
    mount_path: str | None = None,
    provider: str | None = None,
    override: bool = False,
) -> Any:
    encoded = {
        key: value.encode(errors="surrogatepass") if isinstance(value, str) else value
        for key, value in values.items()
    }
    check_name(name, "a secret's name")
    check_secret(encoded, mount_path)
    if provider is not None:
        check_name(provider, "provider")
    secrets = context.gateway.backend.secrets
    if not override:
        with contextlib.suppress(SecretNotFound):
            stored, stored_values = await secrets.get(context.namespace, name)
            if stored_values == encoded:
                return dataclass_codec.dump(stored)
            raise ValueError(f"the secret {name!r} exists with other values; to replace them, use override")
    return dataclass_codec.dump(await secrets.put(context.namespace, name, encoded, mount_path, provider))


@operation("secrets.get", scope="deploy", audited="name reveal")
async def get_secret(context: OperationContext, name: str, reveal: bool = False) -> Any:
    check_name(name, "a secret's name")
    info, values = await context.gateway.backend.secrets.get(context.namespace, name)
    shown = {key: value.decode(errors="backslashreplace") for key, value in values.items()}
    return dataclass_codec.dump(info) | ({"values": shown} if reveal else {})


@operation("secrets.list", scope="deploy")
async def list_secrets(context: OperationContext) -> Any:
    return dataclass_codec.dump(await context.gateway.backend.secrets.all(context.namespace))


@operation("secrets.delete", scope="deploy", audited="name")
async def delete_secret(context: OperationContext, name: str) -> None:
    check_name(name, "a secret's name")
    await context.gateway.backend.secrets.delete(context.namespace, name)


@operation("volumes.create", scope="deploy", audited="name size")
async def create_volume(
    context: OperationContext,
    name: str,
    size: str,
    mount_path: str,
    access_mode: str | None = None,
    storage_class: str | None = None,
) -> Any:
    check_name(name, "a volume's name")
    check_volume(size, mount_path, access_mode, storage_class)
    volume = VolumeInfo(name, size, mount_path, access_mode, storage_class)
    return dataclass_codec.dump(await context.gateway.backend.volumes.create(context.namespace, volume))


@operation("volumes.get", scope="deploy")
async def get_volume(context: OperationContext, name: str) -> Any:
    check_name(name, "a volume's name")
    return dataclass_codec.dump(await context.gateway.backend.volumes.get(context.namespace, name))


@operation("volumes.list", scope="deploy")
async def list_volumes(context: OperationContext) -> Any:
    return dataclass_codec.dump(await context.gateway.backend.volumes.all(context.namespace))


@operation("volumes.delete", scope="deploy", audited="name")
async def delete_volume(context: OperationContext, name: str) -> None:
    check_name(name, "a volume's name")
    controller = context.gateway.controller
    if not controller.has_read(context.namespace):
        raise unreadable(context.namespace)
    users = [
        service
        for service in controller.names_in(context.namespace)
        if (record := controller.record_of(context.key(service)))
        for revision in record.current()
        if any(volume.name == name for volume in revision.spec.pod.volumes)
    ]
    if users:
        listed = ", ".join(sorted(set(users)))
        raise Error(f"the volume {name!r} is in use; first tear down {listed}", status_code=409)
    await context.gateway.backend.volumes.delete(context.namespace, name)


@operation("image.extend", scope="deploy", audited="name")
async def extend_image(
    context: OperationContext,
    name: str,
    steps: tuple[ImageStep, ...],
    id: str | None = None,
    after: Position | None = None,
) -> AsyncGenerator[Any, None]:
    service = context.service(name)
    if (serving := service.serving) is None:
        raise Error(f"{name} is still starting; wait for its deploy to finish", status_code=409)
    pod = serving.spec.pod
    pod = replace(pod, image=replace(pod.image, steps=pod.image.steps + steps))
    async with contextlib.aclosing(
        deploy(
            context,
            name,
            replace(serving.spec, pod=pod),
            serving.host,
            ephemeral=None,
            id=id,
            after=after,
            traffic="all",
        )
    ) as reports:
        async for report in reports:
            yield report

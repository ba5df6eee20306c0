"""The client's side of `aiokt._resources.access.ResourceActions`."""

from typing import Any

from aiokt._client.client import AsyncClient, default_client
from aiokt._client.console.launch import launch
from aiokt._client.volumes import download, list_volume, open_volume_shell, remove_from_volume, upload
from aiokt._config import config
from aiokt._resources.image import Blobs
from aiokt.wire.codecs import dataclass_codec

__all__ = [
    "default_client",
    "download",
    "extend_image",
    "list_volume",
    "open_pod_shell",
    "open_volume_shell",
    "remove_from_volume",
    "upload",
]


async def extend_image(
    client: AsyncClient, namespace: str | None, name: str, steps: Any, blobs: Blobs
) -> None:
    await client._upload(blobs, namespace)
    events = client._follow("image.extend", {"name": name, "steps": dataclass_codec.dump(steps)}, namespace)
    await launch(events, name, logs=config.stream_logs)


async def open_pod_shell(client: AsyncClient, namespace: str, name: str, pod: str) -> int:
    from aiokt._client.shell import open_shell

    return await open_shell(client, namespace, name, pod)

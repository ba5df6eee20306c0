"""Reaching a volume from outside, through a short-lived service that mounts it."""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

from aiokt._client.client import AsyncClient, default_client
from aiokt._client.handles.cls import cls
from aiokt._code.hashes import known_chunk_hashes
from aiokt._resources import values
from aiokt._resources.compute import Compute
from aiokt._resources.copies import list_source, write_copy
from aiokt._resources.transfer import VolumeFiles
from aiokt._resources.trees import TreeWriter, read_tree
from aiokt._resources.volume import Volume
from aiokt._tasks import task_group
from aiokt.wire.errors import LimitExceeded, VersionMismatchError
from aiokt.wire.schema.rules import require


async def upload(volume: Volume, source: str | os.PathLike[str], dest: str | None) -> None:
    path = await asyncio.to_thread(_existing, source)
    destination = _volume_path(_named(dest, path.name), "dest")
    async with _serving(volume) as files:
        if _is_recent(files):
            with contextlib.suppress(LimitExceeded):
                return await _upload_changes(files, path, destination)
        batches = read_tree(path)
        while batch := await asyncio.to_thread(next, batches, None):
            await files.receive(destination, path.name, batch)


async def _upload_changes(files: Any, path: Path, destination: str) -> None:
    async with known_chunk_hashes(str(path)) as known:
        listed = await list_source(path, known=known)

    async def supply(digests: list[str]) -> None:
        await files.supply(digests, await asyncio.to_thread(list, map(listed.read_chunk, digests)))

    packed = await asyncio.to_thread(listed.listing.pack)
    async with files.write(destination, path.name, packed) as wanted, task_group() as tasks:
        async for digests in wanted:
            tasks.start_soon(supply, digests)


async def download(volume: Volume, source: str, dest: str | os.PathLike[str] | None) -> Path:
    source = _volume_path(source, "source")
    name = volume.name if source == "." else posixpath.basename(source)
    destination = _absolute(_named(dest, name))
    async with _serving(volume) as files:
        if _is_recent(files):
            with contextlib.suppress(LimitExceeded):
                async with known_chunk_hashes(str(destination)) as known:
                    packed = await files.listing(source)
                    return await write_copy(packed, files.chunks, destination, name, known=known)
        return await _download_all(files, source, TreeWriter(destination, name))


async def _download_all(files: Any, source: str, writer: TreeWriter) -> Path:
    async with files.send(source) as batches:
        writing: asyncio.Future[None] | None = None
        try:
            async for batch in batches:
                await asyncio.shield(writing := asyncio.ensure_future(asyncio.to_thread(writer.write, batch)))
        finally:
            await asyncio.gather(*filter(None, [writing]), return_exceptions=True)
            await asyncio.to_thread(writer.close)
    return writer.destination


async def list_volume(volume: Volume, path: str) -> list[dict[str, Any]]:
    return list(await _call(volume, "children", _volume_path(path, "path")))


async def remove_from_volume(volume: Volume, path: str, recursive: bool) -> None:
    path = _volume_path(path, "path")
    require(path != ".", "path must name something in the volume; delete() removes all of it")
    await _call(volume, "remove", path, values.flag(recursive, "recursive"))


async def _call(volume: Volume, method: str, *arguments: object) -> Any:
    async with _serving(volume) as files:
        if not _is_recent(files):
            raise VersionMismatchError(
                "this gateway is of an earlier release, which cannot list or remove a volume's files. "
                "`kt install` upgrades a cluster's. A local one is replaced after `kt local stop`"
            )
        return await files.method(method)(*arguments)


def _is_recent(files: Any) -> bool:
    return "listing" in files._service.interface.methods


async def open_volume_shell(volume: Volume, image: str | None) -> int:
    async with _serving(volume, image) as files:
        print(f"The volume {volume.name} is at {await files.path()}", flush=True)
        return int(await files.compute.ssh_async())


@contextlib.asynccontextmanager
async def _serving(volume: Volume, image: str | None = None) -> AsyncIterator[Any]:
    # `freeze` sends no files: every worker has aiokt.
    compute = Compute(volumes=[volume], namespace=volume.namespace, image=image, freeze=True)
    async with cls(VolumeFiles, name="volume-files").ephemeral(
        compute.serving(token_scope=None),
        init_args={"volume": volume.name},
        stream_logs=False,
        client=cast(AsyncClient | None, volume._client) or default_client(),
    ) as files:
        yield files


def _named(dest: str | os.PathLike[str] | None, name: str) -> str:
    """No destination, or one with a trailing slash, is a folder in which the copy keeps its name."""
    given = "" if dest is None else values.text(dest, "dest")
    return given + name if given == "" or given.endswith("/") else given


def _volume_path(path: object, what: str) -> str:
    given = values.text(path, what)
    is_inside = not given.startswith("/") and ".." not in given.split("/") and "\0" not in given
    require(is_inside, f"{what} must be a path relative to the volume's root, with no '..', not {given!r}")
    return posixpath.normpath(given)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _existing(source: str | os.PathLike[str]) -> Path:
    if not ((path := _absolute(source)).is_file() or path.is_dir()):
        raise FileNotFoundError(f"cannot upload {path}: there is no such file or folder")
    return path

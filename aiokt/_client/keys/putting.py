"""Putting: an object is uploaded under the transfer's lease, and only then given its key."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiokt._client.console.transfers import TransferProgress
from aiokt._client.keys.transfer import Transfer, absolute, check_window
from aiokt._client.keys.window import BroadcastWindow
from aiokt.wire.codecs import encode
from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.data.file_reading import list_files
from aiokt.wire.data.upload import upload
from aiokt.wire.data.values import listing_of
from aiokt.wire.errors import DataStoreError
from aiokt.wire.schema.data import new_object_id
from aiokt.wire.schema.keys import KeyKind, check_key_size, normal_key
from aiokt.wire.schema.rules import require
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import DRAFT_SUFFIX, Listing


class _Target(NamedTuple):
    key: str
    kind: KeyKind
    sources: dict[str, str]  # of files, by the path that each is listed under
    top: str = ""  # what filters see before each listed path
    value: Any = None


async def put_all(
    transfer: Transfer, pairs: Sequence[tuple[str, Any]], window: BroadcastWindow | None, *, is_local: bool
) -> None:
    check_window(window)
    require(
        not is_local or transfer.access.own_pod is not None,
        "locale='local' keeps data in the pod that puts it, so it works only inside a service, and for that "
        "service's namespace. From here, use locale='store'",
    )
    targets = await asyncio.to_thread(lambda: [_target(transfer, key, src) for key, src in pairs])
    for target in targets:
        check_key_size(target.key)
    for target in targets:
        with TransferProgress(f"put {target.key}", verbose=transfer.verbose) as progress:
            listed = _value(target) if target.kind == "value" else _files(transfer, target, progress)
            await _store(transfer, target, *await listed, progress, is_local=is_local)
    if window and (keys := [target.key for target in targets if target.kind == "value"]):
        await transfer.meet(window, keys, is_reader=False)


def _target(transfer: Transfer, key: str, src: Any) -> _Target:
    if transfer.is_value(src):
        return _Target(key, "value", {}, value=src)
    if isinstance(src, list | tuple):
        require(bool(src), "src is an empty list")
        return _Target(key, "folder", _side_by_side(list(map(_existing, src)), contents=transfer.contents))
    name = os.path.basename(path := _existing(src))
    inner = normal_key(f"{key}/{name}")
    if not os.path.isdir(path):
        return _Target(inner if transfer.contents else key, "file", {name: path})
    if transfer.contents:
        return _Target(key, "folder", {"": path})
    return _Target(inner, "folder", {"": path}, top=f"{name}/")


def _existing(src: object) -> str:
    is_there = os.path.isfile(path := absolute(src, "src")) or os.path.isdir(path)
    require(is_there, f"Could not locate path to sync up: {path} is no file or folder")
    return path


def _side_by_side(paths: list[str], *, contents: bool) -> dict[str, str]:
    sources: dict[str, str] = {}
    for path in paths:
        is_opened = contents and os.path.isdir(path)
        for each in _entries_of(path) if is_opened else [path]:
            other = sources.setdefault(os.path.basename(each), each)
            require(other == each, f"{other} and {each} would have one name; put them under different keys")
    return sources


def _entries_of(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in os.listdir(folder) if not name.endswith(DRAFT_SUFFIX)]


async def _files(
    transfer: Transfer, target: _Target, progress: TransferProgress
) -> tuple[Listing, Callable[[str], Buffer]]:
    async with transfer.known_hashes(*target.sources.values()) as known:
        files = await list_files(
            target.sources,
            excludes=lambda path: transfer.excludes(target.top + path),
            known=known,
            on_progress=progress.step("read"),
        )
    require(
        target.kind != "file" or bool(files.listing.items), "filter_options leaves out the one file to put"
    )
    return files.listing, files.read_chunk


async def _value(target: _Target) -> tuple[Listing, Callable[[str], Buffer]]:
    payload = await asyncio.to_thread(encode, target.value, "msgpack", root="src")
    listing, chunks = await listing_of(payload, "msgpack")

    def read_chunk(digest: str) -> bytes:
        """The payload is a view of the caller's tensors."""
        if digest_of(data := bytes(chunks[digest])) != digest:
            raise DataStoreError(
                f"the tensors for {target.key!r} changed while they were being sent; put a copy"
            )
        return data

    return listing, read_chunk


async def _store(
    transfer: Transfer,
    target: _Target,
    listing: Listing,
    read_chunk: Callable[[str], Buffer],
    progress: TransferProgress,
    *,
    is_local: bool,
) -> None:
    access, id = transfer.access, new_object_id()
    naming = {"key": target.key, "kind": target.kind, "force": transfer.force}
    terms = {"owner": transfer.owner}
    if not is_local:
        id = await access.gateway(
            "keys.begin", naming | terms | {"listing": await asyncio.to_thread(listing.pack)}
        )
    async with access.nearest() if is_local else contextlib.nullcontext(access.gateway) as operate:
        await upload(operate, id, listing, read_chunk, terms, progress.step("sent"))
    await access.gateway("keys.put", naming | {"id": id})
    progress.size = listing.size

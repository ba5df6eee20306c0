"""Telling when two versions of a project differ only in what is written for people, such as a README."""

import asyncio
import contextlib
import functools
import re
from pathlib import PurePosixPath

from aiokt._client.client import AsyncClient
from aiokt._declared.service import Packaged
from aiokt.wire.errors import ProtocolError
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.blobs import pull
from aiokt.wire.storage.manifest import MAX_MANIFEST_BYTES, parse_manifest

_DOCUMENT = re.compile(r"(readme|changelog|contributing|licen[cs]e)(\.(md|rst|txt))?", re.IGNORECASE)
_NEVER_RUN = ("pyproject.toml", "setup.py", "setup.cfg")  # these name the README for the package index
_SEARCHED_BYTES = 1 << 20


async def only_documents(client: AsyncClient, service: Packaged, old: ServiceSpec) -> list[str]:
    """The files that differ, if nothing suggests that the service reads any. A command may read all."""
    code, digest = service.package.code, old.code.manifest
    if code.target.kind == "app" or not (code.manifest and digest):
        return []
    operate = functools.partial(client._operate, namespace=service.namespace)
    # A gateway of the first release gives no blobs. The deploy mends a lost manifest, or says what is wrong.
    with contextlib.suppress(ProtocolError, OSError, ValueError):
        pieces = [piece[2] async for batch in pull(operate, {digest: MAX_MANIFEST_BYTES}) for piece in batch]
        return await asyncio.to_thread(_unread, service, b"".join(pieces), repr(old.pod.env).encode())
    return []


def _unread(service: Packaged, old_manifest: bytes, settings: bytes) -> list[str]:
    blobs = dict(service.package.blobs)
    manifest = blobs.pop(service.package.code.manifest or "")
    assert isinstance(manifest, bytes)
    entries = parse_manifest(manifest)
    differing = sorted({entry.path for entry in set(entries) ^ set(parse_manifest(old_manifest))})
    if not differing or not all(map(_DOCUMENT.fullmatch, differing)):
        return []
    words = {word for path in map(PurePosixPath, differing) for word in (path.stem, path.suffix) if word}
    mention = re.compile(rf"({'|'.join(map(re.escape, words))})\b".encode(), re.IGNORECASE)
    searched = {entry.digest for entry in entries if not _is_for_people(entry.path)}
    for digest in searched | (blobs.keys() - {entry.digest for entry in entries}):  # with its init_args
        if not isinstance(blob := blobs[digest], bytes):
            with blob.open("rb") as file:
                blob = file.read(_SEARCHED_BYTES)
        if mention.search(blob):
            return []
    return [] if mention.search(settings) else differing


def _is_for_people(path: str) -> bool:
    return path in _NEVER_RUN or path.endswith((".md", ".rst")) or bool(_DOCUMENT.fullmatch(path))

"""Tokens, secrets and volumes, kept as files."""

import asyncio
import base64
import re
import secrets
from dataclasses import asdict
from pathlib import Path

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import SecretNotFound, VolumeNotFound
from aiokt.wire.host.home import OWNER, LocalHome, read_document, write_document
from aiokt.wire.storage.removal import remove_tree
from aiokt_gateway.backends.base import SecretInfo, Token, VolumeInfo

_PLAIN_NAME = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,253}")
_SECRET, _VOLUME = "secret.json", "volume.json"


def inside(root: Path, *names: str) -> Path:
    """The path that `names` lead to, which cannot be outside `root`."""
    for name in names:
        if not _PLAIN_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be a name: use letters, digits, '.', '_' and '-'")
    return root.joinpath(*names)


class TokenFile:
    """Only the running gateway writes it, so memory is never behind."""

    def __init__(self, home: LocalHome) -> None:
        self._home = home
        self._writing = asyncio.Lock()
        if home.owner_token() is None:
            home.save_tokens([*home.tokens(), {**OWNER, "value": secrets.token_urlsafe(32)}])
        self.tokens = [dataclass_codec.load(Token, stored) for stored in home.tokens()]
        for token in self.tokens:
            token.limits.check(token.scope)

    async def replace(self, namespace: str, name: str, *new: Token) -> None:
        async with self._writing:
            tokens = [t for t in self.tokens if (t.namespace, t.name) != (namespace, name)] + list(new)
            await asyncio.to_thread(self._home.save_tokens, dataclass_codec.dump(tokens))
            self.tokens = tokens


class LocalSecrets:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._writing = asyncio.Lock()

    async def put(
        self,
        namespace: str,
        name: str,
        values: dict[str, bytes],
        mount_path: str | None,
        provider: str | None,
    ) -> SecretInfo:
        path = inside(self._root, namespace, name, _SECRET)
        for key in values:
            inside(self._root, key)  # a key may become a file's name
        encoded = {key: base64.b64encode(value).decode() for key, value in values.items()}
        content = {"values": encoded, "mount_path": mount_path, "provider": provider}
        async with self._writing:
            stored = await asyncio.to_thread(read_document, path)
            if stored is None or any(stored[field] != value for field, value in content.items()):
                await asyncio.to_thread(write_document, path, {**content, "version": secrets.token_hex(8)})
            return (await self.get(namespace, name))[0]

    async def get(self, namespace: str, name: str) -> tuple[SecretInfo, dict[str, bytes]]:
        stored = await asyncio.to_thread(read_document, inside(self._root, namespace, name, _SECRET))
        if stored is None:
            raise SecretNotFound(f"There is no secret {name!r} in namespace {namespace!r}")
        values = {key: base64.b64decode(value) for key, value in sorted(stored["values"].items())}
        info = SecretInfo(name, stored["version"], tuple(values), stored["mount_path"], stored["provider"])
        return info, values

    async def all(self, namespace: str) -> list[SecretInfo]:
        async with self._writing:
            names = await asyncio.to_thread(_names, inside(self._root, namespace), _SECRET)
            return [(await self.get(namespace, name))[0] for name in names]

    async def delete(self, namespace: str, name: str) -> None:
        async with self._writing:
            await asyncio.to_thread(remove_tree, inside(self._root, namespace, name))


class LocalVolumes:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._writing = asyncio.Lock()

    def path(self, namespace: str, name: str) -> Path:
        """Where its files are."""
        return inside(self._root, namespace, name, "data")

    async def create(self, namespace: str, volume: VolumeInfo) -> VolumeInfo:
        files = self.path(namespace, volume.name)
        async with self._writing:
            try:
                return await self.get(namespace, volume.name)
            except VolumeNotFound:
                await asyncio.to_thread(files.mkdir, parents=True, exist_ok=True)
                fields = {**asdict(volume), "access_mode": volume.access_mode or "ReadWriteMany"}
                await asyncio.to_thread(write_document, files.with_name(_VOLUME), fields)
                return VolumeInfo(**fields)

    async def get(self, namespace: str, name: str) -> VolumeInfo:
        stored = await asyncio.to_thread(read_document, inside(self._root, namespace, name, _VOLUME))
        if stored is None:
            raise VolumeNotFound(f"There is no volume {name!r} in namespace {namespace!r}")
        return VolumeInfo(**stored)

    async def all(self, namespace: str) -> list[VolumeInfo]:
        async with self._writing:
            names = await asyncio.to_thread(_names, inside(self._root, namespace), _VOLUME)
            return [await self.get(namespace, name) for name in names]

    async def delete(self, namespace: str, name: str) -> None:
        files = self.path(namespace, name)
        async with self._writing:
            # The files go first: if that fails, the volume is still there to be deleted again.
            await asyncio.to_thread(remove_tree, files)
            await asyncio.to_thread(remove_tree, files.parent)


def _names(directory: Path, record: str) -> list[str]:
    return sorted(path.parent.name for path in directory.glob(f"*/{record}"))

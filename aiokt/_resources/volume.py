"""`kt.Volume`: storage that outlives pods and services."""

import json
import os
from pathlib import Path
from typing import Any, Self

from aiokt._resources import values
from aiokt._resources.access import Client, actions, blocking, client_or_default
from aiokt.wire.errors import Error, VolumeNotFound
from aiokt.wire.schema.rules import check_name, check_volume, require
from aiokt.wire.schema.spec import VolumeRef

FIELDS = ("name", "size", "storage_class", "mount_path", "access_mode")


class Volume:
    """A persistent directory. With a `size`, the first deploy creates it; without, it must exist."""

    def __init__(
        self,
        name: str,
        size: float | str | None = None,
        storage_class: str | None = None,
        mount_path: str | None = None,
        access_mode: str | None = None,
        namespace: str | None = None,
    ) -> None:
        check_name(name, "a volume's name")
        if namespace is not None:
            check_name(namespace, "namespace")
        self.name = name
        self.size = None if size is None else values.size(size, "size")
        self.storage_class = storage_class
        self.mount_path = f"/ktfs/{name}" if mount_path is None else values.text(mount_path, "mount_path")
        self.access_mode = access_mode
        self.namespace = namespace
        self._adopts_mount_path = size is None and mount_path is None
        self._client: Client | None = None
        check_volume("1Gi" if self.size is None else self.size, self.mount_path, access_mode, storage_class)

    def __repr__(self) -> str:
        return f"Volume({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_client": None}

    @classmethod
    async def from_name_async(
        cls,
        name: str,
        namespace: str | None = None,
        mount_path: str | None = None,
        *,
        client: Client | None = None,
    ) -> Self:
        """An existing volume, or `VolumeNotFound`."""
        check_name(name, "a volume's name")
        found = await client_or_default(client)._operate("volumes.get", {"name": name}, namespace)
        given = {field: found.get(field) for field in FIELDS} | (
            {"mount_path": mount_path} if mount_path else {}
        )
        volume = cls(**given, namespace=namespace)
        volume._client = client
        return volume

    @classmethod
    def from_name(
        cls,
        name: str,
        namespace: str | None = None,
        mount_path: str | None = None,
        *,
        client: Client | None = None,
    ) -> Self:
        return blocking(cls.from_name_async)(name, namespace, mount_path, client=client)

    @property
    def path(self) -> Path:
        """Inside a service, where the volume is, on either backend."""
        told = os.environ.get("AIOKT_VOLUMES", "")  # outside a service, it is the setting `volumes`
        paths = json.loads(told) if told.startswith("{") else {}
        if self.name not in paths:
            raise Error(
                f"{self!r} has a path only inside a service that lists it in volumes=. "
                "From elsewhere, use upload and download"
            )
        return Path(paths[self.name])

    def config(self) -> dict[str, str | None]:
        return {field: getattr(self, field) for field in (*FIELDS, "namespace")}

    async def create_async(self) -> Self:
        """Create it now, unless it exists. A deploy does so by itself."""
        require(self.size, f"creating {self!r} needs a size, such as size='10Gi'")
        await self._provide(client_or_default(self._client), self.namespace)
        return self

    async def exists_async(self) -> bool:
        try:
            await self._operate("volumes.get")
        except VolumeNotFound:
            return False
        return True

    async def delete_async(self) -> None:
        """Delete it with all its files. Refused while a service mounts it."""
        await self._operate("volumes.delete")

    async def upload_async(self, source: str | os.PathLike[str], dest: str | None = None) -> None:
        """Copy a file or folder here to the path `dest` in the volume, by default its own name."""
        await actions().upload(self, source, dest)

    async def download_async(self, source: str, dest: str | os.PathLike[str] | None = None) -> Path:
        """Copy a file or folder in the volume to the path `dest` here, by default its own name."""
        return await actions().download(self, source, dest)

    async def ls_async(self, path: str = ".") -> list[dict[str, Any]]:
        """The `name`, `is_directory` and `size` of each entry of a folder in the volume, or of one file."""
        return await actions().list_volume(self, path)

    async def rm_async(self, path: str, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder in the volume, or with `recursive` any folder."""
        await actions().remove_from_volume(self, path, recursive)

    async def ssh_async(self, image: str | None = None) -> int:
        """Open a shell, on this terminal, in a pod that mounts it. Gives the shell's exit code."""
        return await actions().open_volume_shell(self, image)

    create = blocking(create_async)
    exists = blocking(exists_async)
    delete = blocking(delete_async)
    upload = blocking(upload_async)
    download = blocking(download_async)
    ls = blocking(ls_async)
    rm = blocking(rm_async)
    ssh = blocking(ssh_async)

    @classmethod
    def _named(cls, name: str, namespace: str | None, mount_path: str | None = None) -> Self:
        return cls(name, mount_path=mount_path, namespace=namespace)

    @classmethod
    def _coerce(cls, item: object) -> "Volume":
        if not isinstance(item, Volume | str):
            raise ValueError(f"each of volumes must be a kt.Volume or a name, not {type(item).__name__}")
        return cls(item) if isinstance(item, str) else item

    def _reference(self) -> VolumeRef:
        return VolumeRef(self.name, self.mount_path)

    async def _operate(self, operation: str) -> Any:
        return await client_or_default(self._client)._operate(operation, {"name": self.name}, self.namespace)

    async def _provide(self, client: Client, namespace: str | None) -> VolumeRef:
        if self.size is None:
            found = await client._operate("volumes.get", {"name": self.name}, namespace)
        else:
            found = await client._operate("volumes.create", {f: getattr(self, f) for f in FIELDS}, namespace)
        return VolumeRef(self.name, found["mount_path"] if self._adopts_mount_path else self.mount_path)

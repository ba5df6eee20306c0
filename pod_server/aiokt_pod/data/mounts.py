"""The mounts on a pod's disk. Each is fetched once, and stays for as long as some workers have it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from aiokt.wire.data.hashing import finish_in_thread
from aiokt.wire.errors import DataStoreError, LimitExceeded, StartupError
from aiokt.wire.schema.loading import MountProgress
from aiokt.wire.schema.spec import Mount
from aiokt.wire.storage.listing import Sizes
from aiokt.wire.storage.removal import remove_tree
from aiokt_pod.data.mounted_folder import MountedFolder
from aiokt_pod.data.objects import PodObject, PodObjects

_REPORT_EVERY = 0.5


class PodMounts:
    """For one load at a time."""

    def __init__(self, directory: Path, objects: PodObjects, on_change: Callable[[], None]) -> None:
        self.progress = MountProgress()
        self._directory = directory
        self._objects = objects
        self._on_change = on_change
        self._numbers = itertools.count(1)
        self._folders: dict[MountedFolder, PodObject] = {}
        self._held: dict[str, list[MountedFolder]] = {}  # by the name of a set of workers
        self._latest: set[str] = set()  # versions, kept even if their load failed or its workers went
        self._reported_at = 0.0

    async def provide(self, name: str, mounts: Sequence[Mount]) -> dict[str, Path]:
        """Gives where each mount's path is to lead."""
        self._latest, places = {mount.version for mount in mounts}, {}
        held = self._held[name] = []
        for mount in mounts:
            try:
                held.append(folder := await self._folder_for(mount))
                if not folder.is_whole:
                    await self._fetch(mount, folder)
            except (DataStoreError, LimitExceeded, OSError) as error:
                raise StartupError(f"Cannot mount {mount.source} at {mount.path!r}: {error}") from None
            finally:
                self._report(MountProgress())
            places[mount.path] = folder.target
        await self._collect()
        return places

    async def release(self, name: str) -> None:
        self._held.pop(name, None)
        await self._collect()

    async def hand_over(self, old: str, new: str) -> None:
        """The workers of `old` go on under the name `new`, with the very folders that they have."""
        self._held[new] = self._held.pop(old)
        await self._collect()

    async def _folder_for(self, mount: Mount) -> MountedFolder:
        for folder in [each for each in self._folders if each.version == mount.version]:
            if not folder.is_whole and self._folders[folder].id == mount.id:
                return folder
            if folder.is_whole and await asyncio.to_thread(folder.is_untouched):
                return folder
            folder.version = ""
        found, path = await self._objects.open(mount.id), self._directory / str(next(self._numbers))
        folder = MountedFolder(path, mount.version)
        await finish_in_thread(folder.plan, found.packed, mount.is_file)
        self._folders[folder] = found
        found.mounted.append(folder.read)
        return folder

    async def _fetch(self, mount: Mount, folder: MountedFolder) -> None:
        def note(left: int) -> None:
            if time.monotonic() - self._reported_at >= _REPORT_EVERY:
                self._report(MountProgress(mount.path, folder.size - left, folder.size))

        self._report(MountProgress(mount.path, 0, folder.size))
        await folder.fetch(partial(self._read, self._folders[folder]), note)

    async def _read(self, found: PodObject, batch: Sizes) -> dict[str, bytes]:
        """Past the cache, whose limit is not for mounts. An earlier version often has many of the chunks."""
        earlier = [folder for folder in self._folders if folder.is_whole]

        def at_hand() -> dict[str, bytes]:
            if found.in_place is not None:
                with contextlib.suppress(FileNotFoundError):
                    return dict(zip(batch, found.in_place.checked_chunks(batch), strict=True))
            return {digest: data for folder in earlier for digest, data in folder.chunks(batch).items()}

        chunks = await asyncio.to_thread(at_hand)
        if lacking := {digest: size for digest, size in batch.items() if digest not in chunks}:
            if found.reader is not None:
                return chunks | await found.reader.read(lacking)
            own = await self._objects.read(found, lacking, may_fetch=False)  # it was made here
            chunks |= zip(lacking, own, strict=True)
        return chunks

    def _report(self, progress: MountProgress) -> None:
        if progress != self.progress:
            self.progress, self._reported_at = progress, time.monotonic()
            self._on_change()

    async def _collect(self) -> None:
        held = {folder for folders in self._held.values() for folder in folders}
        unused = [each for each in self._folders if each not in held and each.version not in self._latest]
        for folder in unused:
            self._folders.pop(folder).mounted.remove(folder.read)
        for folder in unused:
            await asyncio.to_thread(remove_tree, folder.path)

"""From a Load to all that its workers need: an interpreter, an environment and a directory of code."""

import asyncio
import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from aiokt.wire.errors import StartupError
from aiokt.wire.schema.loading import SPARE_PIP, Load
from aiokt.wire.schema.spec import PodSpec
from aiokt.wire.storage.removal import remove_tree
from aiokt_pod.code.blob_cache import BlobCache
from aiokt_pod.code.checkout import Checkouts
from aiokt_pod.data.mounts import PodMounts
from aiokt_pod.image import build
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.settings import PodSettings
from aiokt_pod.supervisor.thread_counts import thread_counts
from aiokt_pod.worker.assignment import Assignment

_LINK_ABOVE = 16 * 1024 * 1024


@dataclass(frozen=True)
class WorkerEnvironment:
    python: str
    env: dict[str, str]
    checkout: Path
    assignments: list[Assignment]


class EnvironmentBuilder:
    def __init__(
        self, settings: PodSettings, blob_cache: BlobCache, mounts: PodMounts, logs: LogPublisher
    ) -> None:
        self._mounts = mounts
        self._settings = settings
        self._blob_cache = blob_cache
        self._blobs = blob_cache.store
        self._logs = logs
        self._checkouts = Checkouts(settings.directory / "code", blob_cache.store)
        self._numbers = itertools.count(1)

    async def prepare(self, load: Load) -> WorkerEnvironment:
        name = f"{load.revision}-{next(self._numbers)}"
        self._blob_cache.hold(name, load.spec)
        try:
            return await self._prepare(name, load)
        except BaseException:
            await self._clear(name)
            raise

    async def clear(self, environment: WorkerEnvironment) -> None:
        await self._clear(environment.checkout.name)

    async def changed_files(self, old: WorkerEnvironment, new: WorkerEnvironment) -> list[str]:
        return await asyncio.to_thread(self._checkouts.differences, old.checkout.name, new.checkout.name)

    async def merge(self, old: WorkerEnvironment, new: WorkerEnvironment) -> None:
        """Give the workers of `old` the files of `new`. Clearing that then clears both."""
        with _writing_to(old.checkout):
            await asyncio.to_thread(self._checkouts.merge, old.checkout.name, new.checkout.name)
        asyncio.get_running_loop().run_in_executor(None, self._checkouts.link_ahead)
        await self._mounts.hand_over(old.checkout.name, new.checkout.name)
        await self._blob_cache.release(old.checkout.name)

    async def _clear(self, name: str) -> None:
        try:
            await asyncio.to_thread(self._checkouts.remove, name)
            await self._mounts.release(name)
            # No load waits for this, and the next `remove` does, by the lock.
            asyncio.get_running_loop().run_in_executor(None, self._checkouts.link_ahead)
        finally:
            await self._blob_cache.release(name)

    async def _prepare(self, name: str, load: Load) -> WorkerEnvironment:
        settings, host, code = self._settings, load.host, load.spec.code
        built = await build(
            load.spec.pod.image,
            python=host.python if host else sys.executable,
            env={**(host.env if host else os.environ), **load.spec.pod.env, **load.env, **settings.identity},
            local=host is not None,
            blobs=self._blobs,
            cache=settings.cache,
            spare_pip=None if host or not settings.runtime else Path(settings.runtime, SPARE_PIP),
            output=self._logs.say,
        )
        given = _set_by_user(load.spec.pod, built.env)
        env = {**built.env, **thread_counts(load, built.env), "PYTHONUNBUFFERED": "1", **given}
        with _writing_to(settings.directory):
            checkout = await asyncio.to_thread(self._checkouts.create, name, code.manifest)
        project_path = _resolve(checkout, code.import_paths or (".",))
        if code.target.kind == "app":
            directory = project_path[0]  # where the command was typed
        elif load.spec.pod.working_dir and not host:
            directory = os.getcwd()  # the container starts there
        else:
            directory = str(checkout)
        if built.overlay is not None:
            with _writing_to(directory):
                await asyncio.to_thread(_copy_into, Path(directory), built.overlay)
        for path, target in (await self._mounts.provide(name, load.spec.mounts)).items():
            with _writing_to(directory):
                await asyncio.to_thread(_link, Path(directory, path), target, checkout)
        shared = Assignment(
            code.target,
            service=settings.service,
            replica=settings.name,
            revision=load.revision,
            directory=directory,
            env=env,
            threads=load.threads,
            project_path=(*project_path, *map(str, built.path)),
            library_path=host.path if host else None,
            runtime=None if host else settings.runtime,
            script=code.target.script and str(checkout / code.target.script),
            pickled=code.target.pickled and str(self._blobs.path(code.target.pickled)),
            init_args=code.init_args and str(self._blobs.path(code.init_args)),
            init_codec=code.init_codec,
            distribution=load.spec.distribution,
            argv=code.argv and str(self._blobs.path(code.argv)),
            allows_pickle="pickle" in load.spec.allowed_serialization,
            has_gpus=bool(load.spec.pod.gpus),
            checkout=str(checkout),
            preload=load.spec.serving.preload,
            mounts=tuple(mount.path for mount in load.spec.mounts),
        )
        return WorkerEnvironment(
            built.python, env, checkout, [_for_process(shared, own, given) for own in load.processes]
        )


@contextlib.contextmanager
def _writing_to(directory: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Cannot put the service's files in {directory}: {error}") from None


def _resolve(checkout: Path, paths: tuple[str, ...]) -> list[str]:
    return [os.path.normpath(checkout / path) for path in paths]


def _set_by_user(pod: PodSpec, env: dict[str, str]) -> dict[str, str]:
    names = [*pod.env, *(name for step in pod.image.steps for name in step.env)]
    return {name: env[name] for name in names if name in env}


def _for_process(shared: Assignment, own: dict[str, str], given: dict[str, str]) -> Assignment:
    rank = int(own["RANK"]) if "RANK" in own else None
    return replace(shared, env=shared.env | own | given, rank=rank, world_size=int(own.get("WORLD_SIZE", 1)))


def _link(place: Path, target: Path, checkout: Path) -> None:
    """It hides what the project has there. Only a checkout is one revision's own."""
    if not place.parent.resolve().is_relative_to(checkout.resolve()):
        raise StartupError(f"Cannot put a mount at {place}, which is outside the service's own files")
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.is_dir() and not place.is_symlink():
        remove_tree(place)
    place.unlink(missing_ok=True)
    place.symlink_to(target)


def _copy_into(directory: Path, overlay: Path) -> None:
    """Copies, since services share the overlay and may write to their files. What is there already stays."""
    for source in overlay.iterdir():
        place = directory / source.name
        if source.is_dir() and not source.is_symlink():
            if not place.is_file():
                place.mkdir(exist_ok=True)
                _copy_into(place, source)
        elif not place.exists():
            place.unlink(missing_ok=True)  # an earlier pod's link, on a volume
            if source.lstat().st_size > _LINK_ABOVE:
                place.symlink_to(source)
            else:
                shutil.copy2(source, place, follow_symlinks=False)

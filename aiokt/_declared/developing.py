"""The edit loop of `kt dev`: watch a project, deploy it at each save, and follow the service's log."""

import ast
import asyncio
import contextlib
import functools
import os
import sys
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import watchfiles
from anyio.abc import TaskGroup

from aiokt._client.client import AsyncClient
from aiokt._code.project import find_root, is_within
from aiokt._config import config
from aiokt._declared import python_file, targets
from aiokt._declared.document import YamlEntry
from aiokt._declared.rollout import launch
from aiokt._declared.service import Packaged
from aiokt._tasks import task_group
from aiokt.wire.errors import Error, StartupError
from aiokt.wire.schema.spec import Serving

_SETTLING_MS = 20  # an editor may save in several steps
_FIRST_LOOK_MS = 100
_usual_filter = watchfiles.DefaultFilter()


class Developer:
    def __init__(
        self,
        client: AsyncClient,
        reference: str,
        flags: Mapping[str, YamlEntry],
        name: str | None,
        show: Callable[[dict[str, Any]], None],
        *,
        keep_state: bool,
    ) -> None:
        self._client = client
        self._reference = reference
        self._flags = flags
        self._name = name
        self._show = show
        self._keep_state = keep_state
        self._serving: object = None  # the spec
        self._following: anyio.CancelScope | None = None
        where, _ = targets.split(reference)
        start = Path(where).resolve().parent if targets.is_file(where) else Path.cwd()
        self._root = find_root(start) or start

    async def run(self) -> None:
        sys.dont_write_bytecode = True  # two saves in one second would look the same to it
        saves = watchfiles.awatch(
            self._root,
            watch_filter=_is_a_save,
            step=_SETTLING_MS,
            rust_timeout=_FIRST_LOOK_MS,
            yield_on_timeout=True,  # so that the first deploy begins once no save can be missed
            ignore_permission_denied=True,
        )
        is_first = True
        async with task_group() as tasks, contextlib.aclosing(saves):
            async for changes in saves:
                if changes or is_first:
                    try:
                        await self._deploy(tasks)
                    except (Error, OSError, ValueError) as error:
                        if is_first and not isinstance(error, StartupError):
                            raise  # the command's mistake, which no save would mend
                        self._serving = None
                        self._show({"error": error})
                        self._show({"progress": "Nothing was deployed. Save to try again."})
                is_first = False

    async def _deploy(self, tasks: TaskGroup) -> None:
        began = time.monotonic()
        service = await asyncio.to_thread(self._package)
        if (spec := await asyncio.to_thread(service.draft)) == self._serving:
            return  # the file is not one that is sent
        async with contextlib.AsyncExitStack() as unless_followed:
            events = launch(self._client, service, follow=True)
            unless_followed.push_async_callback(events.aclose)
            async for event in events:
                if "done" in event:
                    took = f"revision {event['done'].get('revision')}, in {time.monotonic() - began:.2f} s"
                    self._show({"progress": f"{service.name} serves {took}. Watching {self._root}"})
                    break
                if "lines" not in event or self._following is None:
                    self._show(event)
            unless_followed.pop_all()
        self._serving = spec
        if self._following is not None:
            self._following.cancel()
        self._following = anyio.CancelScope()
        tasks.start_soon(self._follow, events, self._following)

    async def _follow(self, events: AsyncGenerator[dict[str, Any], None], scope: anyio.CancelScope) -> None:
        with scope:
            try:
                async with contextlib.aclosing(events):
                    async for event in events:
                        self._show(event)
            except Error as error:
                self._show({"error": error})
            self._serving = self._following = None

    def _package(self) -> Packaged:
        service, *others = python_file.services(self._reference, self._flags, self._name)
        if others:
            raise ValueError(f"kt dev runs one service: choose it with {self._reference}:NAME")
        settings = service.compute._settings
        serving = replace(settings.serving, preload=settings.serving.preload or self._libraries(service))
        if serving.update == "canary":  # each save is to take all calls
            serving = replace(
                serving,
                update="rolling",
                canary_interval=Serving.canary_interval,
                canary_calls=Serving.canary_calls,
            )
        service.compute._settings = settings.changed(serving=serving)
        return service.keeping_state() if self._keep_state else service

    def _libraries(self, service: Packaged) -> tuple[str, ...]:
        """Those that the project's files name at their top, and that importing the target has loaded."""
        files = [
            (key, str(blob)) for key, blob in service.package.blobs.items() if not isinstance(blob, bytes)
        ]
        named = {name for digest, file in files if file.endswith(".py") for name in _imports(digest, file)}
        loaded = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(named)}
        return tuple(
            name
            for name, file in loaded.items()
            if file
            and name.partition(".")[0] not in (*sys.stdlib_module_names, "aiokt")
            and ("-packages" in file or not is_within(file, str(self._root)))
        )


def _is_a_save(change: watchfiles.Change, path: str) -> bool:
    """Not if it is our own output, or the local gateway's, which each deploy would change again."""
    with contextlib.suppress(OSError):
        if any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2)):
            return False
    return _usual_filter(change, path) and not is_within(path, str(config.home))


@functools.lru_cache(maxsize=50_000)
def _imports(digest: str, file: str) -> list[str]:
    try:
        body = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    plain = [alias.name for node in body if isinstance(node, ast.Import) for alias in node.names]
    return plain + [n.module for n in body if isinstance(n, ast.ImportFrom) and n.module and not n.level]

"""From a snapshot in the data store to the assignment of a process that runs it."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from aiokt._client.data.access import DataAccess, open_object
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.file_writing import write_files
from aiokt.wire.errors import DataLost
from aiokt.wire.schema import pools
from aiokt.wire.schema.spec import Code
from aiokt.wire.storage.removal import remove_tree
from aiokt_pod.worker.assignment import Assignment


async def fetch(ids: set[str], directory: Path, pool: Assignment) -> Assignment:
    """Each caller has its own copy of the same files, which goes when it does. More may come meanwhile."""
    tried: set[str] = set()
    while untried := ids - tried:
        tried.add(id := untried.pop())
        with contextlib.suppress(DataLost):
            async with DataAccess(pool.env["POD_NAMESPACE"], has_no_token=True).nearest() as operate:
                _, listing, reader = await open_object(operate, id)
                await write_files(directory, [(listing.items, reader)])
            return await asyncio.to_thread(_assignment, directory, pool)
    raise DataLost(
        "the store no longer has this function's code, since the client that sent it has closed or was "
        "silent for long. `pool.fn(...)` sends it again"
    )


def _assignment(directory: Path, pool: Assignment) -> Assignment:
    code = dataclass_codec.load(Code, json.loads((directory / pools.DESCRIPTION).read_bytes()), strict=False)
    project, blobs, target = directory / pools.PROJECT, directory / pools.BLOBS, code.target
    project.mkdir(exist_ok=True)
    checkout, *image_path = pool.project_path
    if is_in_checkout := pool.directory == checkout:
        for path in pool.mounts:
            _clear_way_to(path, project)
        _link_into(project, set(Path(checkout).iterdir()) - set(directory.parents))
    return replace(
        pool,
        target=target,
        directory=str(project) if is_in_checkout else pool.directory,
        project_path=(*(os.path.normpath(project / path) for path in code.import_paths), *image_path),
        script=target.script and str(project / target.script),
        pickled=target.pickled and str(blobs / target.pickled),
        argv=code.argv and str(blobs / code.argv),
    )


def _clear_way_to(mount: str, project: Path) -> None:
    """A mount hides what the project has there."""
    for place in (project / path for path in (Path(mount), *Path(mount).parents)):
        if place.is_file():
            place.unlink()
    remove_tree(project / mount)


def _link_into(folder: Path, sources: Iterable[Path]) -> None:
    """The pool's mounts, and its image's files. Folders merge, as in a service's directory."""
    for source in sources:
        if not (place := folder / source.name).exists():
            place.symlink_to(source)
        elif place.is_dir() and source.is_dir():
            _link_into(place, source.iterdir())

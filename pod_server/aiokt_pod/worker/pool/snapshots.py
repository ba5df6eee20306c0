"""From a snapshot in the data store to the assignment of a process that runs it."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path

from aiokt._client.data.access import DataAccess, open_object
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.file_writing import write_files
from aiokt.wire.schema import pools
from aiokt.wire.schema.spec import Code
from aiokt_pod.worker.assignment import Assignment


async def fetch(id: str, directory: Path, pool: Assignment) -> Assignment:
    async with DataAccess(pool.env["POD_NAMESPACE"], has_no_token=True).nearest() as operate:
        _, listing, reader = await open_object(operate, id)
        await write_files(directory, [(listing.items, reader)])
    return await asyncio.to_thread(_assignment, directory, pool)


def _assignment(directory: Path, pool: Assignment) -> Assignment:
    code = dataclass_codec.load(Code, json.loads((directory / pools.DESCRIPTION).read_bytes()), strict=False)
    project, blobs, target = directory / pools.PROJECT, directory / pools.BLOBS, code.target
    project.mkdir(exist_ok=True)
    checkout, *image_path = pool.project_path
    if is_in_checkout := pool.directory == checkout:
        for copied in set(Path(checkout).iterdir()) - set(directory.parents):  # by the image
            if not (link := project / copied.name).exists():
                link.symlink_to(copied)
    return replace(
        pool,
        target=target,
        directory=str(project) if is_in_checkout else pool.directory,
        project_path=(*(os.path.normpath(project / path) for path in code.import_paths), *image_path),
        script=target.script and str(project / target.script),
        pickled=target.pickled and str(blobs / target.pickled),
        argv=code.argv and str(blobs / code.argv),
    )

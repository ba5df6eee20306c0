"""What a put and a get share: their options, the lease that holds what they move, and waiting in a window."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from aiokt._client.console.output import notice
from aiokt._client.data.access import DataAccess
from aiokt._client.data.leases import Lease
from aiokt._client.keys.window import BroadcastWindow
from aiokt._code.hashes import known_chunk_hashes
from aiokt._code.ignore import Patterns, parse_filter_options
from aiokt.wire.codecs.in_place import can_fill
from aiokt.wire.data.hashing import KnownHashes
from aiokt.wire.errors import Error
from aiokt.wire.schema.rules import require

_REMIND_EVERY = 30.0
_LEAVE_TIMEOUT = 3.0  # a member that is silent is dropped anyway


@dataclass(frozen=True)
class Transfer:
    access: DataAccess
    owner: str
    contents: bool
    filters: Patterns | None
    force: bool
    verbose: bool

    def excludes(self, path: str) -> bool:
        name = path[path.rstrip("/").rfind("/") + 1 :]
        return self.filters is not None and bool(self.filters.excludes(path, name))

    def is_value(self, given: object) -> bool:
        """Or else it is to be a path."""
        if is_value := can_fill(given):
            require(not self.contents and not self.filters, "contents and filter_options are only for files")
        return is_value

    def known_hashes(self, *paths: str) -> contextlib.AbstractAsyncContextManager[KnownHashes]:
        return known_chunk_hashes(*paths, is_trusted=not self.force)

    async def meet(self, window: BroadcastWindow, keys: Sequence[str], *, is_reader: bool) -> list[str]:
        """A reader gets the id of each key's value as the window closed, or "" if there was none."""
        group = window.group_id or ", ".join(keys)
        quorum = {"timeout": window.timeout, "world_size": window.world_size, "ips": list(window.ips or ())}
        member = {"owner": self.owner, "address": os.environ.get("POD_IP", ""), "reads": [*keys] * is_reader}
        reminded = time.monotonic()
        try:
            while True:
                answer = await self.access.gateway("keys.join", {"group": group, "quorum": quorum, **member})
                if "ids" in answer:
                    return list(answer["ids"])
                if time.monotonic() - reminded >= _REMIND_EVERY:
                    notice(f"the broadcast of {group} has {answer['members']} so far, and waits: {window}")
                    reminded = time.monotonic()
        finally:
            with contextlib.suppress(Error, OSError):
                async with asyncio.timeout(_LEAVE_TIMEOUT):
                    await self.access.gateway("keys.leave", {"owner": self.owner})


@contextlib.asynccontextmanager
async def transferring(
    client: Any, namespace: str | None, contents: bool, filter_options: str | None, force: bool, verbose: bool
) -> AsyncIterator[Transfer]:
    if not isinstance(filter_options, str | None):
        raise TypeError(
            f"""filter_options must be text such as "--exclude='*.tmp'", not {filter_options!r:.80}"""
        )
    filters = parse_filter_options(filter_options) if filter_options else None
    access = DataAccess(namespace or client.namespace, client)
    lease = Lease(client, access.namespace)
    try:
        yield Transfer(access, lease.owner, bool(contents), filters, bool(force), bool(verbose))
    finally:
        await lease.release()


def check_window(window: object) -> None:
    if not isinstance(window, BroadcastWindow | None):
        raise TypeError(f"broadcast must be a kt.BroadcastWindow, not {window!r:.80}")


def absolute(path: object, what: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{what} must be a path, a tensor, an array or a dict of tensors, not {path!r:.80}")
    require(bool(os.fspath(path)), f"{what} is empty; '.' is the working directory")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))

"""Brings the backend to what a service wants, in the background, so that routing never waits on it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import TransientError
from aiokt_gateway.backends.base import Backend, Group
from aiokt_gateway.control.records import Record, pack_record
from aiokt_gateway.service_key import ServiceKey

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 15.0
_CHANGING = -2  # in place of a size. A doubt that comes meanwhile makes it -1, and so is not lost


class BackendRefusal(NamedTuple):
    error: Exception
    group: str | None  # None: the record
    stood_at: float  # when it was last known to stand


class Provisioner:
    def __init__(
        self,
        backend: Backend,
        key: ServiceKey,
        stored: Record | None,
        on_change: Callable[[], None],
        on_error: Callable[[Exception, str | None], None],
    ) -> None:
        """`on_error` gets the name of the group that could not be changed, or None for the record."""
        self.stored = stored
        self._backend = backend
        self._key = key
        self._on_change = on_change
        self._on_error = on_error
        self._record = stored
        self._sizes: Mapping[str, int] = {}
        self._on_spot: Mapping[str, int] = {}
        self._remove: dict[str, str] = {}  # replica: group
        # After a restart, any group that the record names may exist, at a size that is not known.
        self._applied = {r.group: -1 for r in stored.revisions} if stored else {}
        self._applied_on_spot: Mapping[str, int] = {}
        self._refusals: dict[str | None, BackendRefusal] = {}
        self._wake = asyncio.Event()
        self._stopping = False

    def want(
        self, record: Record, sizes: Mapping[str, int], on_spot: Mapping[str, int], remove: Mapping[str, str]
    ) -> None:
        self._record, self._sizes, self._on_spot = record, sizes, on_spot
        self._remove |= remove
        is_applied = sizes == self._applied and on_spot == self._applied_on_spot
        if record is not self.stored or not is_applied or self._remove:
            self._wake.set()

    def doubt(self, group: str) -> None:
        """Have a group made sure of again: it lost a replica unasked, and may itself have been deleted."""
        if group in self._applied:
            self._applied[group] = -1

    def refusal_for(self, group: str) -> BackendRefusal | None:
        """What keeps this group from growing, short of an outage, which may end at any moment."""
        return self._refusals.get(None) or self._refusals.get(group)

    def pods_refused(self, group: str, error: Exception) -> None:
        """The backend took the group, and cannot make its pods. That stands until it has made one."""
        self._refusals[group] = BackendRefusal(error, group, math.inf)
        self._on_error(error, group)

    def pod_made(self, group: str) -> None:
        """Take note of a group that has a replica, whether or not it was asked for."""
        self._refusals.pop(group, None)
        self._applied.setdefault(group, -1)

    def stop(self) -> None:
        """Have `run` return once the change under way is made. Cancelling could leave it in the air."""
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        failures = 0
        while await self._wake.wait() and not self._stopping:
            self._wake.clear()
            if await self._apply():
                failures = 0
                continue
            failures += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff(failures, 0.25, _LONGEST_PAUSE)):
                    while not self._stopping:
                        self._wake.clear()
                        await self._wake.wait()
            self._wake.set()

    async def _apply(self) -> bool:
        """Says whether all went well. A group that cannot be changed holds up no other."""
        record, sizes, remove = self._record, self._sizes, dict(self._remove)
        assert record is not None
        for group, _ in self._on_spot.items() ^ self._applied_on_spot.items():
            self.doubt(group)
        self._applied_on_spot = self._on_spot
        if record is not self.stored and not await self._attempt(self._save(record), None):
            return False
        outcomes = []
        for group in [*({*self._applied, *remove.values()} - sizes.keys()), *sizes]:
            leaving = [name for name, owner in remove.items() if owner == group]
            change = self._apply_group(record, group, sizes.get(group), leaving)
            outcomes.append(await self._attempt(change, group))
        return all(outcomes)

    async def _attempt(self, change: Awaitable[None], group: str | None) -> bool:
        try:
            await change
        except Exception as error:  # whatever the backend's trouble, it is reported and tried again
            logger.warning("could not update %s: %s", self._key, error)
            if isinstance(error, TransientError):
                self._refusals.pop(group, None)
            else:
                self._refusals[group] = BackendRefusal(error, group, time.monotonic())
            self._on_error(error, group)
            return False
        return True

    async def _save(self, record: Record) -> None:
        await self._backend.save_record(self._key, pack_record(record))
        self.stored = record
        self._refusals.pop(None, None)
        self._on_change()

    async def _apply_group(self, record: Record, name: str, size: int | None, leaving: list[str]) -> None:
        if size is None:
            await self._backend.delete_group(self._key, name)
            self._applied.pop(name, None)
            self._refusals.pop(name, None)
        elif size != self._applied.get(name):
            revision = next((r for r in reversed(record.revisions) if r.group == name), None)
            self._applied[name] = _CHANGING
            if revision is not None:
                on_spot = self._applied_on_spot.get(name, 0)
                group = Group(self._key, name, revision.spec, record.credential, on_spot)
                await self._backend.ensure_group(group, size, leaving)
            if self._applied[name] == _CHANGING:
                self._applied[name] = size
            self._refusals.pop(name, None)
        for replica in leaving:
            await self._backend.delete_replica(self._key, replica)
            del self._remove[replica]

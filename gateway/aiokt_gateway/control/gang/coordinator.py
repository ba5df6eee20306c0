"""Keeps a distributed service's ranks in step: formed together, and restarted together."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from aiokt.wire.errors import ServiceTimeoutError
from aiokt_gateway.control.gang.frameworks import FRAMEWORKS
from aiokt_gateway.control.gang.membership import GangMembership
from aiokt_gateway.control.log_buffer import LogBuffer
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.routing.gang import STUCK_AFTER, Gang
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.tasks import Tasks


class GangCoordinator:
    def __init__(
        self, router: ServiceRouter, log_buffer: LogBuffer, tasks: Tasks, on_change: Callable[[], None]
    ) -> None:
        self.memberships: dict[str, GangMembership] = {}  # by group
        self._gang = Gang(router, self._restart, lambda: all(member.connected for member in self._formed))
        self._log_buffer = log_buffer
        self._tasks = tasks
        self._on_change = on_change
        self._formed: list[Replica] = []
        self._group = self._key = ""
        self._restarting = False
        self._cancelled_at: float | None = None
        self._restart_numbers = itertools.count(1)

    @property
    def is_interrupted(self) -> bool:
        return self._gang.is_interrupted

    @property
    def is_short(self) -> bool:
        """Whether the serving revision is a gang's, and not all of that can take calls."""
        return bool(self.memberships) and not (self._formed and all(member.routed for member in self._formed))

    def update_memberships(
        self,
        revisions: Sequence[Revision],
        serving: Revision | None,
        replicas: Collection[Replica],
        now: float,
    ) -> None:
        gangs = {r.group: r.spec.distribution for r in revisions if r.spec.distribution}
        self.memberships = {group: self.memberships.get(group) or GangMembership() for group in gangs}
        for group, distribution in gangs.items():
            change = self.memberships[group].update(
                distribution, [r for r in replicas if r.info.group == group], now
            )
            if change is not None:
                self._log_buffer.event(str(change))
                if serving and serving.group == group and distribution.monitor_members:
                    self._gang.interrupt(change)

    def missed_quorum(
        self, revision: Revision, replicas: Collection[Replica], now: float
    ) -> ServiceTimeoutError | None:
        distribution, membership = revision.spec.distribution, self.memberships.get(revision.group)
        if distribution is None or membership is None or membership.short_since is None:
            return None
        if now - membership.short_since < (distribution.quorum_timeout or revision.spec.launch_timeout):
            return None
        return membership.missed_quorum(distribution, revision.group, {r.name: r.cause for r in replicas})

    def formation(self, serving: Revision, key: str) -> Gang | None:
        """The gang that takes the service's calls, if it is distributed. `key` names its workers."""
        distribution = serving.spec.distribution
        if distribution is None:
            return None
        if serving.group != self._group:
            self._group = serving.group
            self._gang.forget_calls()
        members = self.memberships[serving.group].members
        loaded = all(member.state and member.state.active == key for member in members)
        self._formed, self._key = (members, key) if loaded else ([], "")
        framework = FRAMEWORKS[distribution.kind]
        states = filter(None, (member.state for member in self._formed))
        # A rank that was started again alone cannot rejoin the others.
        if any(state.halted or (state.crashed and framework.port) for state in states) or (
            distribution.kind != "ray" and self._is_stuck() and self._gang.may_restart
        ):
            self._restart()
        self._gang.distribution, self._gang.has_collectives = distribution, framework.collectives
        self._gang.members = [] if self._restarting else [member.destination for member in self._formed]
        return self._gang

    def _is_stuck(self) -> bool:
        """Whether ranks go on with a call that was cancelled while no gateway watched it."""
        now = time.monotonic()
        cancelled = any(member.destination.holdings.cancelled for member in self._formed)
        self._cancelled_at = (self._cancelled_at or now) if cancelled else None
        return self._cancelled_at is not None and now - self._cancelled_at > STUCK_AFTER

    def _restart(self) -> None:
        if self._formed and not self._restarting:
            self._restarting, self._gang.members = True, []
            self._tasks.start("a gang's restart", partial(self._restart_ranks, self._formed, self._key))

    async def _restart_ranks(self, members: Sequence[Replica], key: str) -> None:
        self._log_buffer.event(f"restarting every rank (restart {next(self._restart_numbers)})")
        try:
            # A new rank would meet an old one at the same port, so all end before any starts.
            await self._tell(members, "halt")
            if key == self._key:
                await self._tell(members, "restart")
        finally:
            self._restarting = False
            self._on_change()

    async def _tell(self, members: Sequence[Replica], operation: str) -> None:
        outcomes = await asyncio.gather(*(m.operate(operation, {}) for m in members), return_exceptions=True)
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, Exception):
                self._log_buffer.event(f"{member.name} could not {operation} its ranks: {outcome}")

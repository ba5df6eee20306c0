"""Keeps a distributed service's ranks in step: formed together, and restarted together."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence

from aiokt.wire.errors import ServiceTimeoutError
from aiokt_gateway.control.frameworks import FRAMEWORKS
from aiokt_gateway.control.journal import Journal
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.report import replica_cause
from aiokt_gateway.control.roster import Roster
from aiokt_gateway.routing.gang import Gang
from aiokt_gateway.routing.pool import Pool
from aiokt_gateway.tasks import Tasks


class Gangs:
    def __init__(self, pool: Pool, journal: Journal, tasks: Tasks, on_change: Callable[[], None]) -> None:
        self.rosters: dict[str, Roster] = {}  # by group
        self._gang = Gang(pool, self._restart, lambda: all(member.connected for member in self._formed))
        self._journal = journal
        self._tasks = tasks
        self._on_change = on_change
        self._formed: list[Replica] = []
        self._key = ""
        self._restarting = False
        self._restart_numbers = itertools.count(1)

    @property
    def is_interrupted(self) -> bool:
        return self._gang.is_interrupted

    @property
    def is_short(self) -> bool:
        """Whether the serving revision is a gang's, and not all of that can take calls."""
        return bool(self.rosters) and not (self._formed and all(member.routed for member in self._formed))

    def muster(
        self,
        revisions: Sequence[Revision],
        serving: Revision | None,
        replicas: Collection[Replica],
        now: float,
    ) -> None:
        gangs = {r.group: r.spec.distribution for r in revisions if r.spec.distribution}
        self.rosters = {group: self.rosters.get(group) or Roster() for group in gangs}
        for group, distribution in gangs.items():
            change = self.rosters[group].update(
                distribution, [r for r in replicas if r.info.group == group], now
            )
            if change is not None:
                self._journal.event(str(change))
                if serving and serving.group == group and distribution.monitor_members:
                    self._gang.interrupt(change)

    def missed_quorum(
        self, revision: Revision, replicas: Collection[Replica], now: float
    ) -> ServiceTimeoutError | None:
        distribution, roster = revision.spec.distribution, self.rosters.get(revision.group)
        if distribution is None or roster is None or roster.short_since is None:
            return None
        if now - roster.short_since < (distribution.quorum_timeout or revision.spec.launch_timeout):
            return None
        return roster.missed_quorum(
            distribution, revision.group, {r.name: replica_cause(r) for r in replicas}
        )

    def formation(self, serving: Revision, key: str) -> Gang | None:
        """The gang that takes the service's calls, if it is distributed. `key` names its workers."""
        distribution = serving.spec.distribution
        if distribution is None:
            return None
        members = self.rosters[serving.group].members
        loaded = all(member.state and member.state.active == key for member in members)
        self._formed, self._key = (members, key) if loaded else ([], "")
        framework = FRAMEWORKS[distribution.kind]
        states = filter(None, (member.state for member in self._formed))
        # A rank that was started again alone cannot rejoin the others.
        if any(state.halted or (state.crashed and framework.port) for state in states):
            self._restart()
        self._gang.distribution, self._gang.has_collectives = distribution, framework.collectives
        self._gang.members = [] if self._restarting else [member.destination for member in self._formed]
        return self._gang

    def _restart(self) -> None:
        if self._formed and not self._restarting:
            self._restarting, self._gang.members = True, []
            self._tasks.start(self._restart_ranks(self._formed, self._key))

    async def _restart_ranks(self, members: Sequence[Replica], key: str) -> None:
        self._journal.event(f"restarting every rank (restart {next(self._restart_numbers)})")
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
                self._journal.event(f"{member.name} could not {operation} its ranks: {outcome}")

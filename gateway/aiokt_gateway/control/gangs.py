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
        self._crashes: dict[Replica, int] = {}  # that each member had seen when its ranks started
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
        self._formed = members if loaded else []
        if not loaded:
            self._key = ""
        framework = FRAMEWORKS[distribution.kind]
        if self._formed and key != self._key:
            self._key, self._crashes = key, {member: _crashes_of(member) for member in members}
        # A rank that was started again alone cannot rejoin the others.
        if framework.port and any(_crashes_of(m) > self._crashes.get(m, 0) for m in self._formed):
            self._restart()
        self._gang.distribution, self._gang.has_collectives = distribution, framework.collectives
        self._gang.members = [] if self._restarting else [member.destination for member in self._formed]
        return self._gang

    def _restart(self) -> None:
        if self._formed and not self._restarting:
            self._restarting, self._gang.members = True, []
            self._tasks.start(self._restart_ranks(self._formed))

    async def _restart_ranks(self, members: Sequence[Replica]) -> None:
        self._journal.event(f"restarting every rank (restart {next(self._restart_numbers)})")
        try:
            outcomes = await asyncio.gather(
                *(m.operate("restart", {}) for m in members), return_exceptions=True
            )
            for member, outcome in zip(members, outcomes, strict=True):
                self._crashes[member] = outcome if isinstance(outcome, int) else _crashes_of(member)
                if isinstance(outcome, Exception):
                    self._journal.event(f"{member.name} could not restart its ranks: {outcome}")
        finally:
            self._restarting = False
            self._on_change()


def _crashes_of(member: Replica) -> int:
    return member.state.restarts if member.state else 0

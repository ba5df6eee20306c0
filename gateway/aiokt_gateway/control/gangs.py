"""Keeps a distributed service's ranks in step: formed together, and restarted together."""

import asyncio
import logging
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

logger = logging.getLogger(__name__)


class Gangs:
    def __init__(self, pool: Pool, journal: Journal, tasks: Tasks, on_change: Callable[[], None]) -> None:
        self.rosters: dict[str, Roster] = {}  # by group
        self._gang = Gang(pool, self._restart)
        self._journal = journal
        self._tasks = tasks
        self._on_change = on_change
        self._formed: list[Replica] = []
        self._restarts_when_formed: tuple[str | None, int] | None = None
        self._restarting = False

    @property
    def is_interrupted(self) -> bool:
        return self._gang.is_interrupted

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
        if self._formed and not self._restarting and FRAMEWORKS[distribution.kind].collectives:
            self._restart_if_a_rank_died(key)
        self._gang.distribution = distribution
        self._gang.members = [] if self._restarting else [member.destination for member in self._formed]
        return self._gang

    def _restart_if_a_rank_died(self, key: str) -> None:
        # A rank that was started again alone cannot rejoin the others' process group.
        restarts = (key, sum(member.state.restarts for member in self._formed if member.state))
        before, self._restarts_when_formed = self._restarts_when_formed, restarts
        if before is not None and before[0] == key and before != restarts:
            self._restart()

    def _restart(self) -> None:
        if self._formed and not self._restarting:
            self._restarting, self._gang.members = True, []
            self._tasks.start(self._restart_ranks(self._formed))

    async def _restart_ranks(self, members: Sequence[Replica]) -> None:
        self._journal.event("restarting every rank")
        try:
            outcomes = await asyncio.gather(
                *(m.operate("restart", {}) for m in members), return_exceptions=True
            )
            for member, outcome in zip(members, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    self._journal.event(f"{member.name} could not restart its ranks: {outcome}")
        finally:
            self._restarting, self._restarts_when_formed = False, None
            self._on_change()

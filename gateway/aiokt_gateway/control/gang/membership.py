"""Who is in a gang. That is part of its workers' key, so any change starts every rank afresh."""

import hashlib
from collections.abc import Sequence

from aiokt.wire.errors import ServiceTimeoutError, WorkerMembershipChanged
from aiokt.wire.schema.spec import Distribution
from aiokt_gateway.control.replica import Replica

_LATECOMER_WAIT = 5.0  # once there is a quorum, for the rest


class GangMembership:
    def __init__(self) -> None:
        self.members: list[Replica] = []  # in rank order; empty without a quorum
        self.digest = ""
        self.short_since: float | None = None
        self._present: list[Replica] = []
        self._changed_at = 0.0

    def update(
        self, distribution: Distribution, replicas: Sequence[Replica], now: float
    ) -> WorkerMembershipChanged | None:
        """Gives the error for running calls, if a formed gang has changed."""
        # A pod whose link has only dropped stays a member: its session may yet resume.
        present = [r for r in replicas if r.state is not None and not (r.leaving or r.info.terminating)]
        present.sort(key=lambda replica: (replica.info.ordinal or 0, replica.name))
        if present != self._present:
            self._present, self._changed_at = present, now
        whole = len(present) >= distribution.workers
        quorate = len(present) >= (distribution.quorum_workers or distribution.workers)
        before = self.members
        if whole or (quorate and now - self._changed_at >= _LATECOMER_WAIT):
            self.members = present
        elif any(member not in present for member in before):
            self.members = []
        is_queued = any(replica.info.queued for replica in replicas)
        self.short_since = None if quorate or is_queued else self.short_since or now
        if self.members == before:
            return None
        identities = " ".join(f"{member.name}:{member.info.incarnation}" for member in self.members)
        self.digest = hashlib.sha256(identities.encode()).hexdigest()[:12]
        return _change(before, present) if before else None

    def missed_quorum(
        self, distribution: Distribution, group: str, causes: dict[str, str | None]
    ) -> ServiceTimeoutError:
        present = {replica.name for replica in self._present}
        names = (f"{group}-{ordinal}" for ordinal in range(distribution.workers))
        missing = [f"{name} ({causes.get(name) or 'not started'})" for name in names if name not in present]
        needed = distribution.quorum_workers or distribution.workers
        return ServiceTimeoutError(
            f"no quorum: {len(present)} of the {needed} pods needed are up. Missing: {'; '.join(missing)}. "
            "Give them longer with quorum_timeout, or allow fewer with quorum_workers"
        )


def _departure(replica: Replica) -> str:
    ended = replica.info.ended
    is_news = ended is not None and (replica.info.terminating or ended.oom_killed)
    return f"{replica.name} left ({ended.reason})" if ended and is_news else f"{replica.name} left"


def _change(before: Sequence[Replica], after: Sequence[Replica]) -> WorkerMembershipChanged:
    left, joined = [r for r in before if r not in after], [r for r in after if r not in before]
    changes = [_departure(r) for r in left] + [f"{r.name} joined" for r in joined]
    added, removed, previous, current = (
        [r.destination.address for r in rs] for rs in (joined, left, before, after)
    )
    return WorkerMembershipChanged(
        added, removed, previous, current, f"The gang changed during the call: {', '.join(changes)}"
    )

"""Keeps the router's split to the record's canary, and tells what an automatic one is to do next."""

import math
from dataclasses import replace

from aiokt_gateway.control.canary.judge import Judgement, judge
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.scaling import starting_size
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.control.traffic_share import replicas_for
from aiokt_gateway.routing.side import Outcomes
from aiokt_gateway.routing.split import TrafficSplit

_JUDGE_EVERY = 0.5
_FAULTS_LIMIT = 2


class CanaryTrial:
    """What it has seen of the calls is not stored, so the next gateway begins the step again."""

    def __init__(self, service: ServiceState) -> None:
        self.note: str | None = None  # why an automatic one stays at its share
        self._service = service
        self._outage: str | None = None
        self._step_began = self._was_up_at = self._judged_at = -math.inf

    def whole_size(self, pending: PendingDeploy | None) -> int:
        """How many of the canary's replicas would carry all calls."""
        record, revision, serving = self._service.record, self._service.canary, self._service.serving
        assert record.canary and revision and serving
        spec = revision.spec
        is_as_scaled = not (spec.autoscaling or serving.spec.autoscaling or record.canary.promoting)
        if is_as_scaled and spec.replicas == serving.spec.replicas:  # so that `kt scale` holds for both
            return max(record.replicas, pending is not None)
        return pending.size if pending else record.replicas and starting_size(spec, record.replicas)

    def sizes(self, pending: PendingDeploy | None) -> tuple[int, int]:
        """The serving revision's and the canary's."""
        record = self._service.record
        assert record.canary
        return (
            replicas_for(100 - (record.canary.reached or 0), record.replicas),
            replicas_for(record.canary.wanted, self.whole_size(pending)),
        )

    def review(self, pending: PendingDeploy | None, now: float) -> None:
        """Raise the share as far as the ready replicas allow, and tell the router."""
        service = self._service
        revision, canary, split = service.canary, service.record.canary, service.router.split
        if revision is None or canary is None or service.record.serving is None:
            service.router.split, self.note = None, None
            return
        if split is None or split.canary.revision != revision.number:
            split = service.router.split = TrafficSplit(service.record.serving, revision.number)
            self._step_began, self._was_up_at, self.note = now, now, None
        replicas = self._replicas_of(revision)
        ready = sum(each.healthy and each.revision_uid == revision.uid for each in replicas)
        if (further := canary.carried_by(ready, self.whole_size(pending) or 1)) is not canary:
            service.record = replace(service.record, canary=further)
        self._outage = self._why_down(revision, replicas, ready, now)
        percent = 0.0 if self._outage else further.reached or 0.0
        if percent != split.percent:
            split.set_percent(percent)
            split.serving.outcomes, split.canary.outcomes, self._step_began = Outcomes(), Outcomes(), now

    def _replicas_of(self, revision: Revision) -> list[Replica]:
        replicas = self._service.replicas.values()
        return [
            r for r in replicas if r.info.group == revision.group and not (r.leaving or r.info.terminating)
        ]

    def _why_down(self, revision: Revision, replicas: list[Replica], ready: int, now: float) -> str | None:
        """Until then, the calls that must go to the canary wait for it."""
        if ready or not self._service.record.replicas:
            self._was_up_at = now
        elif replicas and all(each.trouble for each in replicas):
            return f"it has no replica that works: {replicas[0].trouble}"
        elif now - self._was_up_at > (timeout := revision.spec.launch_timeout):
            return f"it has had no ready replica for {timeout:g} s"
        return None

    def judgement(self, now: float, *, is_rising: bool) -> Judgement | None:
        """Of an automatic canary, if it is time for one."""
        revision, canary, split = (
            self._service.canary,
            self._service.record.canary,
            self._service.router.split,
        )
        if not (revision and split and canary and canary.automatic and canary.reached is not None):
            self.note = self._outage if revision else None
            return None
        if now - self._judged_at < _JUDGE_EVERY:
            return None
        self._judged_at, options = now, revision.spec.serving
        if self._outage:
            return Judgement("worse", self._outage)
        for replica in self._replicas_of(revision):
            if (
                replica.revision_uid == revision.uid
                and replica.state
                and replica.state.faults >= _FAULTS_LIMIT
            ):
                return Judgement("worse", f"{replica.name} keeps failing: {replica.cause}")
        own, others = (side.outcomes.including(side.ages(now)) for side in (split.canary, split.serving))
        time_left = math.inf if is_rising else self._step_began + options.canary_interval - now
        found = judge(own, others, calls=options.canary_calls, time_left=time_left)
        self.note = found.reason if found.answer == "wait" and not is_rising else None
        return found

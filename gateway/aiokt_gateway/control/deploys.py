"""The life of a service's deploys: each is begun, judged and promoted, and may yet give way to the last.

A canary is a candidate that waits to be promoted. Its deploy is pending only while its share changes.
"""

import time
from dataclasses import replace

from aiokt.wire.errors import DeploySuperseded, Error, ServiceHealthError
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import EVENT_LIMIT
from aiokt_gateway.control.endangered_jobs import naming
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.scaling import Scaler, starting_size
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.control.traffic_share import Canary

_PROBATION = 60.0  # a revision that keeps failing by itself this soon gives way to the one before
_PROBATION_FAULTS = 2


class DeployLifecycle:
    def __init__(self, service: ServiceState, fleet: Fleet, gangs: GangCoordinator) -> None:
        self.pending: PendingDeploy | None = None
        self._service = service
        self._fleet = fleet
        self._gangs = gangs
        self._probation_ends = 0.0
        self._ended: PendingDeploy | None = None
        candidate, canary = service.record.revision(service.record.candidate), service.record.canary
        if candidate and not (canary and canary.is_held):
            self._follow(candidate)

    def begin(
        self,
        spec: ServiceSpec,
        host: Host | None,
        deploy_id: str | None = None,
        canary: Canary | None = None,
        *,
        detached: bool = False,
    ) -> PendingDeploy:
        service, name = self._service, self._service.key.name
        self.end(DeploySuperseded(f"a later deploy of {name} has replaced this one"))
        service.record = service.record.with_candidate(name, spec, host, deploy_id, canary, detached=detached)
        service.router.stats.last_active = time.monotonic()
        candidate = service.record.revisions[-1]
        for replica in service.replicas.values():
            # This deploy may be the cure, and must not wait for one more try, or for a first that hangs.
            empty = replica.state is not None and replica.state.active is None
            if replica.failures or (empty and replica.info.group == candidate.group):
                replica.abandon_step()
        return self._follow(candidate)

    def change_share(self, canary: Canary, why: str) -> PendingDeploy:
        service, revision = self._service, self._service.canary
        assert revision is not None
        service.record = replace(service.record, canary=canary)
        goal = "is to be promoted" if canary.promoting else f"is to take {canary.wanted:g}% of calls"
        service.log_buffer.event(f"revision {revision.number} {goal}: {why}")
        service.router.stats.last_active = time.monotonic()
        service.wake()
        if self.pending is None:
            self.pending = self._pending_for(revision)
            self.pending.proven = {r for r in service.replicas.values() if r.revision_uid == revision.uid}
        return self.pending

    def keep_serving(self, why: Exception) -> None:
        """The serving revision is asked for: a candidate is withdrawn, and no failure is news any more."""
        service = self._service
        if service.record.candidate is not None:
            self.end(why)
        if service.record.failure() is not None:
            service.record = replace(service.record, asked_for=service.record.serving)

    def rejoin(self, revision: Revision, *, lasting: bool) -> PendingDeploy:
        """For a deployer who has come back. The deploy may have ended meanwhile."""
        service = self._service
        known = (d for d in (self.pending, self._ended) if d and d.revision.uid == revision.uid)
        if (deploy := next(known, None)) is None:
            deploy = PendingDeploy(revision, service.record.replicas)
            if self.pending is None and service.record.current() == [revision] and service.serving:
                self.pending = deploy  # until no call can reach older code
            else:
                failure = f"revision {revision.number} of {service.key.name} failed: {revision.failure}"
                deploy.end(None if revision.failure is None else Error(failure))
        deploy.lasting = lasting
        service.router.stats.last_active = time.monotonic()  # or it might expire before the first call
        if lasting and service.record.ephemeral and revision.number == service.record.serving:
            service.record = replace(service.record, ephemeral=False, clients=())
        service.wake()
        return deploy

    def attend(self, deploy: PendingDeploy, *, wait: bool) -> None:
        """One who joins a deploy keeps it going, since it may be the retry of a deployer that died."""
        record = self._service.record
        if wait:
            deploy.waiters += 1
        elif deploy.revision.number == record.candidate and not record.is_candidate_detached:
            self._service.record = record.with_candidate_detached()
            self._service.wake()

    def leave(self, deploy: PendingDeploy, *, is_own: bool) -> None:
        """One who only waits for another's deploy cannot cancel it."""
        deploy.waiters -= 1
        deploy.is_disowned |= is_own
        if deploy.is_disowned and not (deploy.waiters or self._service.record.is_candidate_detached):
            self.abandon(deploy, Error("the deploy was cancelled"))

    def abandon(self, deploy: PendingDeploy, why: Exception) -> None:
        if deploy is self.pending and self._service.record.candidate is not None:
            self.end(why)

    def refused(self, error: Exception, group: str | None, *, saved: bool) -> None:
        """The backend would not change `group`, or with None, store the record."""
        deploy, record, serving = self.pending, self._service.record, self._service.serving
        if deploy is None or (deploy.added(record) and serving and group == serving.group):
            return  # if anyone, it is the autoscaler that asks for too much
        if record.candidate and group in (None, deploy.revision.group):
            self.end(error)
        elif group is None and not saved:
            number = deploy.revision.number
            self.end(Error(f"revision {number} is serving, but that could not be stored: {error}"))

    def judge(self, now: float) -> None:
        self._warn_of_jobs(now)
        self._judge_canary(now)
        deploy, serving, replicas = self.pending, self._service.serving, self._service.replicas.values()
        if deploy is not None and self._service.record.candidate is not None:
            missed = self._gangs.missed_quorum(deploy.revision, replicas, now)
            if error := missed or deploy.verdict(self._fleet.key_of(deploy.revision), replicas, now):
                self.end(error)
        elif serving is not None and deploy is None and now < self._probation_ends:
            self._fall_back_if_failing(serving)

    def _judge_canary(self, now: float) -> None:
        found = self._fleet.trial.judgement(now, is_rising=self.pending is not None)
        if found is None or (canary := self._service.record.canary) is None:
            return
        if found.answer == "worse":
            self.end(ServiceHealthError(f"the canary was withdrawn, since {found.reason}"))
        elif found.answer == "passed":
            self.change_share(canary.stepped_up(), found.reason)

    def has_canary_taken_over(self) -> bool:
        canary, split = self._service.record.canary, self._service.router.split
        return bool(canary and canary.promoting and split and split.percent == 100)

    def keep_up_with(self, serving: Revision) -> None:
        """New pods must match the old ones that take calls, but not those that no node can hold."""
        deploy, service = self.pending, self._service
        if deploy is not None and deploy.added(service.record) and deploy.revision.group != serving.group:
            working = sum(r.routed and r.info.group == serving.group for r in service.replicas.values())
            deploy.size = max(deploy.size, starting_size(deploy.revision.spec, working))

    def promote(self, now: float) -> None:
        deploy, service = self.pending, self._service
        assert deploy is not None
        spec = deploy.revision.spec
        size = deploy.size if spec.autoscaling or spec.distribution else spec.replicas
        if spec.autoscaling and deploy.added(service.record):
            size = max(size, starting_size(spec, service.record.replicas))
        service.record = service.record.promoted(self._fleet.interface_of(deploy.revision), size)
        if deploy.lasting:
            service.record = replace(service.record, ephemeral=False, clients=())
        service.scaler = Scaler(service.router, size, now)
        has_fallen_back = service.record.asked_for is not None
        self._probation_ends = 0.0 if has_fallen_back else now + _PROBATION
        service.router.stats.last_active = now
        service.log_buffer.event(f"revision {service.record.serving} is serving")

    def finish(self, *, saved: bool) -> None:
        """A deploy returns once it is stored, and no call can reach older code, or a canary has its share."""
        deploy, service, canary = self.pending, self._service, self._service.record.canary
        if deploy is None or not saved:
            return
        if canary is not None and canary.is_held:
            service.log_buffer.event(f"revision {deploy.revision.number} takes {canary.wanted:g}% of calls")
            self.end(None)
        elif service.record.candidate is None and self._fleet.has_switched_to(service.serving):
            self.end(None)

    def end(self, error: Exception | None) -> None:
        """With an error the candidate fails, even a canary whose deploy has returned."""
        deploy, self.pending, service = self.pending, None, self._service
        if error is not None and (number := service.record.candidate) is not None:
            service.record = service.record.with_failure(number, str(error))
            service.log_buffer.event(f"revision {number} failed: {error}")
            self._ended = None
        if deploy is not None:
            deploy.end(error)
            self._ended = deploy
        service.wake()

    def _pending_for(self, revision: Revision) -> PendingDeploy:
        record = self._service.record
        current = None if record.serving is None else record.replicas
        return PendingDeploy(revision, starting_size(revision.spec, current), record.replicas)

    def _follow(self, revision: Revision) -> PendingDeploy:
        self.pending = self._pending_for(revision)
        self._service.log_buffer.event(f"deploying revision {revision.number}")
        self._fleet.endangered_jobs.since.clear()  # each deploy gives them their whole time
        self._warn_of_jobs(time.monotonic())
        self._service.wake()
        return self.pending

    def _warn_of_jobs(self, now: float) -> None:
        deploy, endangered = self.pending, self._fleet.endangered_jobs.review(now)
        if deploy is None or not (fresh := endangered.keys() - deploy.doomed_jobs):
            return
        warning = (
            f"this deploy will end the {naming(fresh)} if still running after drain_timeout "
            f"({self._service.spec.serving.drain_timeout:g} s), since "
            f"{', and '.join(sorted({endangered[job] for job in fresh}))}. Cancel the deploy to prevent that"
        )
        deploy.doomed_jobs |= fresh
        deploy.warnings.append(warning)
        self._service.log_buffer.event(warning, limit=EVENT_LIMIT)

    def _fall_back_if_failing(self, serving: Revision) -> None:
        service, previous = self._service, self._service.record.previous()
        for replica in service.replicas.values():
            failing = replica.state and replica.state.faults >= _PROBATION_FAULTS
            if previous and failing and self._fleet.revision_on(replica) is serving:
                cause = replica.cause or "its workers keep failing"
                service.log_buffer.event(f"revision {serving.number} gives way to {previous.number}: {cause}")
                service.record = service.record.with_failure(serving.number, cause)
                self.begin(previous.spec_to_return_from(serving), previous.host)
                service.record, self._probation_ends = replace(service.record, asked_for=serving.number), 0.0
                return

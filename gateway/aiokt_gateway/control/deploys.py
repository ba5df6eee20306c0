"""The life of a service's deploys: each is begun, judged and promoted, and may yet give way to the last."""

import time
from dataclasses import replace

from aiokt.wire.errors import DeploySuperseded, Error
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import EVENT_LIMIT
from aiokt_gateway.control.endangered_jobs import naming
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.scaling import Scaler, starting_size
from aiokt_gateway.control.state import ServiceState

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
        if candidate := service.record.revision(service.record.candidate):
            self._follow(candidate)

    def begin(self, spec: ServiceSpec, host: Host | None, deploy_id: str | None = None) -> PendingDeploy:
        service, name = self._service, self._service.key.name
        if self.pending is not None:
            self.end(DeploySuperseded(f"a later deploy of {name} has replaced this one"))
        service.record = service.record.with_candidate(name, spec, host, deploy_id)
        service.fell_back, service.router.stats.last_active = False, time.monotonic()
        candidate = service.record.revisions[-1]
        for replica in service.replicas.values():
            # This deploy may be the cure, and must not wait for one more try, or for a first that hangs.
            empty = replica.state is not None and replica.state.active is None
            if replica.failures or (empty and replica.info.group == candidate.group):
                replica.abandon_step()
        return self._follow(candidate)

    def rejoin(self, revision: Revision, *, lasting: bool) -> PendingDeploy:
        """For a deployer who has come back. The deploy may have ended meanwhile."""
        service = self._service
        known = (d for d in (self.pending, self._ended) if d and d.revision.uid == revision.uid)
        if (deploy := next(known, None)) is None:
            deploy = PendingDeploy(revision, service.record.replicas)
            if self.pending is None and revision.number == service.record.serving:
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
        deploy, serving, replicas = self.pending, self._service.serving, self._service.replicas.values()
        if deploy is not None and self._service.record.candidate is not None:
            missed = self._gangs.missed_quorum(deploy.revision, replicas, now)
            if error := missed or deploy.verdict(self._fleet.key_of(deploy.revision), replicas, now):
                self.end(error)
        elif serving is not None and deploy is None and now < self._probation_ends:
            self._fall_back_if_failing(serving)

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
        self._probation_ends = 0.0 if service.fell_back else now + _PROBATION
        service.router.stats.last_active = now
        service.log_buffer.event(f"revision {service.record.serving} is serving")

    def finish(self, *, saved: bool) -> None:
        """A deploy returns once its revision is stored, and no call can reach older code."""
        promoted = self.pending is not None and self._service.record.candidate is None
        if promoted and saved and self._fleet.has_switched_to(self._service.serving):
            self.end(None)

    def end(self, error: Exception | None) -> None:
        deploy, self.pending, service = self.pending, None, self._service
        assert deploy is not None
        if error is not None and service.record.candidate is not None:
            service.record = service.record.with_failure(deploy.revision.number, str(error))
            service.log_buffer.event(f"revision {deploy.revision.number} failed: {error}")
        deploy.end(error)
        self._ended = deploy
        service.wake()

    def _follow(self, revision: Revision) -> PendingDeploy:
        record = self._service.record
        current = None if record.serving is None else record.replicas
        self.pending = PendingDeploy(revision, starting_size(revision.spec, current), record.replicas)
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
                self.begin(previous.spec, previous.host)
                service.fell_back, self._probation_ends = True, 0.0
                return

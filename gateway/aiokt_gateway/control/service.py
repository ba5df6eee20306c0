"""One service: its record, its deploys, and the level-triggered step that keeps its replicas to them.

`reconcile` never waits. It reads the present state, asks the planner, and hands the slow work to
the provisioner and the replicas, each of which asks for another pass when it is done.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from aiokt.wire.errors import (
    DeploySuperseded,
    Error,
    PodTerminatedError,
    ServiceNotFound,
    ServiceTimeoutError,
)
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.storage.blobs import BlobStore
from aiokt_gateway.backends.base import Backend, ReplicaInfo, ServiceKey
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.loader import Loader
from aiokt_gateway.control.log_buffer import LogBuffer
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.provisioner import Provisioner
from aiokt_gateway.control.records import Record, Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.report import replica_cause, service_cause
from aiokt_gateway.control.scaling import Scaler, launch_size
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.tasks import Tasks

_PROBATION = 60.0  # a revision that keeps failing by itself this soon gives way to the one before
_PROBATION_FAULTS = 2
_ADOPTION_TIMEOUT = 5.0
_HOPELESS_AFTER = 3  # failed loads on every replica, before waiting calls are given the error


class Service:
    def __init__(
        self, key: ServiceKey, record: Record, backend: Backend, store: BlobStore, *, stored: bool
    ) -> None:
        self.key = key
        self.record = record
        self.router = ServiceRouter(key.name)
        self.log_buffer = LogBuffer()
        self.stopping = False
        self.released = False  # by the owner of an ephemeral service
        self.trouble: str | None = None
        self.fell_back = False
        self.restarts = 0  # of replicas that are gone, so that the total never falls
        self.changed = asyncio.Event()  # set, and replaced, after every pass
        self._tasks = Tasks()
        self.gangs = GangCoordinator(self.router, self.log_buffer, self._tasks, self.wake)
        self.scaler = Scaler(self.router, record.replicas, time.monotonic())
        self.fleet = Fleet(
            lambda: self.record, self.router, self.gangs, Loader(backend, store, key, record.credential)
        )
        self.replicas = self.fleet.replicas
        self._provisioner = Provisioner(backend, key, record if stored else None, self.wake, self.refused)
        self._provisioning = self._tasks.start(self._provisioner.run())
        self._launch: PendingDeploy | None = None
        self._lost: Exception | None = None
        self._probation_ends = 0.0
        self._adoption_ends = time.monotonic() + _ADOPTION_TIMEOUT if stored else 0.0
        self._due = False
        self.router.on_starved = self.wake
        if candidate := record.revision(record.candidate):
            self._begin_launch(candidate)

    @property
    def serving(self) -> Revision | None:
        return self.record.revision(self.record.serving)

    @property
    def spec(self) -> ServiceSpec:
        return (self.serving or self.record.revisions[-1]).spec

    @property
    def saved(self) -> bool:
        return self._provisioner.stored is self.record

    @property
    def launching(self) -> bool:
        return self._launch is not None

    @property
    def unwanted(self) -> bool:
        """Ephemeral and released, with no deploy under way that would make it last."""
        return self.released and self.record.ephemeral and not (self._launch and self._launch.lasting)

    def check_attended(self) -> None:
        """Raise if it is the gateway that is going, so that no one takes that for the service's end."""
        if self._lost is not None:
            raise self._lost.with_traceback(None)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_attended()
            if self.stopping:
                raise ServiceNotFound(f"{self.key.name} was torn down meanwhile")
            await self.changed.wait()

    # What users ask for

    def deploy(self, spec: ServiceSpec, host: Host | None) -> PendingDeploy:
        if self._launch is not None:
            self._end_launch(DeploySuperseded(f"a later deploy of {self.key.name} has replaced this one"))
        self.record = self.record.with_candidate(self.key.name, spec, host)
        self.fell_back, self.router.stats.last_active = False, time.monotonic()
        candidate = self.record.revisions[-1]
        for replica in self.replicas.values():
            # This deploy may be the cure, and must not wait for one more try, or for a first that hangs.
            empty = replica.state is not None and replica.state.active is None
            if replica.failures or (empty and replica.info.group == candidate.group):
                replica.abandon_step()
        return self._begin_launch(candidate)

    def abandon(self, launch: PendingDeploy, why: Exception) -> None:
        if launch is self._launch and self.record.candidate is not None:
            self._end_launch(why)

    def scale(self, replicas: int, why: str) -> None:
        if replicas != self.record.replicas:
            self.log_buffer.event(f"scaling from {self.record.replicas} to {replicas} replicas: {why}")
            self.record = replace(self.record, replicas=replicas)
            self.wake()

    async def aclose(self, why: Exception, *, lost: Exception | None = None) -> None:
        """Stop looking after the service. Its replicas and its stored record stay as they are.

        With `lost` the service lives on, and that ends what has begun: calls, watches and log tails.
        """
        self.stopping, self._lost = True, lost
        if self._launch is not None:
            self._launch.end(why)
        self.router.configure(self.spec.serving, (), None)
        self.router.fail_waiting(why)
        for replica in self.replicas.values():
            replica.close(lost or why)
        self.log_buffer.close()
        self._announce()
        self._provisioner.stop()
        await asyncio.wait([self._provisioning])
        await self._tasks.aclose()

    # What the backend reports

    def replica_changed(self, info: ReplicaInfo) -> None:
        known = self.replicas.get(info.name)
        if known is not None and known.info.incarnation == info.incarnation:
            known.update(info)
            return
        if known is not None:
            self._lose(known, info.ended or PodTerminatedError(info.name, "Restarted"))
        self.replicas[info.name] = Replica(
            info, self.record.credential, self.log_buffer, self._tasks, self._stirred
        )
        self._provisioner.suspect([info.group])
        self.wake()

    def replica_removed(self, info: ReplicaInfo) -> None:
        if known := self.replicas.pop(info.name, None):
            self.restarts += known.info.restarts
            if not known.leaving:
                self._provisioner.doubt(info.group)
            self._lose(known, info.ended or PodTerminatedError(info.name, "Deleted"))
            self.log_buffer.bury(info.name)

    def refused(self, error: Exception, group: str | None) -> None:
        self.trouble = str(error)
        self.log_buffer.event(self.trouble)
        if self._launch and self._launch.added(self.record) and self.serving and group == self.serving.group:
            return  # it is the autoscaler that asks for too much
        if self._launch and self.record.candidate and group in (None, self._launch.revision.group):
            self._end_launch(error)
        elif self._launch and group is None and not self.saved:
            number = self._launch.revision.number
            self._end_launch(Error(f"revision {number} is serving, but that could not be stored: {error}"))

    def _lose(self, replica: Replica, how: PodTerminatedError) -> None:
        self.restarts += replica.worker_restarts
        if replica.state is not None and not replica.leaving:
            self.log_buffer.event(str(how))
            if self._launch is not None:
                self._launch.pod_lost(replica, how)
        replica.leaving = True
        self.reconcile()  # first, so that a gang's calls learn that a member left
        replica.close(how)

    def _stirred(self, replica: Replica) -> None:
        # A replica that can take no call leaves the routes before the next frame is read.
        # A gang's calls learn that a member is lost before they fail with its session.
        lost = replica.state is None and replica.destination.in_flight
        if lost or (replica.routed and not replica.healthy):
            self.reconcile()
        else:
            self.wake()

    # Closing the gap

    def wake(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self.reconcile)

    def reconcile(self) -> None:
        self._due = False
        if self.stopping:
            return
        now = time.monotonic()
        self.gangs.update_memberships(self.record.current(), self.serving, self.replicas.values(), now)
        self._evict_the_unreachable()
        self._judge(now)
        self._autoscale(now)
        plan = self.fleet.plan(self._launch, now)
        if plan.promote:
            self._promote(now)
            plan = self.fleet.plan(self._launch, now)
        if not self._is_adopting(now):
            self._provisioner.want(self.record, plan.sizes, self.fleet.carry_out(plan, now))
        self.fleet.route(plan)
        if self.saved and len(self.router.destinations) >= self.record.replicas:
            self.trouble = None
        self._finish_launch()
        self._fail_hopeless_calls(now)
        self._announce()

    def _is_adopting(self, now: float) -> bool:
        """A new gateway changes nothing until the replicas have said what they run, or had time to."""
        unheard = (r.info.address and not (r.state or r.info.terminating) for r in self.replicas.values())
        if now >= self._adoption_ends or not any(unheard):
            self._adoption_ends = 0.0
        return now < self._adoption_ends

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _evict_the_unreachable(self) -> None:
        """A backend replaces only the pods that die, and one that is frozen or cut off does not."""
        timeout = self.spec.launch_timeout
        for replica in self.replicas.values():
            if not (replica.evicting or replica.leaving) and replica.is_out_of_reach(timeout):
                replica.evicting = True
                self.log_buffer.event(f"replacing {replica.name}: the gateway cannot reach it")

    def _judge(self, now: float) -> None:
        launch, serving, replicas = self._launch, self.serving, self.replicas.values()
        if launch is not None and self.record.candidate is not None:
            missed = self.gangs.missed_quorum(launch.revision, replicas, now)
            if error := missed or launch.verdict(self.fleet.key_of(launch.revision), replicas, now):
                self._end_launch(error)
        elif serving is not None and launch is None and now < self._probation_ends:
            self._fall_back_if_failing(serving)

    def _autoscale(self, now: float) -> None:
        launch, serving, replicas = self._launch, self.serving, self.replicas.values()
        if serving is None:
            return
        if decision := self.scaler.decide(serving.spec, replicas, self.record.replicas, now):
            self.scale(decision.replicas, decision.reason)
        if launch is not None and launch.added(self.record) and launch.revision.group != serving.group:
            # New pods must match the old ones that take calls, but not those that no node can hold.
            working = sum(r.routed and r.info.group == serving.group for r in replicas)
            launch.size = max(launch.size, launch_size(launch.revision.spec, working))

    def _fall_back_if_failing(self, serving: Revision) -> None:
        previous = self.record.previous()
        for replica in self.replicas.values():
            failing = replica.state and replica.state.faults >= _PROBATION_FAULTS
            if previous and failing and self.fleet.revision_on(replica) is serving:
                cause = replica_cause(replica) or "its workers keep failing"
                self.log_buffer.event(f"revision {serving.number} gives way to {previous.number}: {cause}")
                self.record = self.record.with_failure(serving.number, cause)
                self.deploy(previous.spec, previous.host)
                self.fell_back, self._probation_ends = True, 0.0
                return

    def _fail_hopeless_calls(self, now: float) -> None:
        serving, replicas = self.serving, self.replicas.values()
        if not self.router.waiting or serving is None or self._launch is not None:
            return
        if missed := self.gangs.missed_quorum(serving, replicas, now):
            self.router.fail_waiting(missed)
        elif self.router.destinations and not self.gangs.is_short:
            return
        elif replicas and all(replica.failed_steps >= _HOPELESS_AFTER for replica in replicas):
            self.router.fail_waiting(next(error for r in replicas for error in r.failures.values()))
        else:
            timeout = serving.spec.launch_timeout
            why = service_cause(self) or ("none has started" if self.record.replicas else "it is scaled to 0")
            error = ServiceTimeoutError(f"{self.key.name} had no ready replica for {timeout:g} s: {why}")
            if not any(replica.destination.in_flight for replica in replicas):
                self.router.fail_waiting(error, arrived_before=now - timeout)

    # A launch, from first to last

    def _begin_launch(self, revision: Revision) -> PendingDeploy:
        current = None if self.record.serving is None else self.record.replicas
        self._launch = PendingDeploy(revision, launch_size(revision.spec, current), self.record.replicas)
        self.log_buffer.event(f"deploying revision {revision.number}")
        self.wake()
        return self._launch

    def _promote(self, now: float) -> None:
        assert self._launch is not None
        spec = self._launch.revision.spec
        size = self._launch.size if spec.autoscaling or spec.distribution else spec.replicas
        if spec.autoscaling and self._launch.added(self.record):
            size = max(size, launch_size(spec, self.record.replicas))
        self.record = self.record.promoted(self.fleet.interface_of(self._launch.revision), size)
        if self._launch.lasting:
            self.record = replace(self.record, ephemeral=False)
        self.scaler = Scaler(self.router, size, now)
        self._probation_ends = 0.0 if self.fell_back else now + _PROBATION
        self.router.stats.last_active = now
        self.log_buffer.event(f"revision {self.record.serving} is serving")

    def _finish_launch(self) -> None:
        """A deploy returns once its revision is stored, and no call can reach older code."""
        promoted = self._launch is not None and self.record.candidate is None
        if promoted and self.saved and self.fleet.has_switched_to(self.serving):
            self._end_launch(None)

    def _end_launch(self, error: Exception | None) -> None:
        launch, self._launch = self._launch, None
        assert launch is not None
        if error is not None and self.record.candidate is not None:
            self.record = self.record.with_failure(launch.revision.number, str(error))
            self.log_buffer.event(f"revision {launch.revision.number} failed: {error}")
        launch.end(error)
        self.wake()

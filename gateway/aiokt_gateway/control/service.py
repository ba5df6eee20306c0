"""One service: its record, its replicas, and the level-triggered step that closes the gap.

`reconcile` never waits. It reads the present state, asks the planner, and hands the slow work to
the provisioner and the replicas, each of which asks for another pass when it is done.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiokt.wire.blobs import BlobStore
from aiokt.wire.errors import DeploySuperseded, PodTerminatedError, ServiceNotFound, ServiceTimeoutError
from aiokt.wire.spec import Host, ServiceSpec
from aiokt.wire.status import Interface
from aiokt_gateway.backends.base import Backend, ReplicaInfo, ServiceKey
from aiokt_gateway.control import rollout
from aiokt_gateway.control.gangs import Gangs
from aiokt_gateway.control.journal import Journal
from aiokt_gateway.control.launch import Launch
from aiokt_gateway.control.loader import Loader, concurrency_of
from aiokt_gateway.control.provisioner import Provisioner
from aiokt_gateway.control.records import Record, Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.report import replica_cause, service_cause
from aiokt_gateway.control.scaling import Scaler, launch_size
from aiokt_gateway.routing.balancers import weight_of
from aiokt_gateway.routing.pool import Pool
from aiokt_gateway.tasks import Tasks

_PROBATION = 60.0  # a revision that keeps failing by itself this soon gives way to the one before
_PROBATION_FAULTS = 2
_HOPELESS_AFTER = 3  # failed loads on every replica, before waiting calls are given the error


class Service:
    def __init__(
        self, key: ServiceKey, record: Record, backend: Backend, store: BlobStore, *, stored: bool
    ) -> None:
        self.key = key
        self.record = record
        self.replicas: dict[str, Replica] = {}
        self.pool = Pool(key.name)
        self.journal = Journal()
        self.stopping = False
        self.trouble: str | None = None
        self.fell_back = False
        self.restarts = 0  # of replicas that are gone, so that the total never falls
        self.changed = asyncio.Event()  # set, and replaced, after every pass
        self._tasks = Tasks()
        self.gangs = Gangs(self.pool, self.journal, self._tasks, self.wake)
        self.scaler = Scaler(self.pool, record.replicas, time.monotonic())
        self._loader = Loader(backend, store, key, record.credential)
        self._provisioner = Provisioner(backend, key, record if stored else None, self.wake, self.refused)
        self._provisioning = self._tasks.start(self._provisioner.run())
        self._launch: Launch | None = None
        self._probation_ends = 0.0
        self._due = False
        self.pool.on_starved = self.wake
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

    def revision_on(self, replica: Replica) -> Revision | None:
        uid = ((replica.state and replica.state.active) or "").partition("/")[0]
        return next((revision for revision in self.record.revisions if revision.uid == uid), None)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.stopping:
                raise ServiceNotFound(f"{self.key.name} was torn down meanwhile")
            await self.changed.wait()

    # What users ask for

    def deploy(self, spec: ServiceSpec, host: Host | None) -> Launch:
        if self._launch is not None:
            self._end_launch(DeploySuperseded(f"a later deploy of {self.key.name} has replaced this one"))
        self.record = self.record.with_candidate(self.key.name, spec, host)
        self.fell_back, self.pool.tally.last_active = False, time.monotonic()
        return self._begin_launch(self.record.revisions[-1])

    def abandon(self, launch: Launch, why: Exception) -> None:
        if launch is self._launch and self.record.candidate is not None:
            self._end_launch(why)

    def scale(self, replicas: int, why: str) -> None:
        if replicas != self.record.replicas:
            self.journal.event(f"scaling from {self.record.replicas} to {replicas} replicas: {why}")
            self.record = replace(self.record, replicas=replicas)
            self.wake()

    async def aclose(self, why: Exception) -> None:
        """Stop looking after the service. Its replicas and its stored record stay as they are."""
        self.stopping = True
        if self._launch is not None:
            self._launch.end(why)
        self.pool.configure(self.spec.serving, (), None)
        self.pool.fail_waiting(why)
        for replica in self.replicas.values():
            replica.close(why)
        self.journal.close()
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
            info, self.record.credential, self.journal, self._tasks, self._stirred
        )
        self._provisioner.suspect([info.group])
        self.wake()

    def replica_removed(self, info: ReplicaInfo) -> None:
        if known := self.replicas.pop(info.name, None):
            self.restarts += known.info.restarts
            self._lose(known, info.ended or PodTerminatedError(info.name, "Deleted"))
            self.journal.bury(info.name)

    def refused(self, error: Exception, group: str | None) -> None:
        self.trouble = str(error)
        self.journal.event(self.trouble)
        if self._launch is not None and group in (None, self._launch.revision.group):
            self._end_launch(error)

    def _lose(self, replica: Replica, how: PodTerminatedError) -> None:
        self.restarts += replica.state.restarts if replica.state else 0
        if replica.state is not None and not replica.leaving:
            self.journal.event(str(how))
            if self._launch is not None:
                self._launch.pod_lost(replica, how)
        replica.leaving = True
        self.reconcile()  # first, so that a gang's calls learn that a member left
        replica.close(how)

    def _stirred(self, replica: Replica) -> None:
        # A replica that can take no call leaves the routes before the next frame is read.
        if replica.destination in self.pool.destinations and not replica.healthy:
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
        wanted = [r for r in (self.serving, self.record.revision(self.record.candidate)) if r is not None]
        self.gangs.muster(wanted, self.serving, self.replicas.values(), now)
        self._judge(now)
        plan = self._plan(now)
        if plan.promote:
            self._promote(now)
            plan = self._plan(now)
        self._take_steps(plan, now)
        self._route(plan)
        self._finish_launch()
        self._fail_hopeless_calls(now)
        self._announce()

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _workers_key(self, revision: Revision) -> str:
        roster = self.gangs.rosters.get(revision.group)
        return revision.uid if roster is None else f"{revision.uid}/{roster.digest}"

    def _judge(self, now: float) -> None:
        launch, serving, replicas = self._launch, self.serving, self.replicas.values()
        if launch is not None and self.record.candidate is not None:
            error = self.gangs.missed_quorum(launch.revision, replicas, now)
            if error := error or launch.verdict(self._workers_key(launch.revision), replicas, now):
                self._end_launch(error)
        elif serving is not None and launch is None:
            if self.scaler.decide(serving.spec, replicas, self.record.replicas, now) != self.record.replicas:
                assert self.scaler.report is not None
                self.scale(self.scaler.report["replicas"], self.scaler.report["reason"])
            if now < self._probation_ends:
                self._fall_back_if_failing(serving)

    def _fall_back_if_failing(self, serving: Revision) -> None:
        previous = self.record.previous()
        for replica in self.replicas.values():
            failing = replica.state and replica.state.faults >= _PROBATION_FAULTS
            if previous and failing and self.revision_on(replica) is serving:
                cause = replica_cause(replica) or "its workers keep failing"
                self.journal.event(f"revision {serving.number} gives way to {previous.number}: {cause}")
                self.record = self.record.with_failure(serving.number, cause)
                self.deploy(previous.spec, previous.host)
                self.fell_back, self._probation_ends = True, 0.0
                return

    def _plan(self, now: float) -> rollout.Plan:
        serving, candidate = self.serving, self.record.revision(self.record.candidate)
        numbers = {self._workers_key(r): r.number for r in (serving, candidate) if r is not None}
        slots = [
            self._slot(replica, numbers, now)
            for replica in self.replicas.values()
            if not (replica.leaving or replica.info.terminating)
        ]
        return rollout.plan(
            self._goal(serving, self.record.replicas) if serving else None,
            self._goal(candidate, self._launch.size) if candidate and self._launch else None,
            slots,
        )

    def _goal(self, revision: Revision, size: int) -> rollout.Goal:
        spec, roster = revision.spec, self.gangs.rosters.get(revision.group)
        usages = (replica.usage for replica in self.replicas.values() if replica.usage)
        exclusive = (
            bool(spec.pod.gpus or spec.pod.gpu_fraction or spec.pod.gpu_memory or spec.distribution)
            or spec.code.target.kind == "app"
            or any(usage.memory_limit and 2 * usage.memory > usage.memory_limit for usage in usages)
        )
        quorum = None if roster is None else len(roster.members) or size
        return rollout.Goal(revision.number, revision.group, size, spec.serving.update, exclusive, quorum)

    def _slot(self, replica: Replica, numbers: dict[str, int], now: float) -> rollout.Slot:
        state, roster = replica.state, self.gangs.rosters.get(replica.info.group)
        active, staged = (
            None if key is None else numbers.get(key, rollout.UNKNOWN)
            for key in ((state.active, state.staged) if state else (None, None))
        )
        overdue = now - (replica.draining_since or now) > self.spec.serving.drain_timeout
        newest = next(reversed(numbers), "")
        if replica.step_key is not None and replica.step_key not in numbers:
            replica.abandon_step()
        return rollout.Slot(
            name=replica.name,
            group=replica.info.group,
            connected=replica.connected and (roster is None or replica in roster.members),
            active=active,
            staged=staged,
            healthy=replica.healthy,
            in_flight=0 if overdue else replica.destination.in_flight,
            routed=replica.destination in self.pool.destinations,
            busy=replica.busy_for(newest),
        )

    def _take_steps(self, plan: rollout.Plan, now: float) -> None:
        for replica in self.replicas.values():
            draining = replica.name in plan.drain or replica.evicting
            replica.destination.draining = draining
            replica.draining_since = (replica.draining_since or now) if draining else None
            overdue = now - (replica.draining_since or now) > self.spec.serving.drain_timeout
            if replica.evicting and not replica.leaving and (overdue or not replica.destination.in_flight):
                plan.remove.add(replica.name)
        for name, (step, number) in plan.steps.items():
            revision = self.record.revision(number)
            assert revision is not None
            replica, key = self.replicas[name], self._workers_key(revision)
            if step in ("load", "swap"):
                roster = self.gangs.rosters.get(revision.group)
                work = partial(self._loader.load, replica, revision, key, roster, exclusive=step == "swap")
            else:
                work = partial(replica.operate, step, {"key": key} if step == "activate" else {})
            replica.begin(key, work)
        for name in plan.remove:
            self.replicas[name].leaving = True
        self._provisioner.want(self.record, plan.sizes, {n: self.replicas[n].info.group for n in plan.remove})

    def _route(self, plan: rollout.Plan) -> None:
        destinations = []
        for name, replica in self.replicas.items():
            revision = self.revision_on(replica)
            if name in plan.route and revision and replica.state and replica.healthy and not replica.evicting:
                spec, destination = revision.spec, replica.destination
                each = concurrency_of(spec, revision.interface or replica.state.interface)
                destination.processes = (spec.distribution or spec.serving).num_proc
                if spec.distribution and replica.state.workers < destination.processes:
                    continue
                destination.capacity = each if spec.distribution else each * replica.state.workers
                destination.weight = weight_of(spec.autoscaling, replica.info.gpu_type, replica.info.gpus)
                destinations.append(destination)
        serving = self.serving
        gang = self.gangs.formation(serving, self._workers_key(serving)) if serving else None
        self.pool.configure(self.spec.serving, destinations, gang)
        if self.saved and len(destinations) >= self.record.replicas:
            self.trouble = None

    def _fail_hopeless_calls(self, now: float) -> None:
        serving, replicas = self.serving, self.replicas.values()
        if not self.pool.waiting or serving is None or self._launch is not None:
            return
        if missed := self.gangs.missed_quorum(serving, replicas, now):
            self.pool.fail_waiting(missed)
        elif self.pool.destinations:
            return
        elif replicas and all(replica.failed_steps >= _HOPELESS_AFTER for replica in replicas):
            self.pool.fail_waiting(next(error for r in replicas for error in r.failures.values()))
        else:
            timeout = serving.spec.launch_timeout
            why = service_cause(self) or ("none has started" if self.record.replicas else "it is scaled to 0")
            error = ServiceTimeoutError(f"{self.key.name} had no ready replica for {timeout:g} s: {why}")
            if not any(replica.destination.in_flight for replica in replicas):
                self.pool.fail_waiting(error, arrived_before=now - timeout)

    # A launch, from first to last

    def _begin_launch(self, revision: Revision) -> Launch:
        current = None if self.record.serving is None else self.record.replicas
        self._launch = Launch(revision, launch_size(revision.spec, current))
        self.journal.event(f"deploying revision {revision.number}")
        self.wake()
        return self._launch

    def _promote(self, now: float) -> None:
        assert self._launch is not None
        spec, key = self._launch.revision.spec, self._workers_key(self._launch.revision)
        states = (replica.state for replica in self.replicas.values() if replica.state)
        interface = next((s.interface for s in states if key == (s.staged or s.active)), None)
        size = self._launch.size if spec.autoscaling or spec.distribution else spec.replicas
        self.record = self.record.promoted(interface or Interface(), size)
        self.scaler = Scaler(self.pool, size, now)
        self._probation_ends = 0.0 if self.fell_back else now + _PROBATION
        self.pool.tally.last_active = now
        self.journal.event(f"revision {self.record.serving} is serving")

    def _finish_launch(self) -> None:
        """A deploy returns once its revision is stored, and no call can reach older code."""
        if self._launch is not None and self.record.candidate is None and self.saved:
            routed = (r for r in self.replicas.values() if r.destination in self.pool.destinations)
            switching = any(
                replica.state and replica.state.staged
                for replica in self.replicas.values()
                if replica.connected
            )
            if not switching and all(self.revision_on(replica) is self.serving for replica in routed):
                self._end_launch(None)

    def _end_launch(self, error: Exception | None) -> None:
        launch, self._launch = self._launch, None
        assert launch is not None
        if error is not None and self.record.candidate is not None:
            self.record = self.record.with_failure(launch.revision.number, str(error))
            self.journal.event(f"revision {launch.revision.number} failed: {error}")
        launch.end(error)
        self.wake()

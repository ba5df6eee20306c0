"""A service's replicas: shown to the rollout planner, set to work on its plan, and offered to routing."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from aiokt.wire.schema.status import Interface
from aiokt_gateway.backends.pace import pace
from aiokt_gateway.control.canary.trial import CanaryTrial
from aiokt_gateway.control.endangered_jobs import EndangeredJobs, is_exclusive
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.loader import Loader, concurrency_of
from aiokt_gateway.control.lost_files import LostFiles
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replays import Replays
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.rollout import UNKNOWN, Goal, RolloutPlan, Slot, plan
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.routing.balancers import weight_of
from aiokt_gateway.routing.side import Side


class Fleet:
    def __init__(
        self,
        service: ServiceState,
        gangs: GangCoordinator,
        loader: Loader,
        files: LostFiles,
        replays: Replays,
        *,
        has_spot_nodes: bool,
    ) -> None:
        self._has_spot_nodes = has_spot_nodes
        self.endangered_jobs = EndangeredJobs(service)
        self.trial = CanaryTrial(service)
        self._pending: PendingDeploy | None = None
        self._in_place: Revision | None = None  # the candidate, if the running workers are to take it
        self._service = service
        self._gangs = gangs
        self._loader = loader
        self._files = files
        self._replays = replays

    @property
    def size(self) -> int:
        """How many replicas should take calls."""
        record = self._service.record
        return sum(self.trial.sizes(self._pending)) if record.canary else record.replicas

    @property
    def routed(self) -> int:
        return sum(replica.routed for replica in self._service.replicas.values())

    def key_of(self, revision: Revision) -> str:
        """The name that a pod knows this revision's workers by."""
        membership = self._gangs.memberships.get(revision.group)
        return revision.uid if membership is None else f"{revision.uid}/{membership.digest}"

    def revision_on(self, replica: Replica) -> Revision | None:
        uid = replica.revision_uid
        return next((revision for revision in self._service.record.revisions if revision.uid == uid), None)

    def interface_of(self, revision: Revision) -> Interface:
        states = (replica.state for replica in self._service.replicas.values() if replica.state)
        found = (
            state.interface for state in states if (state.staged or state.active) == self.key_of(revision)
        )
        # In a Ray gang, only the head has methods.
        return max(filter(None, found), key=lambda interface: len(interface.methods), default=Interface())

    def has_switched_to(self, revision: Revision | None) -> bool:
        """Whether no call can reach other code any more, and no replica is still changing over."""
        return not any(
            (replica.connected and replica.state and replica.state.staged)
            or (replica.routed and self.revision_on(replica) is not revision)
            for replica in self._service.replicas.values()
            if replica.routed or not (replica.leaving or replica.destination.draining)
        )

    def plan(self, pending: PendingDeploy | None, now: float) -> RolloutPlan:
        record = self._service.record
        serving, candidate = record.revision(record.serving), record.revision(record.candidate)
        self._pending = pending
        self._in_place = (
            candidate if serving and candidate and self._keeps_state(serving, candidate) else None
        )
        numbers = {self.key_of(revision): revision.number for revision in record.current()}
        newest = {revision.group: self.key_of(revision) for revision in record.current()}
        replicas = self._service.replicas.values()
        slots = [
            self._slot(replica, numbers, newest.get(replica.info.group, ""), now)
            for replica in replicas
            if not (replica.leaving or replica.info.terminating)
        ]
        return plan(*self._goals(serving, candidate, pending), slots, len(replicas) - len(slots))

    def _keeps_state(self, serving: Revision, candidate: Revision) -> bool:
        """All replicas do, or none: a gang's ranks start together, and others should not differ either."""
        if not candidate.spec.keep_state or self._pending is None or self._pending.is_afresh:
            return False
        states = [
            r.state for r in self._service.replicas.values() if r.state and r.info.group == serving.group
        ]
        # A gateway that has just taken over knows a gang's key only once all its pods have answered.
        is_formed = (membership := self._gangs.memberships.get(serving.group)) and membership.members
        if candidate.group != serving.group:
            is_image = candidate.spec.pod.image != serving.spec.pod.image
            self._start_afresh(f"the {'image' if is_image else 'compute'} changed, which takes new pods")
        elif any(state.edited is None for state in states):
            self._start_afresh("its pods are of an earlier release; tear the service down once")
        elif is_formed and any(state.active != self.key_of(serving) for state in states):
            self._start_afresh("not all of the gang is running")
        return not self._pending.is_afresh

    def _start_afresh(self, why: str) -> None:
        if self._pending is not None and not self._pending.is_afresh:
            self._pending.is_afresh, self._in_place = True, None
            self.endangered_jobs.afresh = self._pending.revision.uid
            self._pending.warn(warning := f"keep_state: starting afresh, since {why}")
            self._service.log_buffer.event(warning)

    def _warn(self, revision: Revision, warnings: Sequence[str] | None) -> None:
        if self._pending is not None and self._pending.revision.uid == revision.uid:
            for warning in warnings or ():
                self._pending.warn(warning)

    def _goals(
        self, serving: Revision | None, candidate: Revision | None, pending: PendingDeploy | None
    ) -> tuple[Goal | None, Goal | None]:
        record = self._service.record
        if serving and candidate and record.canary:
            old, new = map(self._goal, (serving, candidate), self.trial.sizes(pending))
            return old, replace(new, is_canary=True, is_rising=record.canary.reached != record.canary.wanted)
        added = pending.added(record) if pending else 0
        return (
            self._goal(serving, record.replicas, added) if serving else None,
            self._goal(candidate, pending.size) if candidate and pending else None,
        )

    def _goal(self, revision: Revision, size: int, added: int = 0) -> Goal:
        spec, membership = revision.spec, self._gangs.memberships.get(revision.group)
        exclusive = revision is not self._in_place and is_exclusive(spec, self._service.replicas.values())
        quorum = None if membership is None else len(membership.members) or size
        goal = Goal(revision.number, revision.group, size, spec.serving.update, exclusive, quorum, added)
        surge, unavailable = pace(spec.serving, size)
        on_demand = spec.serving.min_on_demand if spec.pod.spot and self._has_spot_nodes else None
        return replace(goal, max_surge=surge, max_unavailable=unavailable, min_on_demand=on_demand)

    def _slot(self, replica: Replica, numbers: dict[str, int], to_load: str, now: float) -> Slot:
        state, membership = replica.state, self._gangs.memberships.get(replica.info.group)
        active, staged = (
            None if key is None else numbers.get(key, UNKNOWN)
            for key in ((state.active, state.staged) if state else (None, None))
        )
        if state and state.edited and self._pending and self._pending.is_afresh:
            staged = UNKNOWN
        return Slot(
            name=replica.name,
            group=replica.info.group,
            connected=replica.connected and (membership is None or replica in membership.members),
            active=active,
            staged=staged,
            healthy=replica.healthy,
            in_flight=self._calls_to_wait_for(replica, now),
            load=replica.destination.load or 0.0,
            routed=replica.routed,
            stale=(replica.destination.missed_broadcast and self._service.is_settled_on(replica))
            or (replica.evicting and self._may_surge()),
            in_gang=replica.info.ordinal is not None,
            spot=replica.info.spot,
            unplaced=replica.info.is_unplaced,
            busy=replica.busy_for(to_load),
            failed=next((numbers.get(key) for key in replica.failures), None),
        )

    def _may_surge(self) -> bool:
        """Whether a replica's successor can start while that one drains. In a gang it would need its name."""
        spec = self._service.spec
        return not spec.distribution and pace(spec.serving, self._service.record.replicas or 1)[0] != 0

    def _calls_to_wait_for(self, replica: Replica, now: float) -> int:
        if replica.forced:
            return 0
        revision, calls = self.revision_on(replica), replica.open_calls(now)
        if calls and revision is not None and revision.spec.code.target.kind == "app":
            calls = (
                replica.web_requests()
            )  # to wait for a command's exit code is no reason to keep it running
        if self._service.is_settled_on(replica):
            calls += replica.destination.open_sessions  # a deploy ends them anyway
        with_jobs = [] if replica.dismissed else self._with_jobs(replica, revision)
        calls = calls or len(with_jobs)
        if revision is None or replica.draining_since is None:
            return calls
        membership = self._gangs.memberships.get(revision.group)
        # The calls of a gang that has lost a member would wait for it for ever.
        broken = membership is not None and replica.state and replica.state.active != self.key_of(revision)
        since = replica.draining_since
        if with_jobs:
            since = max(since, *(self.endangered_jobs.since.get(each, now) for each in with_jobs))
        elif broken and not replica.evicting and self._service.record.candidate is None:
            since = now
        overdue = now - since > revision.spec.serving.drain_timeout
        interrupted = self._gangs.is_interrupted or replica.destination.holdings.cancelled
        return 0 if overdue or (broken and interrupted) else calls

    def _with_jobs(self, replica: Replica, revision: Revision | None) -> list[Replica]:
        """The replicas whose jobs need this one. A job on a gang, as on Ray, may use all its pods."""
        is_gang = revision is not None and revision.spec.distribution and not replica.evicting
        peers = self._service.replicas.values() if is_gang else [replica]
        return [each for each in peers if each.destination.jobs and each.info.group == replica.info.group]

    def carry_out(self, plan: RolloutPlan, now: float) -> dict[str, str]:
        """Start the plan's steps. Gives the replicas that are to be removed, each with its group."""
        wanted = {self.key_of(revision) for revision in self._service.record.current()}
        remove = {}
        self.endangered_jobs.surplus, self.endangered_jobs.lacks_room = plan.surplus, plan.lacks_room
        self._replays.tell_those_behind(now)
        for name, replica in self._service.replicas.items():
            if replica.step_key is not None and replica.step_key not in wanted:
                replica.abandon_step()
            replica.forget_failures(but=wanted)
            replica.set_draining(name in plan.drain or replica.evicting, now)
            drained = replica.evicting and not replica.leaving and not self._calls_to_wait_for(replica, now)
            if name in plan.remove or drained:
                replica.leaving, remove[name] = True, replica.info.group
            elif name in plan.steps:
                self._begin_step(replica, *plan.steps[name], now)
        return remove

    def _begin_step(self, replica: Replica, step: str, number: int, now: float) -> None:
        revision = self._service.record.revision(number)
        assert revision is not None
        key, membership = self.key_of(revision), self._gangs.memberships.get(revision.group)
        if step == "swap":  # the next workers are new ones, which no call counts on
            replica.has_served = False
        if step in ("load", "swap"):
            members = list(membership.members) if membership else []
            in_place = revision is self._in_place and bool(replica.revision_uid)
            # New ranks would meet old ones at the same port, so all of those go before any of these starts.
            if in_place or not any(member.has_workers_besides(key) for member in members):
                load = partial(
                    self._load, replica, revision, key, members, exclusive=step == "swap", in_place=in_place
                )
                replica.begin(
                    key, partial(self._files.explaining, revision, load), revision.spec.launch_timeout
                )
            elif replica.has_workers_besides(key) and not any(
                self._calls_to_wait_for(m, now) for m in members
            ):
                replica.begin(key, partial(replica.operate, "unload", {}))
        elif step == "activate":
            replica.begin(key, partial(self._activate, replica, revision, key))
        else:
            replica.begin(key, partial(replica.operate, step, {}))

    async def _activate(self, replica: Replica, revision: Revision, key: str) -> None:
        self._warn(revision, await replica.operate("activate", {"key": key}))

    async def _load(
        self,
        replica: Replica,
        revision: Revision,
        key: str,
        members: Sequence[Replica],
        *,
        exclusive: bool,
        in_place: bool,
    ) -> None:
        await self._replays.tell(replica)
        if revision.spec.serving.preload and replica.state and replica.state.edited is None:
            self._warn(revision, ["preload needs pods of a later release; tear the service down once"])
        answer = await self._loader.load(
            replica, revision, key, members, exclusive=exclusive, in_place=in_place
        )
        self._warn(revision, answer.get("warnings"))
        if "afresh" in answer and self._pending and self._pending.revision.uid == revision.uid:
            self._start_afresh(answer["afresh"])

    def route(self, plan: RolloutPlan, stored_lives: Collection[str]) -> None:
        destinations, others, split = [], [], self._service.router.split
        for name, replica in self._service.replicas.items():
            destination, is_planned = replica.destination, name in plan.route
            is_listed = is_planned or self._may_yet_serve(replica)
            is_reachable = is_listed and replica.connected and destination.life in stored_lives
            destination.capacity, destination.set_aside = self._capacity(replica) if is_reachable else 0, 0
            is_barred = replica.evicting or destination.missed_broadcast
            replica.routed = is_planned and destination.capacity > 0 and not is_barred
            self._describe(replica, is_reachable=is_reachable, is_planned=is_planned)
            destination.side = side = self._side_of(replica)
            has_no_share = split is not None and side is split.smaller and split.percent in (0, 100)
            if replica.routed and not has_no_share:
                destinations.append(destination)
            elif is_listed:
                others.append(destination)
        record = self._service.record
        serving = record.revision(record.serving)
        gang = self._gangs.formation(serving, self.key_of(serving)) if serving else None
        if serving and gang:
            gang.threads = concurrency_of(serving.spec, None)
        spec = (serving or record.revisions[-1]).spec
        self._service.router.configure(spec.serving, destinations, gang, others)

    def _side_of(self, replica: Replica) -> Side | None:
        split, canary, serving = self._service.router.split, self._service.canary, self._service.serving
        if split is None or canary is None or serving is None:
            return None
        return {canary.group: split.canary, serving.group: split.serving}.get(replica.info.group)

    def _may_yet_serve(self, replica: Replica) -> bool:
        """Whether it is neither going nor left with code that no call may see any more."""
        current = self._service.record.current()
        if replica.leaving or replica.info.terminating:
            return False
        if replica.state is None or replica.state.active is None:
            return any(revision.group == replica.info.group for revision in current)
        return self.revision_on(replica) in current

    def _capacity(self, replica: Replica) -> int:
        revision, state, destination = self.revision_on(replica), replica.state, replica.destination
        if revision is None or state is None:
            return 0
        spec = revision.spec
        destination.processes = (spec.distribution or spec.serving).num_proc
        destination.weight = weight_of(spec.autoscaling, replica.info.gpu_type, replica.info.gpus)
        # One that takes calls has had the broadcast itself, and goes on while it is given the value to keep.
        is_behind = not self._replays.has_told(replica) and (replica.replay_failure or not destination.slots)
        if not replica.healthy or is_behind:
            return 0
        each = concurrency_of(spec, revision.interface or state.interface)
        if spec.distribution:
            return each if state.workers == destination.processes else 0
        return each * state.workers

    def _describe(self, replica: Replica, *, is_reachable: bool, is_planned: bool) -> None:
        """For calls that are after its state."""
        state, destination = replica.state, replica.destination
        if state is not None:
            destination.workers = state.processes
        if state is not None and state.active is not None and not (destination.draining and replica.step_key):
            serves = is_planned or self._is_wanted(self.revision_on(replica))
            replica.has_served = serves and (replica.has_served or is_reachable)
        destination.is_member = replica.has_served or destination.workers is None
        destination.trouble = replica.trouble
        if state is None or not is_reachable or not (destination.capacity or self._replays.has_told(replica)):
            destination.restarting = True
        elif replica.abandoned.blocked and self._replaces_blocked_workers(replica):
            destination.restarting = True  # it is about to, and what waits for that is the reason
        elif state.processes:
            destination.restarting = any(each.status in ("starting", "failed") for each in state.processes)
        else:  # it has none, or is of a release that does not tell busy from restarting
            destination.restarting = state.workers < destination.processes

    def _is_wanted(self, revision: Revision | None) -> bool:
        return revision is self._service.serving or (
            revision is not None and revision is self._service.canary
        )

    def _replaces_blocked_workers(self, replica: Replica) -> bool:
        """Whether it has a `cancel_grace`, and no method that could run without a thread."""
        revision = self.revision_on(replica)
        if revision is None or revision.interface is None or revision.spec.serving.cancel_grace is None:
            return False
        return not any(method.is_async for method in revision.interface.methods.values())

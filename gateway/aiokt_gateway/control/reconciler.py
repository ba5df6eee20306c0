"""The level-triggered step that keeps a service's replicas to its record and its deploy.

A pass never waits. It reads the present state, asks the planner, and hands the slow work to the
provisioner and the replicas, each of which asks for another pass when it is done.
"""

import asyncio
import logging
import time

from aiokt.wire.errors import Error, GatewayUnavailable
from aiokt_gateway.control.abandoned_calls import AbandonedCalls
from aiokt_gateway.control.deploys import DeployLifecycle
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.hopeless_calls import HopelessCalls
from aiokt_gateway.control.provisioner import Provisioner
from aiokt_gateway.control.state import ServiceState

logger = logging.getLogger(__name__)

_ADOPTION_TIMEOUT = 5.0
_REST = 4  # times as long as a pass took, so that a large service's passes leave the core to calls
_SHORTEST_REST, _LONGEST_REST = 0.01, 0.5
_CRASH_LIMIT = 3  # passes in a row, before those who wait on one are given the error


class Reconciler:
    def __init__(
        self,
        service: ServiceState,
        fleet: Fleet,
        gangs: GangCoordinator,
        deploys: DeployLifecycle,
        provisioner: Provisioner,
    ) -> None:
        self._service = service
        self._fleet = fleet
        self._gangs = gangs
        self._deploys = deploys
        self._provisioner = provisioner
        self._hopeless_calls = HopelessCalls(service, gangs, provisioner)
        self._abandoned_calls = AbandonedCalls(service)
        self._adoption_ends = time.monotonic() + _ADOPTION_TIMEOUT if provisioner.stored else 0.0
        self._crashes = 0
        if provisioner.stored:  # its last gateway can start calls on each pod until that has been greeted
            service.router.rate_limiter.assume_start(self._adoption_ends)

    @property
    def is_adopting(self) -> bool:
        return time.monotonic() < self._adoption_ends

    async def run(self) -> None:
        """Make a pass whenever one is due. If one crashes so does this, and it may be run again."""
        while await self._service.due.wait():
            self._service.due.clear()
            began = time.thread_time()
            try:
                self._pass()
            except Exception as error:
                self._crashed(error)
                raise
            self._crashes = 0
            rest = min(_REST * (time.thread_time() - began), _LONGEST_REST)
            await asyncio.sleep(rest if rest >= _SHORTEST_REST else 0)  # a pass may ask for the next

    def reconcile(self) -> None:
        """Make a pass at once. The caller may serve other services too, so a crash stops here."""
        try:
            self._pass()
        except Exception:
            logger.exception("a pass over %s crashed", self._service.key)
            self._service.wake()

    def _crashed(self, error: Exception) -> None:
        service = self._service
        service.trouble = f"the gateway failed while looking after it ({error!r}); see the gateway's log"
        self._crashes += 1
        if self._crashes >= _CRASH_LIMIT:  # their time limits are kept by the very passes that crash
            failure = Error(f"{service.key.name}: {service.trouble}")
            if self._deploys.pending is not None:
                self._deploys.end(failure)
            if not service.router.destinations:
                service.router.fail_waiting(failure)
        service.announce()
        service.wake()

    def _pass(self) -> None:
        service, fleet, deploys = self._service, self._fleet, self._deploys
        if service.stopping:
            return
        now = time.monotonic()
        if self._is_taken_over():
            return
        self._gangs.update_memberships(
            service.record.current(), service.serving, service.replicas.values(), now
        )
        self._evict_the_unreachable()
        deploys.judge(now)
        self._abandoned_calls.review()
        self._autoscale(now)
        fleet.trial.review(deploys.pending, now)
        plan = fleet.plan(deploys.pending, now)
        if plan.promote or deploys.has_canary_taken_over():
            deploys.promote(now)
            fleet.trial.review(deploys.pending, now)
            plan = fleet.plan(deploys.pending, now)
        remove = None if self._awaits_replicas(now) else fleet.carry_out(plan, now)
        self._update_lives()  # the record is stored before any pod is removed
        if remove is not None:
            self._provisioner.want(service.record, plan.sizes, plan.on_spot, remove)
        pods = [replica.destination for replica in service.replicas.values()]
        stored = self._provisioner.stored
        service.resumer.take_stock(pods)
        fleet.route(plan, set(stored.lives if stored else ()) & set(service.record.lives))
        service.resumer.review(set(service.record.lives), service.record.lost_at, now)
        saved = self._provisioner.stored is service.record
        if saved and fleet.routed >= fleet.size:
            service.trouble = None
        deploys.finish(saved=saved)
        if deploys.pending is None:
            self._hopeless_calls.fail(now)
        service.announce()

    def _is_taken_over(self) -> bool:
        """Whether a pod answers to a later gateway. If so, this one leaves the service alone."""
        service = self._service
        fenced = next((r for r in service.replicas.values() if r.connection.fenced), None)
        if fenced is not None:
            service.trouble = f"a later gateway has taken {fenced.name} over, and this one has stood back"
            service.router.configure(service.spec.serving, (), None)
            service.router.fail_waiting(GatewayUnavailable(service.trouble))
            service.resumer.close(GatewayUnavailable(service.trouble))
            service.announce()
        return fenced is not None

    def _update_lives(self) -> None:
        service = self._service
        going = {r.destination for r in service.replicas.values() if r.leaving or r.info.terminating}
        staying = {r.destination for r in service.replicas.values()} - going
        service.record = service.lives.update(service.record, staying, going)

    def _awaits_replicas(self, now: float) -> bool:
        """A new gateway changes nothing until the replicas have said what they run, or had time to."""
        replicas = self._service.replicas.values()
        unheard = (r.info.address and not (r.state or r.info.terminating) for r in replicas)
        if self._adoption_ends and (now >= self._adoption_ends or not any(unheard)):
            self._adoption_ends = 0.0
            self._service.router.rate_limiter.assume_start(now)
        return now < self._adoption_ends

    def _evict_the_unreachable(self) -> None:
        """A backend replaces only the pods that die, and one that is frozen or cut off does not."""
        timeout = self._service.spec.launch_timeout
        for replica in self._service.replicas.values():
            if not (replica.evicting or replica.leaving) and replica.is_out_of_reach(timeout):
                replica.evicting = True
                self._service.log_buffer.event(f"replacing {replica.name}: the gateway cannot reach it")

    def _autoscale(self, now: float) -> None:
        service, serving = self._service, self._service.serving
        if serving is None:
            return
        replicas = service.replicas.values()
        if decision := service.scaler.decide(serving.spec, replicas, service.record.replicas, now):
            service.scale(decision.replicas, decision.reason)
        self._deploys.keep_up_with(serving)

"""Fails the waiting calls that no replica is going to take."""

import math

from aiokt.wire.errors import ServiceHealthError, ServiceTimeoutError
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.provisioner import Provisioner
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.state import ServiceState

_HOPELESS_AFTER = 3  # failed loads on every replica, before waiting calls are given the error
_REFUSAL_GRACE = 3.0
_FAILURE_GRACE = 30.0  # long enough for a backend to have tried a failing pod again


class HopelessCalls:
    def __init__(self, service: ServiceState, gangs: GangCoordinator, provisioner: Provisioner) -> None:
        self._service = service
        self._gangs = gangs
        self._provisioner = provisioner
        self._blocked_since: float | None = None
        self._had_replica_at = -math.inf

    def fail(self, now: float) -> None:
        service, since, self._blocked_since = self._service, self._blocked_since, None
        router, serving = service.router, service.serving
        if router.waiting and (why := service.never_served):
            router.fail_waiting(ServiceHealthError(why))
        if not router.waiting or serving is None:
            return
        replicas = [each for each in service.replicas.values() if router.is_waited_for(each.destination)]
        if missed := self._gangs.missed_quorum(serving, replicas, now):
            router.fail_waiting(missed)
        elif any(map(router.is_waited_for, router.destinations)) and not self._gangs.is_short:
            self._had_replica_at = now
        elif replicas and all(replica.failed_steps >= _HOPELESS_AFTER for replica in replicas):
            router.fail_waiting(next(error for r in replicas for error in r.failures.values()))
        elif not any(replica.destination.in_flight for replica in replicas):
            name, timeout = service.key.name, serving.spec.launch_timeout
            why = service.cause or ("none has started" if service.record.replicas else "it is scaled to 0")
            # Until then, calls waited only for their turn, a mount on its way, or the cluster's queue.
            if max([self._had_replica_at, *(replica.excused_at for replica in replicas)]) < now - timeout:
                self._fail_before(now - timeout, f"{name} had no ready replica for {timeout:g} s: {why}")
            obstacle, cutoff = self._obstacle(serving, replicas, now)
            if obstacle is not None:
                self._blocked_since = since = since or now
                if since < cutoff:
                    self._fail_before(cutoff, f"{name} has no ready replica, and cannot get one: {obstacle}")

    def _fail_before(self, cutoff: float, why: str) -> None:
        self._service.router.fail_waiting(ServiceTimeoutError(why), only=lambda call: call.arrival < cutoff)

    def _obstacle(
        self, serving: Revision, replicas: list[Replica], now: float
    ) -> tuple[Exception | None, float]:
        """What keeps the replicas that calls need from coming, and up to when calls have waited enough."""
        gang, stored = serving.spec.distribution, self._provisioner.stored
        needed = (gang.quorum_workers or gang.workers) if gang else 1
        staying = [r for r in replicas if not (r.leaving or r.info.terminating)]
        coming = [replica for replica in staying if replica.info.failure is None]
        if refusal := self._provisioner.refusal_for(serving.group):
            if refusal.group is None and stored is not None:  # no call goes to a pod that is not on record
                coming = [replica for replica in coming if replica.destination.life in (None, *stored.lives)]
            if len(coming) < needed:
                return refusal.error, min(refusal.stood_at, now) - _REFUSAL_GRACE
        elif len(coming) < needed <= len(staying):
            return next(filter(None, (replica.info.failure for replica in staying))), now - _FAILURE_GRACE
        return None, -math.inf

"""Fails the waiting calls that no replica is going to take."""

from aiokt.wire.errors import ServiceTimeoutError
from aiokt_gateway.control.gang.coordinator import GangCoordinator
from aiokt_gateway.control.state import ServiceState

_HOPELESS_AFTER = 3  # failed loads on every replica, before waiting calls are given the error


def fail_hopeless_calls(service: ServiceState, gangs: GangCoordinator, now: float) -> None:
    router, serving, replicas = service.router, service.serving, service.replicas.values()
    if not router.waiting or serving is None:
        return
    if missed := gangs.missed_quorum(serving, replicas, now):
        router.fail_waiting(missed)
    elif router.destinations and not gangs.is_short:
        return
    elif replicas and all(replica.failed_steps >= _HOPELESS_AFTER for replica in replicas):
        router.fail_waiting(next(error for r in replicas for error in r.failures.values()))
    elif not any(replica.destination.in_flight for replica in replicas):
        timeout = serving.spec.launch_timeout
        why = service.cause or ("none has started" if service.record.replicas else "it is scaled to 0")
        error = ServiceTimeoutError(f"{service.key.name} had no ready replica for {timeout:g} s: {why}")
        router.fail_waiting(error, only=lambda call: call.arrival < now - timeout)

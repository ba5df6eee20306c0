"""Feeds a service's load to the autoscaler."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from aiokt.wire.schema.quantities import parse_quantity
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.control.autoscaler import Decision, Sample, ScalerState, decide
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.routing.router import ServiceRouter

_SHORTEST_INTERVAL = 0.5
_INSISTENCE_LASTS = 5.0
_GROWTH = 1.5  # of a service whose replicas cannot keep up with its rate limit
_JUST_AWAKE = 0.01  # a load that asks for one replica


def starting_size(spec: ServiceSpec, current: int | None) -> int:
    """How many replicas a new revision starts with: at least one, to prove that it can."""
    if spec.distribution is not None:
        return spec.distribution.workers
    scaling = spec.autoscaling
    if scaling is None:
        return max(1, spec.replicas)
    wanted = current if current is not None else scaling.initial_scale or 0
    return max(1, scaling.min_scale, min(wanted, scaling.max_scale or wanted))


class Scaler:
    def __init__(self, router: ServiceRouter, replicas: int, now: float) -> None:
        self.report: dict[str, Any] | None = None
        self._router = router
        self._state = ScalerState.initial(replicas, now)
        self._sampled_at = now
        self._arrived = router.stats.arrived
        self._needed, self._needed_until = 0, now

    def insist_on(self, replicas: int, now: float) -> None:
        """For a few seconds, want at least this many, whatever the load."""
        self._needed, self._needed_until = replicas, now + _INSISTENCE_LASTS

    def decide(
        self, spec: ServiceSpec, replicas: Collection[Replica], current: int, now: float
    ) -> Decision | None:
        """None if the service is not autoscaled, or was sampled a moment ago."""
        elapsed = now - self._sampled_at
        if spec.autoscaling is None or (
            elapsed < _SHORTEST_INTERVAL and (current or not self._router.demand)
        ):
            return None
        ready = [replica for replica in replicas if replica.routed]
        usages = [replica.usage for replica in ready if replica.usage is not None]
        sample = Sample(
            concurrency=self._router.demand,
            rps=(self._router.stats.arrived - self._arrived) / max(elapsed, _SHORTEST_INTERVAL),
            cpu=_percent([usage.cpu for usage in usages], spec.pod.cpus or "1"),
            memory=_percent([usage.memory for usage in usages], spec.pod.memory),
            weights=tuple(replica.destination.weight for replica in ready),
            reports=tuple(replica.destination.load for replica in ready),
            needed=self._needed if now < self._needed_until else 0,
        )
        sample = within_rate_limit(sample, self._router)
        self._sampled_at, self._arrived = now, self._router.stats.arrived
        self._state, decision = decide(spec.autoscaling, self._state, sample, now)
        self.report = {**decision.inputs, "replicas": decision.replicas, "reason": decision.reason}
        return decision


def within_rate_limit(sample: Sample, router: ServiceRouter) -> Sample:
    """Calls that wait for the limit are no load. Only turns that pass for lack of room ask for replicas."""
    if router.rate is None:
        return sample
    running = max(router.stats.open - router.unwanted - router.waiting, 0)
    slots = sum(each.slots for each in router.destinations)
    if not slots:
        busy = 0.0
    elif router.has_room or router.rate.is_holding:
        busy = min(running / slots, 1.0)
    else:
        busy = _GROWTH
    load = max(running, busy * sum(sample.weights), _JUST_AWAKE)
    return replace(
        sample, concurrency=min(sample.concurrency, load), rps=min(sample.rps, router.rate.per_second)
    )


def _percent(used: Collection[float], requested: str | None) -> float | None:
    return 100 * sum(used) / parse_quantity(requested) if used and requested else None

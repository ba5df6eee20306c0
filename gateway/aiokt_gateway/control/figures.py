"""A service's state in numbers, read when someone asks from counters that routing keeps anyway."""

import itertools
from dataclasses import dataclass

from aiokt.wire.schema.status import ReplicaStatus
from aiokt_gateway.control.report import status_of
from aiokt_gateway.control.service import Service
from aiokt_gateway.routing.split import TrafficSplit
from aiokt_gateway.routing.stats import FINE_BOUNDS, LATENCY_BOUNDS, ApiKeyStats


@dataclass(frozen=True)
class SideFigures:
    """Of the serving revision or the canary, from when this gateway began to share calls between them."""

    revision: int
    role: str
    traffic: float  # 0 to 1
    calls: int
    errors: int
    latency_sum: float
    latency_counts: tuple[int, ...]
    fine_counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class ApiKeyFigures:
    name: str
    calls: int
    errors: int
    jobs: int
    rate_limited: int
    latency_sum: float
    latency_counts: tuple[int, ...]


@dataclass(frozen=True)
class Figures:
    """Totals count from when this gateway first saw the service."""

    namespace: str
    name: str
    revision: int | None
    calls: int  # that have ended, or timed out
    errors: int
    latency_sum: float
    latency_counts: tuple[int, ...]  # of the calls that took at most each of LATENCY_BOUNDS, then of all
    running: int
    queued: int
    desired_replicas: int
    restarts: int
    replicas: tuple[ReplicaStatus, ...]
    sides: tuple[SideFigures, ...] = ()
    api_keys: tuple[ApiKeyFigures, ...] = ()
    web_errors: int = 0
    fine_counts: tuple[int, ...] = ()  # by FINE_BOUNDS. A gateway of an earlier release gives none


def restarts_of(service: Service) -> int:
    return service.restarts + sum(replica.restarts for replica in service.replicas.values())


def figures_of(service: Service) -> Figures:
    status, stats = status_of(service), service.router.stats
    return Figures(
        namespace=status.namespace,
        name=status.name,
        revision=status.revision,
        calls=stats.outcomes,
        errors=stats.failed,
        latency_sum=stats.latency_sum,
        latency_counts=stats.at_most(LATENCY_BOUNDS),
        fine_counts=stats.at_most(FINE_BOUNDS),
        web_errors=stats.web_errors,
        running=stats.open - service.router.waiting,
        queued=status.queued,
        desired_replicas=status.desired_replicas,
        restarts=restarts_of(service),
        replicas=status.replicas,
        api_keys=tuple(itertools.starmap(_of_api_key, sorted(service.api_keys.items()))),
        sides=_sides(service.router.split) if service.router.split else (),
    )


def _sides(split: TrafficSplit) -> tuple[SideFigures, ...]:
    shares = (split.serving, "serving", 100 - split.percent), (split.canary, "canary", split.percent)
    return tuple(
        SideFigures(
            revision=side.revision,
            role=role,
            traffic=percent / 100,
            calls=side.stats.ended,
            errors=side.stats.failed,
            latency_sum=side.stats.latency_sum,
            latency_counts=side.stats.at_most(LATENCY_BOUNDS),
            fine_counts=side.stats.at_most(FINE_BOUNDS),
        )
        for side, role, percent in shares
    )


def _of_api_key(name: str, stats: ApiKeyStats) -> ApiKeyFigures:
    calls = stats.calls
    counts = calls.at_most(LATENCY_BOUNDS)
    return ApiKeyFigures(
        name, calls.ended, calls.failed, stats.jobs, stats.rate_limited, calls.latency_sum, counts
    )

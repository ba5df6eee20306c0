"""A service's state in numbers, read when someone asks from counters that routing keeps anyway."""

import itertools
from dataclasses import dataclass

from aiokt.wire.schema.status import ReplicaStatus
from aiokt_gateway.control.report import status_of
from aiokt_gateway.control.service import Service


@dataclass(frozen=True)
class Figures:
    """Totals count from when this gateway first saw the service."""

    namespace: str
    name: str
    revision: int | None
    calls: int  # that have ended
    errors: int
    latency_sum: float
    latency_counts: tuple[int, ...]  # of the calls that took at most each of LATENCY_BOUNDS, then of all
    running: int
    queued: int
    desired_replicas: int
    restarts: int
    replicas: tuple[ReplicaStatus, ...]


def figures_of(service: Service) -> Figures:
    status, stats = status_of(service), service.router.stats
    return Figures(
        namespace=status.namespace,
        name=status.name,
        revision=status.revision,
        calls=stats.ended,
        errors=stats.failed,
        latency_sum=stats.latency_sum,
        latency_counts=tuple(itertools.accumulate(stats.latency_counts)),
        running=stats.open - service.router.waiting,
        queued=status.queued,
        desired_replicas=status.desired_replicas,
        restarts=service.restarts + sum(replica.restarts for replica in status.replicas),
        replicas=status.replicas,
    )

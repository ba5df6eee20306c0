"""How a service is doing, in a few numbers that are cheap enough to read of every service all the time."""

import asyncio
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiokt_gateway.control.figures import restarts_of
from aiokt_gateway.control.load_history import KEPT_SECONDS, SAMPLE_EVERY, Reading
from aiokt_gateway.control.report import service_state
from aiokt_gateway.control.service import Service
from aiokt_gateway.service_key import ServiceKey

_RATE_SECONDS = 10
_CAUSE_LIMIT = 500
_AT_A_TIME = 50  # services, between which calls get their turn


def _reading_of(service: Service) -> Reading:
    router, replicas = service.router, service.replicas.values()

    def usage(field: str, join: Callable[[list[float]], float] = sum) -> float:
        values = [value for each in replicas if (value := getattr(each.usage, field, None)) is not None]
        return join(values) if values else math.nan

    return Reading(
        time=time.time(),
        calls=router.stats.outcomes,
        errors=router.stats.failed,
        web_errors=router.stats.web_errors,
        restarts=restarts_of(service),
        running=router.stats.open - router.waiting,
        queued=router.waiting + sum(router.backlogs.values()),
        ready=sum(replica.routed and not replica.is_blocked for replica in replicas),
        desired=service.fleet.size,
        cpu=usage("cpu"),
        memory=usage("memory"),
        gpu=usage("gpu_utilization", statistics.fmean),
        gpu_memory=usage("gpu_memory"),
    )


async def keep_sampling(services: Mapping[ServiceKey, Service]) -> None:
    while True:
        await asyncio.sleep(SAMPLE_EVERY)
        for number, service in enumerate(list(services.values()), 1):
            if not service.reconciler.is_adopting:
                service.history.add(_reading_of(service), service.router.stats.latency_counts)
            if not number % _AT_A_TIME:
                await asyncio.sleep(0)


def summary_of(service: Service) -> dict[str, Any]:
    """It tells nothing that a status and the metrics do not, and leaves out what is None."""
    now, history, split = _reading_of(service), service.history, service.router.split
    lately, minute, quarter = (history.before(now, each) for each in (_RATE_SECONDS, 60, KEPT_SECONDS))

    def totals_since(then: Reading) -> dict[str, int]:
        failed = now.errors + now.web_errors - then.errors - then.web_errors
        return {"calls": int(now.calls - then.calls), "failed": int(failed)}

    cause, failure = service.cause or service.waits.warning(time.monotonic()), service.record.failure()
    p99 = history[-1].p99 if history else math.nan
    summary = {
        "name": service.key.name,
        "state": service_state(service),
        "cause": cause and cause[:_CAUSE_LIMIT],
        "failure": failure and failure[:_CAUSE_LIMIT],
        "ready": now.ready,
        "desired": now.desired,
        "queued": now.queued,
        "is_stalled": bool(now.queued and minute.queued and now.calls == minute.calls)
        and now.time - minute.time >= 60,
        "rate": round((now.calls - lately.calls) / max(now.time - lately.time, SAMPLE_EVERY), 3),
        "p99": None if math.isnan(p99) else round(p99, 5),
        "minute": totals_since(minute),
        "quarter": totals_since(quarter) | {"restarts": int(now.restarts - quarter.restarts)},
        "restarts": now.restarts,
        "canary": split and split.percent,
    }
    return {name: value for name, value in summary.items() if value is not None}

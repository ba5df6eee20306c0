"""Services' figures under their Prometheus names. Dashboards and alerts depend on these."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from aiokt.wire.version import VERSION
from aiokt_gateway.control.figures import ApiKeyFigures, Figures, SideFigures
from aiokt_gateway.routing.stats import FINE_BOUNDS, LATENCY_BOUNDS

CONTENT_TYPE = "text/plain; version=0.0.4"

_LABELS = ("namespace", "service")
_STATES = ("pending", "starting", "ready", "unhealthy", "draining", "terminating")
_COARSE, _FINE = ([*(str(float(bound)) for bound in each), "+Inf"] for each in (LATENCY_BOUNDS, FINE_BOUNDS))

# Each row: the field, the metric, and its help.
_COUNTERS = (
    ("calls", "aiokt_calls_total", "Calls that have ended, in any way."),
    ("errors", "aiokt_call_errors_total", "Calls that failed or timed out. A cancel is no error."),
    ("web_errors", "aiokt_web_errors_total", "Requests that the web app itself answered with 5xx."),
    ("restarts", "aiokt_restarts_total", "Restarts of workers and containers, and pods that were lost."),
)
_GAUGES = (
    ("running", "aiokt_calls_running", "Calls that a replica has taken."),
    ("queued", "aiokt_calls_queued", "Calls that wait for room, at the gateway or in a client."),
    ("desired_replicas", "aiokt_replicas_desired", "Replicas that the service should have."),
    ("revision", "aiokt_revision", "The number of the revision that serves."),
)
_BY_REVISION = (
    (
        CounterMetricFamily,
        "calls",
        "aiokt_revision_calls_total",
        "Calls that have ended on this side of a canary.",
    ),
    (
        CounterMetricFamily,
        "errors",
        "aiokt_revision_call_errors_total",
        "Those that failed, or answered 5xx.",
    ),
    (GaugeMetricFamily, "traffic", "aiokt_revision_traffic_ratio", "Its share of the calls, 0 to 1."),
)
_OF_API_KEYS = (
    ("calls", "aiokt_api_key_calls_total", "The key's calls and web requests that have ended."),
    ("errors", "aiokt_api_key_call_errors_total", "Those that ended in an error, other than a cancel."),
    ("jobs", "aiokt_api_key_jobs_total", "Jobs and items of batches that the key has added."),
    ("rate_limited", "aiokt_api_key_rate_limited_total", "Requests that the key's rate limit turned back."),
)
_OF_REPLICAS = (
    ("in_flight", "aiokt_replica_calls_running", "Calls on this replica."),
    (
        "load",
        "aiokt_replica_reported_load",
        "The load that the replica gives kt.report, while that is fresh.",
    ),
)
_USAGE = (
    ("cpu", "aiokt_replica_cpu_cores", "CPU in use."),
    ("memory", "aiokt_replica_memory_bytes", "Resident memory of the replica's processes."),
    ("memory_limit", "aiokt_replica_memory_limit_bytes", "The memory limit, where there is one."),
    ("gpu_utilization", "aiokt_replica_gpu_utilization_ratio", "How busy the replica's GPUs are, 0 to 1."),
    ("gpu_memory", "aiokt_replica_gpu_memory_bytes", "Memory in use on the replica's GPUs."),
)


def render(services: list[Figures], tasks: int) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(services, tasks))
    return generate_latest(registry)


@dataclass(eq=False)
class _Snapshot(Collector):
    services: list[Figures]
    tasks: int

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("aiokt_gateway_info", "The gateway's release.", labels=["version"])
        info.add_metric([VERSION], 1)
        yield info
        yield GaugeMetricFamily("aiokt_gateway_tasks", "The gateway's asyncio tasks.", self.tasks)
        yield from self._totals()
        yield self._states()
        yield from self._replicas()
        yield from self._revisions()
        yield from self._api_keys()

    def _totals(self) -> Iterator[Metric]:
        services = [([s.namespace, s.name], s) for s in self.services]
        for kind, rows in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for field, name, text in rows:
                yield _filled(kind(name, text, labels=_LABELS), field, services)
        text = "Time from a call's arrival at the gateway to its end, queueing included."
        yield _durations("aiokt_call_duration_seconds", text, _LABELS, services)

    def _api_keys(self) -> Iterator[Metric]:
        labels = [*_LABELS, "api_key"]
        if not (keys := [([s.namespace, s.name, k.name], k) for s in self.services for k in s.api_keys]):
            return
        for field, name, text in _OF_API_KEYS:
            yield _filled(CounterMetricFamily(name, text, labels=labels), field, keys)
        text = "As aiokt_call_duration_seconds, of the key's calls."
        yield _durations("aiokt_api_key_call_duration_seconds", text, labels, keys)

    def _states(self) -> Metric:
        family = GaugeMetricFamily("aiokt_replicas", "Replicas in each state.", labels=[*_LABELS, "state"])
        for service in self.services:
            counts = Counter(replica.state for replica in service.replicas)
            for state in _STATES:
                family.add_metric([service.namespace, service.name, state], counts[state])
        return family

    def _revisions(self) -> Iterator[Metric]:
        labels = [*_LABELS, "revision", "role"]
        sides = [([s.namespace, s.name, str(e.revision), e.role], e) for s in self.services for e in s.sides]
        for kind, field, name, text in _BY_REVISION:
            yield _filled(kind(name, text, labels=labels), field, sides)
        text = "Time from a call's being sent to a replica of this revision to its end."
        yield _durations("aiokt_revision_call_duration_seconds", text, labels, sides)

    def _replicas(self) -> Iterator[Metric]:
        labels = [*_LABELS, "replica"]
        replicas = [([s.namespace, s.name, r.name], r) for s in self.services for r in s.replicas]
        for field, name, text in _OF_REPLICAS:
            yield _filled(GaugeMetricFamily(name, text, labels=labels), field, replicas)
        for field, name, text in _USAGE:
            family = GaugeMetricFamily(name, text, labels=labels)
            for values, replica in replicas:
                if replica.usage and (value := getattr(replica.usage, field)) is not None:
                    family.add_metric(values, value)
            yield family


def _filled(
    family: CounterMetricFamily | GaugeMetricFamily, field: str, labelled: Sequence[tuple[list[str], object]]
) -> Metric:
    for values, figures in labelled:
        if (value := getattr(figures, field)) is not None:
            family.add_metric(values, value)
    return family


def _durations(
    name: str,
    text: str,
    labels: Sequence[str],
    labelled: Sequence[tuple[list[str], Figures | SideFigures | ApiKeyFigures]],
) -> Metric:
    family = HistogramMetricFamily(name, text, labels=labels)
    for values, figures in labelled:
        fine = () if isinstance(figures, ApiKeyFigures) else figures.fine_counts  # keys may be many
        buckets = zip(_FINE if fine else _COARSE, fine or figures.latency_counts, strict=True)
        family.add_metric(values, list(buckets), figures.latency_sum)
    return family

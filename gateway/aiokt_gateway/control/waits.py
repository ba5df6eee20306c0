"""What one service's calls wait for, kept for the workers that search for deadlocks.

Workers say it anew every second, so none of it has to outlive the gateway.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from aiokt.wire.calls.bounded_relay import BoundedRelay
from aiokt.wire.calls.fanout import Branch
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.waits import ServiceWaits, WaitSummary
from aiokt_gateway.control.autoscaler import ceiling_of
from aiokt_gateway.control.loader import concurrency_of
from aiokt_gateway.control.state import ServiceState

_REPORT_LASTS = 5.0
_WARNING_LIMIT = 1000
_REPORT_LIMIT = 4 * 1024**2
_GENERATIONS = 4  # of workers that one replica may have at once, or have had a moment ago


@dataclass(frozen=True)
class WaitReport:
    replica: str
    calls: int
    summary: WaitSummary
    packed: bytes
    time: float


class WaitBoard:
    def __init__(self, service: ServiceState) -> None:
        self._service = service
        self._reports: dict[str, WaitReport] = {}  # by worker
        self._wanted = 0  # replicas, when more were last asked for
        self._first_asked = self._last_asked = -math.inf

    @property
    def _processes(self) -> int:
        spec = self._service.spec
        return (spec.distribution or spec.serving).num_proc

    def _slots(self) -> dict[str, int]:
        """By replica. A worker that is busy or restarting will bring its slots back, so they count."""
        router, serving = self._service.router, self._service.serving
        each_process = concurrency_of(serving.spec, serving.interface) if serving else 0
        full = each_process if router.gang is not None else each_process * self._processes
        return {
            each.name: each.slots if each.trouble else max(each.slots, full)
            for each in router.directory
            if each in router.destinations or (each.is_member and not (each.draining or each.trouble))
            if router.is_waited_for(each)
        }

    def _draining_slots(self) -> dict[str, int]:
        """The smaller side of a canary is like these, in that waiting calls cannot count on it."""
        router = self._service.router
        return {e.name: e.slots for e in router.directory if e.draining or not router.is_waited_for(e)}

    def post(self, worker: str, report: WaitReport) -> None:
        warned = self.warning(report.time)
        self._reports.pop(worker, None)
        most = _GENERATIONS * len(self._service.replicas) * self._processes
        if len(report.packed) > _REPORT_LIMIT or len(self._current(report.time)) >= most:
            raise LimitExceeded(f"{self._service.key.name} reports more waits than the gateway holds")
        if report.calls:
            self._reports[worker] = report
        if not warned and (warning := self.warning(report.time)):
            self._service.log_buffer.event(warning, limit=_WARNING_LIMIT)

    def warning(self, now: float) -> str | None:
        """Of a deadlock that a worker suspects and cannot prove."""
        warnings = (report.summary.warning[:_WARNING_LIMIT] for report in self._current(now))
        return min(filter(None, warnings), default=None)

    def _current(self, now: float) -> Collection[WaitReport]:
        self._reports = {key: each for key, each in self._reports.items() if now - each.time < _REPORT_LASTS}
        return self._reports.values()

    def summary(self, now: float) -> WaitSummary:
        reports, waiting = self._current(now), Counter[str]()
        for report in reports:
            waiting[report.replica] += report.calls
        slots = self._draining_slots() | self._slots() if reports else {}
        return WaitSummary(
            tuple({name for report in reports for name in report.summary.services}),
            any(report.summary.is_full for report in reports)
            or (bool(slots) and not self._slots())  # all that it has are draining
            or any(0 < count <= waiting[replica] for replica, count in slots.items()),
        )

    def details(self, jobs: Mapping[str, tuple[str, ...]], now: float) -> ServiceWaits:
        """`jobs` says where each running job is, by the id of a wait for it."""
        router, running = self._service.router, defaultdict(list)
        for name, replica in self._service.replicas.items():
            for handler in replica.destination.caller.calls.values():
                call = handler.fanout if isinstance(handler, Branch) else handler
                if isinstance(call, BoundedRelay) and "wait" in call.frame[5]:
                    running[call.frame[5]["wait"]].append(name)
        return ServiceWaits(
            reports=tuple(report.packed for report in self._current(now)),
            slots=self._slots(),
            draining=self._draining_slots(),
            processes=self._processes,
            is_gang=router.gang is not None,
            queued={
                call.options["wait"]: call.destination.name if call.destination else ""
                for call in router.waiting_calls()
                if "wait" in call.options and (not call.destination or call.destination.slots)
            },
            running={**{id: tuple(names) for id, names in running.items()}, **jobs},
        )

    def grow(self, now: float) -> bool:
        """Every slot is deadlocked. Add a replica if the service may, and say whether one is on its way."""
        ready, spec = len(self._slots()), self._service.spec
        if spec.distribution is not None:
            return False
        if spec.autoscaling is not None:
            self._service.scaler.insist_on(ready + 1, now)
            self._service.wake()
        if self._wanted != ready + 1 or now - self._last_asked > _REPORT_LASTS:
            self._wanted, self._first_asked = ready + 1, now
        self._last_asked = now
        replicas = self._service.replicas.values()
        is_failing = any(replica.info.failure or replica.failures for replica in replicas)
        most = ceiling_of(spec.autoscaling) if spec.autoscaling else self._service.record.replicas
        return ready < most and not is_failing and now - self._first_asked < spec.launch_timeout

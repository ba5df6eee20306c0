"""How long a worker's `kt.report` stands, and what several make for their replica."""

from collections.abc import Sequence

from aiokt.wire.schema.reported_load import ReportedLoad

FRESH_BEATS = 30


class WorkerLoad:
    def __init__(self, report: ReportedLoad | None = None) -> None:
        self.report = report
        self._age = 0

    def beat(self, *, has_calls: bool) -> bool:
        """Gives whether the report has just lapsed.

        A load of 0 ages only while calls run: code that reports each change has nothing to say while idle.
        """
        if self.report is None or not (self.report.load or has_calls):
            return False
        self._age += 1
        if self._age > FRESH_BEATS:
            self.report = None
        return self.report is None


def replica_load(workers: Sequence[WorkerLoad]) -> ReportedLoad | None:
    """The mean. Workers with no report are taken to be like the others."""
    reports = [each.report for each in workers if each.report is not None]
    if not reports:
        return None
    loads, calls = zip(*reports, strict=True)
    return ReportedLoad(sum(loads) / len(reports), sum(calls) * len(workers) // len(reports))

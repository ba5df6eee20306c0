"""Schedules, as they are asked for and as they are listed. The first are stored, so no field may change."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from aiokt.wire.errors import LimitExceeded

Overlap = Literal["skip", "allow"]
_ARGUMENTS_LIMIT = 64 * 1024


def check_size(size: int) -> None:
    if size > _ARGUMENTS_LIMIT:
        raise LimitExceeded(
            f"a schedule's arguments may hold at most {_ARGUMENTS_LIMIT >> 10} KiB; "
            "put the data on a volume and pass its path"
        )


@dataclass(frozen=True)
class ScheduleSpec:
    name: str
    cron: str
    arguments: str = field(repr=False)  # a job's, in base64
    timezone: str = "UTC"
    overlap: Overlap = "skip"
    method: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # a job's
    declared: str | None = None  # if a services file declares it: as what
    refs: tuple[str, ...] = ()  # the ids of those among the arguments


@dataclass(frozen=True)
class Schedule:
    name: str
    service: str
    method: str
    cron: str
    timezone: str
    overlap: Overlap
    description: str  # of `cron`, in words
    next_runs: tuple[datetime, ...]  # with the offsets of its time zone
    last_job: str | None  # the id of its latest run
    skipped: int  # how many ticks have had no run

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Schedule":
        fields = {name: row[name] for name in cls.__dataclass_fields__}
        fields["next_runs"] = tuple(map(datetime.fromisoformat, row["next_runs"]))
        return cls(**fields)

    def __str__(self) -> str:
        runs = ", ".join(run.strftime("%a %Y-%m-%d %H:%M:%S").removesuffix(":00") for run in self.next_runs)
        return f"{self.name}: {self.description} ({self.timezone}). Next: {runs}"

"""A job as it is stored, and how its row is written and read."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import Row

_OF_FORMAT_1 = "options", "request_id", "retries", "retry_on", "timeout"


@dataclass(frozen=True)
class JobSettings:
    options: dict[str, Any] = field(default_factory=dict)  # of its call
    request_id: str = ""  # by default, its id
    retries: int = 0
    retry_on: list[str] = field(default_factory=list)
    timeout: float | None = None
    run_timeout: float | None = None
    backoff: list[float] | None = None
    delay: float = 0.0

    @property
    def priority(self) -> int:
        return int(self.options.get("priority", 0))

    def columns(self) -> tuple[str, str | None]:
        """`settings` and `extras`. A gateway of format 1 could not read more in the first."""
        extras = {name: value for name, value in vars(self).items() if value and name not in _OF_FORMAT_1}
        settings = {name: getattr(self, name) for name in _OF_FORMAT_1}
        return json.dumps(settings), json.dumps(extras) if extras else None


@functools.lru_cache(maxsize=256)  # most jobs have the settings of the one before
def parse_settings(settings: str, extras: str | None) -> JobSettings:
    return JobSettings(**json.loads(settings), **json.loads(extras or "{}"))


class StoredJob(NamedTuple):
    number: int
    namespace: str
    id: str
    service: str
    method: str
    created: float
    deadline: float | None
    due: float | None  # while it waits for a time, and not only for its turn
    fingerprint: str | None  # of its arguments, as its client gave it
    settings: JobSettings
    holders: dict[str, str]  # the pods of its latest attempt, each with the name of its life
    key: str | None = None  # what they call that attempt
    state: str = "queued"
    started: float | None = None
    ended: float | None = None
    attempts: int = 0
    excused: int = 0  # those attempts that used none of its retries

    @property
    def service_key(self) -> ServiceKey:
        return ServiceKey(self.namespace, self.service)


COLUMNS = (
    "number, namespace, id, service, method, created, deadline, "
    "CASE WHEN state = 'queued' AND delayed = 1 THEN due END, fingerprint, settings, extras, holders, "
    "key, state, started, ended, attempts, excused"
)


def parse_job(row: Row) -> StoredJob:
    """From a row that begins with the `COLUMNS`."""
    holders = json.loads(row[11]) if row[11] else {}
    return StoredJob._make((*row[:9], parse_settings(row[9], row[10]), holders, *row[12:18]))

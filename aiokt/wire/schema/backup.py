"""What a backup holds. Backups store these, so fields may be added but never changed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface

INLINE_JOBS_LIMIT = 8 * 1024**2  # a larger page of jobs is restored by way of a blob
JOBS_PAGE_LIMIT = 256 * 1024**2


@dataclass(frozen=True)
class SavedRevision:
    number: int
    spec: ServiceSpec
    created: float
    interface: Interface
    host: Host | None = None  # without its environment


@dataclass(frozen=True)
class SavedService:
    name: str
    created: float
    replicas: int
    serving: SavedRevision
    earlier: tuple[SavedRevision, ...] = ()  # those that served, the oldest first
    blobs: tuple[str, ...] = ()  # of all those revisions
    incomplete: bool = False  # the gateway had lost files of the serving one
    schedules: tuple[ScheduleSpec, ...] = ()


@dataclass(frozen=True)
class SavedJob:
    id: str
    service: str
    method: str
    settings: dict[str, Any]
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    created: float
    payload: bytes = field(repr=False)  # its arguments, or once it has ended, its outcome
    started: float | None = None
    ended: float | None = None
    attempts: int = 0
    output: tuple[bytes, ...] = field(default=(), repr=False)
    arguments: bytes | None = field(default=None, repr=False)  # if it failed or was cancelled
    fingerprint: str | None = None


@dataclass(frozen=True)
class SavedSecret:
    name: str
    values: dict[str, bytes] = field(repr=False)
    mount_path: str | None = None
    provider: str | None = None

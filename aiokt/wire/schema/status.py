"""What the gateway reports about services. Times are seconds since the epoch."""

from dataclasses import dataclass, field
from typing import Any

from aiokt.wire.schema.spec import ServiceSpec

REQUEST_ID_LIMIT = 200  # characters, in a log line
EVENT_LIMIT = 8000  # characters, of an event that holds a stack or a list


@dataclass(frozen=True)
class MethodInfo:
    streams: bool = False
    is_async: bool = False
    parameters: tuple[str, ...] = ()  # those that can be passed by keyword


@dataclass(frozen=True)
class Interface:
    """What a worker found in the target. A function has the one method ""."""

    methods: dict[str, MethodInfo] = field(default_factory=dict)
    batch_sizes: dict[str, int] = field(default_factory=dict)  # of what is `@batched`, by its name


@dataclass(frozen=True)
class ServiceInfo:
    """All that a handle needs."""

    name: str
    namespace: str
    revision: int
    kind: str
    callable: str
    interface: Interface
    serialization: str = "msgpack"
    distribution: str | None = None


@dataclass(frozen=True)
class Usage:
    cpu: float = 0.0  # cores
    memory: int = 0  # bytes
    memory_limit: int | None = None
    gpu_utilization: float | None = None  # 0 to 1
    gpu_memory: int | None = None


@dataclass(frozen=True)
class ReplicaStatus:
    name: str
    state: str  # "pending", "starting", "ready", "unhealthy", "draining" or "terminating"
    revision: int | None = None
    in_flight: int = 0
    cause: str | None = None
    restarts: int = 0
    address: str | None = None
    ranks: tuple[int, ...] = ()
    gpu_type: str | None = None
    usage: Usage | None = None
    abandoned: int = 0  # calls that still run, though no one waits for them
    load: float | None = None  # by `kt.report`, while that is fresh
    spot: bool = False


@dataclass(frozen=True)
class CallStatus:
    request_id: str
    method: str  # "" for a function
    replica: str
    age: float  # seconds since it reached its worker, to within half a second
    abandoned: bool = False


@dataclass(frozen=True)
class RevisionStatus:
    """The fields after `cause` are set for the two revisions that share the calls during a canary."""

    number: int
    state: str  # "serving", "candidate", "canary", "retired" or "failed"
    created: float
    cause: str | None = None  # of its failure, or of a canary's staying as it is
    traffic: float | None = None  # percent
    desired_replicas: int | None = None
    calls: int | None = None  # that have ended since the share last changed
    errors: int | None = None
    p50: float | None = None  # seconds
    p95: float | None = None


@dataclass(frozen=True)
class Event:
    time: float
    text: str


@dataclass(frozen=True)
class ServiceStatus:
    name: str
    namespace: str
    state: str  # "starting", "ready", "updating", "degraded", "unavailable", "idle", "failed" or "stopping"
    revision: int | None = None
    endpoint: str = ""  # a path from the gateway; a whole URL from the client
    replicas: tuple[ReplicaStatus, ...] = ()
    cause: str | None = None
    kind: str = "fn"
    desired_replicas: int = 0
    queued: int = 0
    created: float = 0.0
    owner: str | None = None
    revisions: tuple[RevisionStatus, ...] = ()
    events: tuple[Event, ...] = ()
    autoscaler: dict[str, Any] | None = None  # its inputs and its last decision
    lost_files: int = 0  # of the serving revision's, as far as known. No new pod can start without them
    failure: str | None = None  # why the last deploy did not come to serve
    routes: tuple[str, ...] = ()  # those that are in force
    cluster_url: str | None = None  # "http://<service>.<namespace>", if that leads to it


@dataclass(frozen=True)
class Description:
    status: ServiceStatus
    spec: ServiceSpec


@dataclass(frozen=True)
class LogLine:
    text: str
    replica: str
    time: float
    rank: int | None = None
    request_id: str | None = None


def dropped_lines(count: int) -> str:
    """The line that stands in for those that a slow reader has missed."""
    return f"[aiokt dropped {count} lines that were not read in time]"

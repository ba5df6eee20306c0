"""What the gateway tells a pod to run, and what the pod says of itself."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from aiokt.wire.schema.resuming import Holdings
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface

POD_PORT = 32300
SPARE_PIP = "pip.zip"  # in a pod's runtime, for an image that has no installer
RAY_DASHBOARD_FILE = ".aiokt-ray-dashboard"  # in the directory of a Ray head's worker: its address and token
CANNOT_RESTART = "The worker cannot restart"  # how such a cause begins, in every release
RESTARTING = "The worker is restarting"  # the whole of one


@dataclass(frozen=True)
class Load:
    key: str  # names this set of workers; a gang's changes with its members
    revision: int
    spec: ServiceSpec
    host: Host | None = None  # None: the pod's own interpreter and environment
    env: dict[str, str] = field(default_factory=dict)
    processes: tuple[dict[str, str], ...] = ({},)  # one worker for each, with these variables on top
    threads: int = 32  # per worker, for sync targets
    exclusive: bool = False  # stop the active workers first
    in_place: bool = False  # stage the code in the active workers, or answer why that cannot be


@dataclass(frozen=True)
class ReplayedCall:
    """A broadcast that each later worker runs before it takes calls."""

    method: str
    digest: str  # of its arguments
    codec: str = "msgpack"
    refs: tuple[str, ...] = ()  # the ids of those among them


@dataclass(frozen=True)
class WorkerState:
    life: str | None = None  # names the process, while there is one that has loaded
    # A "busy" one would get a call, though not soon. One that has "failed" did not start at its last try.
    status: Literal["ready", "busy", "starting", "failed"] = "starting"
    is_stuck: bool = False  # abandoned calls hold its every thread

    @property
    def is_free(self) -> bool:
        return self.status == "ready" and not self.is_stuck


def worker_for(options: Mapping[str, Any], workers: Sequence[WorkerState]) -> int | None:
    """Which of a pod's workers has the state that a call is after, if one does."""
    if "session" in options:
        return next((index for index, each in enumerate(workers) if each.life == options["session"]), None)
    if "affinity" not in options:
        return None
    number = zlib.crc32(options["affinity"].encode(errors="replace"))
    if workers[number % len(workers)].status != "failed":
        return number % len(workers)
    others = [index for index, each in enumerate(workers) if each.status != "failed"]
    return others[number % len(others)] if others else None


@dataclass(frozen=True)
class Abandoned:
    """A pod's calls that still run, though no one waits for them."""

    calls: int = 0
    overdue: int = 0  # those that have outlasted `cancel_grace`
    blocked: int = 0  # active workers in which they hold every thread


@dataclass(frozen=True)
class MountProgress:
    path: str = ""  # of the mount that is being fetched, if one is
    done: int = 0
    size: int = 0

    def __str__(self) -> str:
        """In few steps, since a deployer is told of each."""
        percent = 10 * (10 * self.done // max(self.size, 1))
        return f"fetching the mount {self.path!r:.200}: {percent}% of {self.size / 2**20:,.0f} MiB"


@dataclass(frozen=True)
class PodState:
    active: str | None = None  # the key of the workers that take calls
    staged: str | None = None  # the key of those that are loaded and wait for "activate"
    leaving: bool = False  # whether earlier workers are still stopping
    interface: Interface | None = None  # of the staged workers, else of the active ones
    workers: int = 0  # active workers that can take a call now
    cause: str | None = None  # why that is not all of them
    crashed: bool = False  # whether one of them has been replaced since they were started together
    halted: bool = False  # whether they are gone, until "restart"
    restarts: int = 0
    faults: int = 0  # of the active set, that no call explains: idle crashes, failed restarts and checks
    models: tuple[str, ...] = ()  # held by @multiplexed methods
    life: str | None = None  # names this run of the pod server. None: it holds no call for the next gateway
    holdings: Holdings = field(default_factory=Holdings)
    processes: tuple[WorkerState, ...] = ()  # the active workers, one by one
    missed_broadcast: bool = False  # whether a gateway has said so of the active workers
    replays: tuple[str, ...] | None = None  # the digests that it was last given. None: it can do no replay
    abandoned: Abandoned | None = None  # None: a pod of an earlier release, which cannot look into its work
    refs: tuple[str, ...] | None = None  # the latest that its workers have had. None: it knows of none
    mounting: MountProgress | None = None  # None: a pod of an earlier release, which would ignore mounts
    edited: bool | None = None  # whether `staged` is code in the active workers. None: it cannot be
    reports_load: bool = False  # whether it has `kt.report`

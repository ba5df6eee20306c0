"""What the gateway tells a pod to run, and what the pod says of itself."""

from dataclasses import dataclass, field

from aiokt.wire.schema.resuming import Holdings
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface

POD_PORT = 32300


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

"""What is known of one service. The parts that look after it share this."""

import asyncio
import time
from dataclasses import replace

from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.control.lives import PodLives
from aiokt_gateway.control.load_history import LoadHistory
from aiokt_gateway.control.log_buffer import LogBuffer
from aiokt_gateway.control.records import Record, Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.scaling import Scaler
from aiokt_gateway.routing.origin import Origins
from aiokt_gateway.routing.resumer import Resumer
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.logs import LogStore


def loss_of(revision: Revision) -> str:
    return (
        f"the gateway has lost files of revision {revision.number}, so no new pod can start. "
        "Deploy it again, or run `kt restore FILE`"
    )


class ServiceState:
    def __init__(self, key: ServiceKey, record: Record, origins: Origins, logs: LogStore) -> None:
        self.key = key
        self.record = record
        self.origins = origins
        self.replicas: dict[str, Replica] = {}
        self.router = ServiceRouter(key.name)
        self.resumer = Resumer(self.router, origins)
        self.lives = PodLives(origins.next_stamp)
        self.log_buffer = LogBuffer(logs, key, record.created)
        self.router.on_failure = self.log_buffer.failures.record
        self.history = LoadHistory(time.time())
        self.scaler = Scaler(self.router, record.replicas, time.monotonic())
        self.stopping = False
        self.trouble: str | None = None
        self.lost: dict[str, int] = {}  # by revision's uid: how many of its files the gateway lacks
        self.changed = asyncio.Event()  # set, and replaced, after every pass
        self.due = asyncio.Event()  # another pass is wanted

    @property
    def serving(self) -> Revision | None:
        return self.record.revision(self.record.serving)

    @property
    def canary(self) -> Revision | None:
        return self.record.revision(self.record.candidate) if self.record.canary else None

    @property
    def spec(self) -> ServiceSpec:
        return (self.serving or self.record.revisions[-1]).spec

    @property
    def never_served(self) -> str | None:
        """Why, if it is kept only to tell of a detached first deploy that failed."""
        record = self.record
        if record.current() or not (record.revisions and record.revisions[-1].detached):
            return None
        return f"{self.key.name} has never served, since {record.failure()}"

    @property
    def lost_files(self) -> int:
        return self.lost.get(self.serving.uid, 0) if self.serving else 0

    @property
    def cause(self) -> str | None:
        """Why it is not as it should be, if anything is known."""
        if self.trouble:
            return self.trouble
        if self.serving and self.lost_files:
            return loss_of(self.serving)
        routed = sum(replica.routed for replica in self.replicas.values())
        is_whole = self.record.candidate is None and routed >= self.record.replicas
        for replica in self.replicas.values():
            has_stand_in = is_whole and replica.info.spot and replica.info.is_unplaced
            if not (replica.leaving or has_stand_in) and (cause := replica.cause):
                return f"{replica.name}: {cause}"
        return self.record.failure() or self.router.holdup

    def replica(self, name: str) -> Replica:
        if name not in self.replicas:
            known = ", ".join(sorted(self.replicas)) or "none"
            raise ValueError(f"{self.key.name} has no replica {name!r}; it has {known}")
        return self.replicas[name]

    def is_settled_on(self, replica: Replica) -> bool:
        """Whether it runs the serving revision or the canary, and is not about to get new workers."""
        is_changing = self.record.candidate and not self.record.canary
        return not is_changing and any(replica.revision_uid == each.uid for each in self.record.current())

    def check_is_recent(self, replica: Replica, feature: str) -> None:
        if replica.is_earlier_release:
            raise VersionMismatchError(
                f"{feature} needs newer pods, and {replica.name} runs an earlier aiokt. "
                f"Replace it with `kt terminate-replica {self.key.name} {replica.name}`"
            )

    def scale(self, replicas: int, why: str) -> None:
        if replicas != self.record.replicas:
            self.log_buffer.event(f"scaling from {self.record.replicas} to {replicas} replicas: {why}")
            self.record = replace(self.record, replicas=replicas)
            self.wake()

    def wake(self) -> None:
        self.due.set()

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

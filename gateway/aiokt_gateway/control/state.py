"""What is known of one service. The parts that look after it share this."""

import asyncio
import time
from dataclasses import replace

from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.control.lives import PodLives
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
        self.scaler = Scaler(self.router, record.replicas, time.monotonic())
        self.stopping = False
        self.trouble: str | None = None
        self.lost: dict[str, int] = {}  # by revision's uid: how many of its files the gateway lacks
        self.fell_back = False
        self.changed = asyncio.Event()  # set, and replaced, after every pass
        self.due = asyncio.Event()  # another pass is wanted

    @property
    def serving(self) -> Revision | None:
        return self.record.revision(self.record.serving)

    @property
    def spec(self) -> ServiceSpec:
        return (self.serving or self.record.revisions[-1]).spec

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
        for replica in self.replicas.values():
            if not replica.leaving and (cause := replica.cause):
                return f"{replica.name}: {cause}"
        failed = next((r for r in reversed(self.record.revisions[-2:]) if r.failure), None)
        if failed and (failed is self.record.revisions[-1] or self.fell_back):
            return f"revision {failed.number} failed: {failed.failure}"
        return self.router.holdup

    def replica(self, name: str) -> Replica:
        if name not in self.replicas:
            known = ", ".join(sorted(self.replicas)) or "none"
            raise ValueError(f"{self.key.name} has no replica {name!r}; it has {known}")
        return self.replicas[name]

    def is_settled_on(self, replica: Replica) -> bool:
        """Whether it runs the serving revision, and no deploy is about to give it new workers."""
        serving = self.serving
        return serving is not None and replica.revision_uid == serving.uid and not self.record.candidate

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

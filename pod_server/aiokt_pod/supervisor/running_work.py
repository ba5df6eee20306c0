"""What all of a pod's workers are running, old revisions' included: to look at, and to stop."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.loading import Abandoned
from aiokt.wire.schema.status import REQUEST_ID_LIMIT, CallStatus
from aiokt_pod.supervisor.call_watch import CallWatch
from aiokt_pod.supervisor.worker_group import WorkerGroup


def _watches(groups: Iterable[WorkerGroup]) -> list[CallWatch]:
    return [each.calls for group in groups for each in group.supervisors if each.calls]


class RunningWork:
    """A call that runs on several workers has one frame, by which it is counted once."""

    def __init__(self, pod_name: str, groups: Callable[[], list[WorkerGroup]]) -> None:
        self._pod_name = pod_name
        self._groups = groups

    def abandoned(self, active: WorkerGroup | None) -> Abandoned:
        if not (watches := [watch for watch in _watches(self._groups()) if watch.abandoned]):
            return Abandoned()
        return Abandoned(
            calls=len({id(frame) for w in watches for frame in map(w.frame_of, w.abandoned) if frame}),
            overdue=len({id(frame) for w in watches for frame in map(w.frame_of, w.overdue) if frame}),
            blocked=sum(watch.is_blocked for watch in _watches([active] if active else [])),
        )

    async def calls(self) -> list[Any]:
        found = {
            id(frame): CallStatus(frame[4][:REQUEST_ID_LIMIT], frame[3], self._pod_name, age, abandoned)
            for watch in _watches(self._groups())
            for frame, age, abandoned in watch.running()
        }
        return [dataclass_codec.dump(call) for call in found.values()]

    async def stacks(self) -> dict[str, str]:
        groups, workers = self._groups(), {}
        for group in groups:
            for index, supervisor in enumerate(group.supervisors):
                if (process := supervisor.process) is None or not process.connected:
                    continue
                name = self._pod_name
                if process.output.rank is not None:
                    name += f" rank {process.output.rank}"
                elif len(group.supervisors) > 1:
                    name += f" worker {index}"
                workers[name if group is groups[0] else f"{name} revision {group.load.revision}"] = process
        texts = await asyncio.gather(*(process.stacks.take() for process in workers.values()))
        return dict(zip(workers, texts, strict=True))

    async def force_out(self, job: str) -> None:
        await asyncio.gather(*(watch.force_out(job) for watch in _watches(self._groups())))

    async def tell_of_stuck_workers(self) -> None:
        await asyncio.gather(*(watch.tell_if_stuck() for watch in _watches(self._groups())))

    def reclaim(self) -> None:
        for watch in _watches(self._groups()):
            watch.reclaim()

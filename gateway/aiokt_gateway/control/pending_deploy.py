"""A deploy in progress, as the one who asked for it follows it."""

import asyncio
import time
from collections.abc import Collection

from aiokt.wire.errors import PodTerminatedError, ServiceHealthError, ServiceTimeoutError
from aiokt_gateway.control.records import Record, Revision
from aiokt_gateway.control.replica import Replica

_PODS_LOST_LIMIT = 3


class PendingDeploy:
    def __init__(self, revision: Revision, size: int, old_size: int = 0) -> None:
        self.revision = revision
        self.size = size  # how many replicas must be ready
        self.lasting = False  # whether its success ends a service's being ephemeral
        self.waiters = 0  # its deployer, and those who have asked for the same since
        self.is_disowned = False  # its deployer has left
        self.error: Exception | None = None
        self.done = asyncio.Event()
        self.warnings: list[str] = []
        self.is_afresh = False  # it asked for `keep_state`, and cannot have it
        self.doomed_jobs: set[str] = set()  # those that the warnings name
        self.proven: set[Replica] = set()  # those of a canary that ran it before its share was to change
        self._old_size = old_size
        self._told: set[str] = set()
        self._deadline = time.monotonic() + revision.spec.launch_timeout
        self._most_ready = 0
        self._losses: list[PodTerminatedError] = []

    def end(self, error: Exception | None = None) -> None:
        if not self.done.is_set():
            self.error = error
            self.done.set()

    def warn(self, warning: str) -> None:
        """Once, however many replicas say so."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def added(self, record: Record) -> int:
        """How many replicas the autoscaler has given the serving revision meanwhile."""
        return 0 if record.candidate is None else max(0, record.replicas - self._old_size)

    def news(self, causes: Collection[str]) -> str:
        """Those of the replicas' reasons for waiting that the deployer has not heard yet."""
        fresh = set(causes if causes or self._told else ["waiting for pods"]) - self._told
        self._told |= fresh
        return "; ".join(sorted(fresh))

    def pod_lost(self, replica: Replica, how: PodTerminatedError) -> None:
        if replica.info.group == self.revision.group and not replica.leaving:
            self._losses.append(how)

    def verdict(self, key: str, replicas: Collection[Replica], now: float) -> Exception | None:
        """Why the revision will not become ready, once that is clear. `key` names its workers."""
        own = [r for r in replicas if r.info.group == self.revision.group and not r.leaving]
        for replica in (each for each in own if each not in self.proven):
            error = replica.failures.get(key) or replica.info.failure
            if error is not None and (not isinstance(error, PodTerminatedError) or error.oom_killed):
                return error
            if replica.state and replica.state.active == key and replica.state.faults:
                return ServiceHealthError(f"{replica.name} did not stay healthy: {replica.cause}")
        if len(self._losses) >= _PODS_LOST_LIMIT:
            return self._losses[-1]
        timeout = self.revision.spec.launch_timeout
        ready = sum(bool(r.state and r.state.active == key and r.healthy) for r in own)
        if ready > self._most_ready:  # a rollout may go one replica at a time
            self._most_ready, self._deadline = ready, now + timeout
        self._deadline = max([self._deadline, *(replica.excused_at + timeout for replica in own)])
        return self._timeout(own) if now > self._deadline else None

    def _timeout(self, replicas: Collection[Replica]) -> Exception:
        for replica in replicas:
            if replica.info.waiting is not None:
                return replica.info.waiting
        causes = "".join(f"; {r.name}: {cause}" for r in replicas if (cause := r.cause))
        timeout = self.revision.spec.launch_timeout
        return ServiceTimeoutError(
            f"revision {self.revision.number} was not ready in {timeout:g} s{causes}. "
            "If it needs longer, raise Compute(launch_timeout=)"
        )

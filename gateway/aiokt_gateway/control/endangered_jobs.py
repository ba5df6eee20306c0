"""The running jobs that a deploy has to end, because there is no room for them beside the new workers.

Any other job keeps its worker and its replica for as long as it runs.
"""

from collections.abc import Collection

from aiokt.wire.errors import QueueUnschedulableError, ResourceNotAvailableError
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.state import ServiceState

_NAMED = 20


def naming(jobs: Collection[str]) -> str:
    more = f" and {len(jobs) - _NAMED} more" if len(jobs) > _NAMED else ""
    return f"job{'s' * (len(jobs) > 1)} {', '.join(sorted(jobs)[:_NAMED])}{more}"


def is_exclusive(spec: ServiceSpec, replicas: Collection[Replica]) -> bool:
    """Whether a pod cannot hold its old workers and those of `spec` at once."""
    usages = (replica.usage for replica in replicas if replica.usage)
    return (
        bool(spec.pod.gpus or spec.pod.gpu_fraction or spec.pod.gpu_memory or spec.distribution)
        or spec.code.target.kind == "app"
        or any(usage.memory_limit and 2 * usage.memory > usage.memory_limit for usage in usages)
    )


class EndangeredJobs:
    def __init__(self, service: ServiceState) -> None:
        self.surplus: Collection[str] = ()  # the replicas that are to go in any case, and so load nothing
        self.lacks_room = False  # by the deploy's own `max_surge`
        self.since: dict[Replica, float] = {}  # when the deploy was found to need each one's room
        self.afresh: str | None = None  # the uid of a revision that could not have its `keep_state`
        self._service = service

    def in_the_way_of(self, spec: ServiceSpec) -> set[str]:
        """Those that new workers in the same pods would end."""
        replicas = self._service.replicas.values()
        exclusive = is_exclusive(spec, replicas)
        return {
            job for r in replicas if exclusive or r.is_earlier_release for job in r.destination.jobs.values()
        }

    def review(self, now: float) -> dict[str, str]:
        """Gives each one's id, with the reason."""
        service = self._service
        serving, candidate = service.serving, service.record.revision(service.record.candidate)
        reasons = self._reasons(serving, candidate) if serving and candidate else {}
        self.since = {replica: self.since.get(replica, now) for replica in reasons}
        return {
            job: reason for replica, reason in reasons.items() for job in replica.destination.jobs.values()
        }

    def _reasons(self, serving: Revision, candidate: Revision) -> dict[Replica, str]:
        replicas = self._service.replicas.values()
        swaps = is_exclusive(candidate.spec, replicas) and candidate.spec != serving.spec
        swaps = swaps and (not candidate.spec.keep_state or candidate.uid == self.afresh)
        lacks_room = self.lacks_room or any(
            isinstance(replica.info.waiting, ResourceNotAvailableError | QueueUnschedulableError)
            for replica in replicas
            if replica.info.group == candidate.group
            and (candidate.spec.distribution or not replica.info.spot)
        )
        reasons = {}
        for replica in (replica for replica in replicas if replica.destination.jobs and replica.state):
            if replica.info.group == candidate.group:
                if replica.name in self.surplus or replica.revision_uid == candidate.uid:
                    continue
                if swaps:
                    reasons[replica] = "a pod cannot hold the old workers beside the new"
                elif replica.is_earlier_release:
                    reasons[replica] = "a pod of an earlier aiokt does not keep old workers for jobs"
            elif candidate.group != serving.group:
                if candidate.spec.serving.update == "recreate" and not self._service.record.canary:
                    reasons[replica] = 'with update="recreate" the old pods go first'
                elif lacks_room and replica.destination.draining:
                    reasons[replica] = "a new pod waits for the room that an old one takes"
        return reasons

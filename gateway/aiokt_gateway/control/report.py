"""A service's state in words: what `status` and `watch` give."""

import time
from dataclasses import replace

from aiokt.wire.schema.status import ReplicaStatus, RevisionStatus, ServiceStatus
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.service import Service


def _replica_state(replica: Replica) -> str:
    if replica.leaving or replica.info.terminating:
        return "terminating"
    if replica.draining_since is not None:
        return "draining"
    if replica.healthy and not replica.is_blocked:
        return "ready"
    if replica.failures or replica.info.failure or (replica.state and replica.state.active):
        return "unhealthy"
    return "pending" if replica.info.address is None else "starting"


def _replica_status(replica: Replica, service: Service) -> ReplicaStatus:
    revision = service.fleet.revision_on(replica)
    membership = service.gangs.memberships.get(replica.info.group)
    ranks: tuple[int, ...] = ()
    if membership and replica in membership.members and revision and revision.spec.distribution:
        per_node, node = revision.spec.distribution.num_proc, membership.members.index(replica)
        ranks = tuple(range(node * per_node, (node + 1) * per_node))
    return ReplicaStatus(
        name=replica.name,
        state=_replica_state(replica),
        revision=revision.number if revision else None,
        in_flight=replica.destination.in_flight,
        cause=replica.cause,
        restarts=replica.restarts,
        address=replica.info.address,
        ranks=ranks,
        gpu_type=replica.info.gpu_type,
        usage=replica.usage,
        abandoned=replica.abandoned.calls,
        load=replica.destination.load if replica.connected else None,
        spot=replica.info.spot,
    )


def _revision_status(revision: Revision, service: Service) -> RevisionStatus:
    record, split, number = service.record, service.router.split, revision.number
    current = {record.serving: "serving", record.candidate: "canary" if record.canary else "candidate"}
    state = current.get(number, "failed" if revision.failure else "retired")
    status = RevisionStatus(number, state, revision.created, revision.failure)
    if (
        number not in current
        or record.canary is None
        or split is None
        or split.canary.revision != record.candidate
    ):
        return status
    is_canary, trial = number == record.candidate, service.fleet.trial
    outcomes = (split.canary if is_canary else split.serving).outcomes
    return replace(
        status,
        cause=trial.note if is_canary else status.cause,
        traffic=split.percent if is_canary else 100 - split.percent,
        desired_replicas=trial.sizes(service.deploys.pending)[is_canary],
        calls=outcomes.ended,
        errors=outcomes.failed,
        p50=outcomes.quantile(0.5),
        p95=outcomes.quantile(0.95),
    )


def service_state(service: Service) -> str:
    record = service.record
    ready = sum(replica.routed and not replica.is_blocked for replica in service.replicas.values())
    if service.stopping:
        return "stopping"
    if service.never_served is not None:
        return "failed"
    if record.serving is None or (service.deploying and len(record.revisions) == 1):
        return "starting"
    # Also after the promotion, until no call can reach the old code.
    if service.deploying or (record.canary and record.canary.automatic):
        return "updating"
    if not record.replicas:
        return "idle"
    if ready >= service.fleet.size:
        return "ready"
    return "degraded" if ready else "unavailable"


def status_of(service: Service) -> ServiceStatus:
    record, key, spec = service.record, service.key, service.spec
    target = spec.code.target
    return ServiceStatus(
        name=key.name,
        namespace=key.namespace,
        state=service_state(service),
        revision=record.serving,
        endpoint=f"/{key}/{'http' if target.kind in ('asgi', 'app') else target.name}",
        replicas=tuple(_replica_status(r, service) for _, r in sorted(service.replicas.items())),
        cause=service.cause or service.waits.warning(time.monotonic()),
        kind=target.kind,
        desired_replicas=record.replicas,
        queued=service.router.waiting + sum(service.router.backlogs.values()),
        created=record.created,
        owner=spec.owner,
        revisions=tuple(_revision_status(revision, service) for revision in record.revisions),
        events=tuple(service.log_buffer.events),
        autoscaler=service.scaler.report if spec.autoscaling else None,
        lost_files=service.lost_files,
        failure=record.failure(),
        routes=service.routes,
        cluster_url=service.cluster_url,
    )

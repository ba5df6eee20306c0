"""What is stored about a service: its revisions, the one that serves, and perhaps a candidate."""

import contextlib
import functools
import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.loading import ReplayedCall
from aiokt.wire.schema.spec import Host, ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.traffic_share import Canary
from aiokt_gateway.store.objects.collector import Kept

FORMAT = 1
KEPT_REVISIONS = 10
_CAUSE_LIMIT = 1000


@dataclass(frozen=True)
class Revision:
    number: int
    uid: str  # numbers start again when a name is used again; this never repeats
    group: str
    spec: ServiceSpec
    created: float
    host: Host | None = None
    interface: Interface | None = None  # known once it has served
    failure: str | None = None
    deploy_id: str | None = None  # its deployer's own name for it
    detached: bool = False  # its deployer did not wait, so that a failure must be kept for them

    def spec_to_return_from(self, serving: "Revision | None") -> ServiceSpec:
        """With no pace of its own it takes that of `serving`, which may be the only one that fits a quota."""
        own = self.spec.serving
        has_pace = (own.max_surge, own.max_unavailable) != (None, None)
        if serving is None or has_pace or own.update != "rolling" or self.spec.distribution:
            return self.spec
        theirs = serving.spec.serving
        paced = replace(own, max_surge=theirs.max_surge, max_unavailable=theirs.max_unavailable)
        return replace(self.spec, serving=paced)


@dataclass(frozen=True)
class Record:
    credential: str = field(repr=False)
    created: float
    revisions: tuple[Revision, ...] = ()
    serving: int | None = None
    candidate: int | None = None
    replicas: int = 0  # of the serving revision
    ephemeral: bool = False
    clients: tuple[str, ...] = ()  # those that an ephemeral service lasts for
    lives: tuple[str, ...] = ()  # the runs of pods that may have been sent calls
    lost_at: int = 0  # the stamp at which one last ended with calls in doubt, or the service began
    replays: tuple[ReplayedCall, ...] = ()  # the last of each method, in the order in which they were made
    canary: Canary | None = None  # set if the candidate is one
    asked_for: int | None = None  # the revision that the last deploy wanted, if that is not the newest
    withdrawn_by: str | None = None  # the id of the last rollback that only withdrew a candidate

    @classmethod
    def new(cls, *, ephemeral: bool, stamp: int = 0) -> "Record":
        return cls(secrets.token_urlsafe(32), time.time(), ephemeral=ephemeral, lost_at=stamp)

    def revision(self, number: int | None) -> Revision | None:
        for revision in reversed(self.revisions):  # every HTTP request asks, and mostly for the newest
            if revision.number == number:
                return revision
        return None

    def made_by(self, deploy_id: str | None) -> Revision | None:
        return next((r for r in self.revisions if deploy_id and r.deploy_id == deploy_id), None)

    def current(self) -> list[Revision]:
        """The serving revision and then the candidate, as far as there are any."""
        return [r for r in self.revisions if r.number in (self.serving, self.candidate)]

    def previous(self) -> Revision | None:
        """The newest revision before the serving one that served without failing."""
        earlier = (r for r in reversed(self.revisions) if r.number < (self.serving or 0))
        return next((r for r in earlier if r.interface is not None and r.failure is None), None)

    def failure(self) -> str | None:
        """Why the last deploy has not got what it asked for, and never will."""
        last = self.revisions[-1] if self.asked_for is None else self.revision(self.asked_for)
        return f"revision {last.number} failed: {last.failure}" if last and last.failure is not None else None

    def group_for(self, name: str, spec: ServiceSpec, *, beside: bool = False) -> str:
        """Each shape of pod has a second group, for a canary `beside` the serving revision's."""
        groups = [group_name(name, spec), group_name(name, spec, second=True)]
        if (serving := self.revision(self.serving)) and serving.group in groups:
            return groups[groups.index(serving.group) ^ beside]
        return groups[0]

    def with_candidate(
        self,
        name: str,
        spec: ServiceSpec,
        host: Host | None,
        deploy_id: str | None = None,
        canary: Canary | None = None,
        *,
        detached: bool = False,
    ) -> "Record":
        number = max((revision.number for revision in self.revisions), default=0) + 1
        uid, group = secrets.token_hex(6), self.group_for(name, spec, beside=canary is not None)
        added = Revision(number, uid, group, spec, time.time(), host, deploy_id=deploy_id, detached=detached)
        # Failed deploys must not push out what serves, nor what a rollback would return to.
        kept = {*(r.number for r in self.revisions[1 - KEPT_REVISIONS :]), self.serving}
        revisions = [r for r in self.revisions if r.number in kept or r is self.previous()]
        return replace(self, revisions=(*revisions, added), candidate=number, canary=canary, asked_for=None)

    def with_failure(self, number: int, cause: str) -> "Record":
        revisions = (
            replace(r, failure=cause[:_CAUSE_LIMIT]) if r.number == number else r for r in self.revisions
        )
        record = replace(self, revisions=tuple(revisions))
        return replace(record, candidate=None, canary=None) if self.candidate == number else record

    def with_candidate_detached(self) -> "Record":
        revisions = (replace(r, detached=True) if r.number == self.candidate else r for r in self.revisions)
        return replace(self, revisions=tuple(revisions))

    @property
    def is_candidate_detached(self) -> bool:
        return any(r.detached and r.number == self.candidate for r in self.revisions)

    def promoted(self, interface: Interface, replicas: int) -> "Record":
        revisions = (
            replace(r, interface=interface) if r.number == self.candidate else r for r in self.revisions
        )
        record = replace(self, revisions=tuple(revisions), serving=self.candidate, replicas=replicas)
        return replace(record, candidate=None, canary=None)


def kept_by(records: Iterable[Record]) -> Kept:
    kept = Kept([], set(), set())
    for record in records:
        kept.specs.extend(revision.spec for revision in record.revisions)
        kept.replayed.update(call.digest for call in record.replays)
        kept.refs.update(
            *(call.refs for call in record.replays), *(r.spec.code.refs for r in record.revisions)
        )
        kept.refs.update(mount.id for revision in record.revisions for mount in revision.spec.mounts)
    return kept


def group_name(service: str, spec: ServiceSpec, *, second: bool = False) -> str:
    """Equal for two specs exactly when the same pods can run both."""
    gang_size = spec.distribution.workers if spec.distribution else None
    shape = json.dumps([dataclass_codec.dump(spec.pod), gang_size, *[2] * second], sort_keys=True)
    return f"{service}-{hashlib.sha256(shape.encode()).hexdigest()[:8]}"


def pack_record(record: Record) -> bytes:
    return json.dumps({"format": FORMAT, "record": dataclass_codec.dump(record)}).encode()


def parse_record(data: bytes) -> Record:
    document = json.loads(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"the record is not in format {FORMAT}; a later release may have written it")
    return dataclass_codec.load(Record, document.get("record"))


@functools.lru_cache(maxsize=1024)  # a service's token is checked against it at each HTTP request
def readable_record(data: bytes) -> Record | None:
    with contextlib.suppress(ValueError):
        return parse_record(data)
    return None

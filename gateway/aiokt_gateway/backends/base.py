"""The seam between the controller and the place where pods run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from starlette.routing import BaseRoute

from aiokt.wire.errors import PodTerminatedError, ResourceNotAvailableError
from aiokt.wire.schema.loading import POD_PORT
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.tokens import NO_LIMITS, TokenLimits
from aiokt_gateway.service_key import ServiceKey

EVERY_NAMESPACE = "*"


@dataclass(frozen=True)
class Group:
    """Replicas of one shape. For one `name`, `spec.pod` and whether it is a gang never change."""

    service: ServiceKey
    name: str  # "<service>-<8 hex digits>"
    spec: ServiceSpec
    credential: str = field(repr=False)
    on_spot: int = 0  # how many of its replicas are to be on spot nodes


@dataclass(frozen=True)
class ReplicaInfo:
    service: ServiceKey
    group: str
    name: str
    incarnation: str  # changes whenever the pod server starts afresh
    address: str | None = None  # set once there may be something to dial
    port: int = POD_PORT
    ordinal: int | None = None  # in a gang
    gpu_type: str | None = None
    gpus: int = 0
    restarts: int = 0
    spot: bool = False
    terminating: bool = False
    queued: bool = False  # the cluster's queue holds it back, which is no time spent on launching
    waiting: Exception | None = None  # why it is not running yet; raised if the deploy times out
    failure: Exception | None = None  # why it will not run; fails a deploy at once
    ended: PodTerminatedError | None = None  # how the previous incarnation ended, or how this one is ending

    @property
    def is_unplaced(self) -> bool:
        """Whether no node takes it."""
        return isinstance(self.waiting, ResourceNotAvailableError)


@dataclass(frozen=True)
class Token:
    name: str
    namespace: str  # EVERY_NAMESPACE for the owner of a local gateway
    scope: Literal["deploy", "call"]
    value: str = field(repr=False)
    limits: TokenLimits = NO_LIMITS  # if it has any, it is stored where the first release does not find it


@dataclass(frozen=True)
class SecretInfo:
    name: str
    version: str
    keys: tuple[str, ...]
    mount_path: str | None = None
    provider: str | None = None


@dataclass(frozen=True)
class VolumeInfo:
    name: str
    size: str
    mount_path: str
    access_mode: str | None = None  # None: the widest that the storage class offers
    storage_class: str | None = None


class Observer(Protocol):
    def epoch_of(self, service: ServiceKey) -> int:
        """Higher than that of any earlier owner. Raises if this gateway is not the owner."""

    async def confirm_owner(self, service: ServiceKey) -> None:
        """Raises unless it is sure that no other gateway has become the owner."""

    async def namespace_found(self, namespace: str) -> None:
        """Its records can be claimed, for the first time or again."""

    def record_changed(self, service: ServiceKey, record: bytes | None) -> None:
        """Whoever owns it. A lone gateway, which makes every change itself, is not told."""

    def replica_changed(self, replica: ReplicaInfo) -> None: ...

    def replica_removed(self, replica: ReplicaInfo) -> None: ...

    def group_refused(self, service: ServiceKey, group: str, error: Exception) -> None:
        """Pods cannot be made at all: a quota, an admission policy."""

    def group_edited(self, service: ServiceKey, group: str, what: str) -> None:
        """Someone else changed it. It may need its size again."""

    def service_gone(self, service: ServiceKey) -> None:
        """It was removed with its namespace, so there is nothing left to look after."""

    @property
    def tokens_changed(self) -> Callable[[], None]: ...


class Secrets(Protocol):
    async def put(
        self,
        namespace: str,
        name: str,
        values: dict[str, bytes],
        mount_path: str | None,
        provider: str | None,
    ) -> SecretInfo:
        """Create or replace. The version stays if nothing has changed."""

    async def get(self, namespace: str, name: str) -> tuple[SecretInfo, dict[str, bytes]]:
        """Raises SecretNotFound. Never gives the gateway's own records and tokens."""

    async def all(self, namespace: str) -> list[SecretInfo]: ...

    async def delete(self, namespace: str, name: str) -> None: ...


class Volumes(Protocol):
    async def create(self, namespace: str, volume: VolumeInfo) -> VolumeInfo:
        """Gives the existing one, if there is one."""

    async def get(self, namespace: str, name: str) -> VolumeInfo:
        """Raises VolumeNotFound."""

    async def all(self, namespace: str) -> list[VolumeInfo]: ...

    async def delete(self, namespace: str, name: str) -> None: ...


class Backend(Protocol):
    """Every change can be repeated safely, and deleting what is not there succeeds."""

    @property
    def name(self) -> Literal["local", "kubernetes"]:
        """Only to report. What differs between backends is asked through the rest of this interface."""

    @property
    def shares_host(self) -> bool:
        """Whether pods see the gateway's files and shared memory, and so those of a client beside it."""

    @property
    def has_spot_nodes(self) -> bool:
        """Whether it heeds `Group.on_spot`."""

    @property
    def gateway_url(self) -> str:
        """Where a pod finds the gateway."""

    @property
    def secrets(self) -> Secrets: ...

    @property
    def volumes(self) -> Volumes: ...

    def routes(self) -> Sequence[BaseRoute]:
        """Routes under /_/ that its pods need. They check their own credentials."""

    def namespaces(self) -> Collection[str]:
        """Those that have been found."""

    def hosts(self) -> Mapping[str, str] | None:
        """Each host that routes may have, with the namespace that may. None if any may have any."""

    def cluster_url(self, service: ServiceKey) -> str | None:
        """An address of its own, at which other pods find it. From memory."""

    async def records(self, namespace: str) -> dict[ServiceKey, bytes]:
        """All that are stored now, whoever owns them. Raises if it is not served, or cannot be read."""

    def recent_records(self, namespace: str) -> Mapping[str, bytes]:
        """By name, from memory, and perhaps a moment old. A lone gateway, which owns them all, has none."""

    async def claim_records(
        self, namespace: str, wanted: Callable[[ServiceKey], bool]
    ) -> dict[ServiceKey, bytes]:
        """Their last content: an earlier owner can no longer change them."""

    def report_replicas(self, services: Collection[ServiceKey]) -> None:
        """All that they have, as if each were new."""

    def let_go(self, service: ServiceKey) -> None:
        """Leave its replicas to its next owner."""

    def is_awaited(self, namespace: str) -> bool:
        """Whether it is to be served, but could not be read so far."""

    async def answers(self) -> bool:
        """Whether what holds the records can be reached now."""

    async def start(self, observer: Observer) -> None:
        """Report the namespaces that there are, then return and go on reporting changes until `aclose`."""

    async def aclose(self, *, stop_replicas: bool) -> None:
        """`stop_replicas` ends those pods that nothing but a gateway looks after."""

    async def save_record(self, service: ServiceKey, record: bytes) -> None:
        """Records hold credentials, and are kept as privately as those."""

    async def delete_service(self, service: ServiceKey) -> None:
        """Delete its groups, then its record."""

    async def check(self, group: Group) -> list[str]:
        """Raise if such pods are not allowed or cannot exist; else give warnings for the deployer."""

    async def ensure_group(self, group: Group, size: int, remove: Collection[str] = ()) -> None:
        """Keep `size` replicas, replacing those that die. The ones in `remove` go first."""

    async def delete_group(self, service: ServiceKey, group: str) -> None: ...

    async def delete_replica(self, service: ServiceKey, name: str) -> None:
        """Its group replaces it."""

    async def worker_env(self, group: Group, replica: ReplicaInfo) -> dict[str, str]:
        """Variables for the replica's workers that its pod does not already give them."""

    def reserve_ports(self, head: ReplicaInfo, count: int) -> range | None:
        """Ports for the gang that `head` leads, the same each time. None if pods share no ports."""

    def tokens(self) -> list[Token]:
        """Every user token, from memory."""

    async def refresh_tokens(self, namespace: str) -> None:
        """Catch up with tokens that were made or revoked a moment ago by other means. Raises if it cannot."""

    async def save_token(self, token: Token) -> None: ...

    async def delete_token(self, namespace: str, name: str) -> None: ...

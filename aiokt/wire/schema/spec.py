"""What a deploy asks for. Records store these, so fields may be added but never changed."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Target:
    """What a worker loads: by `module`, from a `script`, from a `pickled` blob, or as a `command`.

    A pool has none: each call brings its own.
    """

    kind: Literal["fn", "cls", "asgi", "app", "pool"]
    name: str  # as it appears in the HTTP route
    module: str | None = None
    script: str | None = None  # a path in the manifest; `module` then names it if it ran with -m
    qualname: str | None = None
    pickled: str | None = None
    python: str | None = None  # "3.11": the version that `pickled` needs
    command: tuple[str, ...] = ()
    port: int | None = None
    health_check: str | None = None


@dataclass(frozen=True)
class Code:
    target: Target
    manifest: str | None = None  # the blob that lists the project's files
    import_paths: tuple[str, ...] = ()  # relative to the project's root, or absolute in the image
    init_args: str | None = None  # a blob
    init_codec: str = "msgpack"
    argv: str | None = None  # a blob, since flags may hold secrets
    refs: tuple[str, ...] = ()  # the ids of those in `init_args`


@dataclass(frozen=True)
class ImageStep:
    kind: Literal["pip", "bash", "env", "copy", "package"]
    arguments: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    manifest: str | None = None
    destination: str | None = None
    nonce: str | None = None  # set by force=True, so that no cache matches


@dataclass(frozen=True)
class ImageSpec:
    image_id: str | None = None  # None: the stock image for `python`
    python: str | None = None
    python_path: str | None = None
    install_cmd: str | None = None
    steps: tuple[ImageStep, ...] = ()


@dataclass(frozen=True)
class SecretRef:
    name: str
    version: str = ""  # changes with the values, and reveals nothing of them
    mount_path: str | None = None  # None: the keys become environment variables


@dataclass(frozen=True)
class VolumeRef:
    name: str
    mount_path: str


@dataclass(frozen=True)
class Mount:
    """Files in the workers' directory. A deploy fills in what follows `source`, and so pins them."""

    path: str
    source: str  # a key, or a bucket's URL
    version: str = ""  # the same for the same files
    id: str = ""  # of the object that has them
    is_file: bool = False  # or else a folder

    @property
    def is_bucket(self) -> bool:
        return "://" in self.source


@dataclass(frozen=True)
class PodSpec:
    """All that needs new pods when it changes. Quantities are in Kubernetes' notation."""

    cpus: str | None = None
    memory: str | None = None
    disk_size: str | None = None
    gpus: int = 0
    gpu_fraction: float | None = None
    gpu_types: tuple[str, ...] = ()
    gpu_memory: str | None = None
    gpu_anti_affinity: bool = False
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[dict[str, Any], ...] = ()
    priority_class_name: str | None = None
    queue: str | None = None
    scheduler_name: str | None = None
    service_account_name: str | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    working_dir: str | None = None
    shared_memory_limit: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    service_template: dict[str, Any] = field(default_factory=dict)
    image: ImageSpec = ImageSpec()
    secrets: tuple[SecretRef, ...] = ()
    volumes: tuple[VolumeRef, ...] = ()
    spot: bool = False


@dataclass(frozen=True)
class Serving:
    concurrency: int | None = None
    num_proc: int = 1
    max_queued: int | None = None
    balance: Literal["least_load", "round_robin", "gpu_weighted", "reported"] = "least_load"
    update: Literal["rolling", "blue_green", "recreate", "canary"] = "rolling"
    drain_timeout: float = 300.0
    auth: bool = True
    token_scope: Literal["call", "deploy"] | None = "call"
    cancel_grace: float | None = None  # None: an abandoned call may hold its worker for ever
    rate_limit: str | None = None  # of starts, such as "100/s"
    preload: tuple[str, ...] = ()  # libraries that the next worker imports before it is needed
    canary_interval: float = 60.0  # each step of update="canary" lasts at least this long,
    canary_calls: int = 100  # and until each side has ended this many calls
    routes: tuple[str, ...] = ()  # each a host and a path prefix, such as "api.example.com/v1"
    max_surge: int | str | None = None  # of a rolling update: a count, or a share such as "25%"
    max_unavailable: int | str | None = None
    min_on_demand: int = 0  # replicas that stay off spot nodes


@dataclass(frozen=True)
class Autoscaling:
    """Durations are in seconds. `target` is per replica, or per GPU of each type."""

    min_scale: int = 0
    max_scale: int | None = None
    initial_scale: int | None = None
    metric: Literal["concurrency", "rps", "cpu", "memory", "reported"] = "concurrency"
    target: float | dict[str, float] | None = None
    target_utilization: float = 100.0
    window: float = 60.0
    scale_down_delay: float = 60.0
    scale_to_zero_retention: float = 600.0


@dataclass(frozen=True)
class Distribution:
    kind: Literal["spmd", "pytorch", "jax", "tensorflow", "ray"]
    workers: int
    num_proc: int = 1
    port: int | None = None
    quorum_workers: int | None = None
    quorum_timeout: float | None = None
    monitor_members: bool = True
    restart_procs: bool = False


@dataclass(frozen=True)
class ServiceSpec:
    code: Code
    pod: PodSpec = PodSpec()
    replicas: int = 1
    serving: Serving = Serving()
    autoscaling: Autoscaling | None = None
    distribution: Distribution | None = None
    serialization: str = "msgpack"  # what handles use unless told otherwise
    allowed_serialization: tuple[str, ...] = ("msgpack", "json")
    launch_timeout: float = 900.0
    inactivity_ttl: float | None = None
    owner: str | None = None  # the file of services that declared it, for pruning
    mounts: tuple[Mount, ...] = ()
    keep_state: bool = False  # the instances of the revision before take this code, if they can

    @property
    def needs_reports(self) -> bool:
        return "reported" in (self.serving.balance, self.autoscaling and self.autoscaling.metric)

    def manifests(self) -> set[str]:
        named = {self.code.manifest, *(step.manifest for step in self.pod.image.steps)}
        return {digest for digest in named if digest}

    def blobs(self) -> set[str]:
        """The blobs named here; those that the manifests list come on top."""
        named = self.code.init_args, self.code.target.pickled, self.code.argv
        return self.manifests() | {digest for digest in named if digest}


@dataclass(frozen=True)
class Host:
    """The deployer's interpreter and environment, which local workers take on. Never shown."""

    python: str
    path: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

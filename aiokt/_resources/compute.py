"""`kt.Compute`: what a service runs on, and how it is served, scaled or distributed."""

import asyncio
import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Literal, Self, TypeVar

from aiokt._config import config
from aiokt._kubeconfig import kubeconfig_files
from aiokt._resources import values
from aiokt._resources.access import Client
from aiokt._resources.image import Blobs, Image
from aiokt._resources.logging_config import LoggingConfig
from aiokt._resources.pods import Deployment, Pods
from aiokt._resources.secret import Secret
from aiokt._resources.settings import PARSERS, Settings
from aiokt._resources.values import Duration, Scalars
from aiokt._resources.volume import Volume
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.rules import check_choice, require
from aiokt.wire.schema.spec import Autoscaling, Code, Distribution, ServiceSpec, Serving

T = TypeVar("T")

_GANGS = ("spmd", "pytorch", "jax", "tensorflow", "ray")
_METRICS_BY_CLASS = {
    "kpa.autoscaling.knative.dev": ("concurrency", "rps"),
    "hpa.autoscaling.knative.dev": ("cpu", "memory"),
}


class _Option(Generic[T]):
    """An argument of Compute, as a property that checks what it is given."""

    def __init__(self, read: Callable[[Settings], T] | None = None, *, default: T | None = None) -> None:
        self._read = read
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, compute: "Compute | None", owner: type) -> T:
        if compute is None:
            return self  # type: ignore[return-value]
        settings = compute._settings
        value: Any = self._read(settings) if self._read else settings.options.get(self._name, self._default)
        return copy.copy(value) if isinstance(value, dict | list) else value  # type: ignore[return-value]

    def __set__(self, compute: "Compute", value: Any) -> None:
        compute._settings = compute._settings.changed({self._name: value})


class Compute(Pods):
    """The pods that a service runs on. Making one contacts nothing, and a bad option raises at once."""

    cpus = _Option[str | None]()
    memory = _Option[str | None]()
    disk_size = _Option[str | None]()
    gpus = _Option[float | None](lambda settings: settings.gpus)
    gpu_type = _Option[str | list[str] | None]()
    gpu_memory = _Option[str | None]()
    gpu_anti_affinity = _Option[bool](default=False)
    shared_memory_limit = _Option[str | None]()
    replicas = _Option[int](lambda settings: settings.spec().replicas)
    image = _Option[Image | None]()
    image_pull_policy = _Option[str | None]()
    working_dir = _Option[str | None]()
    env_vars = _Option[dict[str, str]](default={})
    secrets = _Option[list[Secret]](default=[])
    volumes = _Option[list[Volume]](lambda settings: settings.volumes)
    mounts = _Option[dict[str, str]](default={})
    namespace = _Option[str | None]()
    labels = _Option[dict[str, str]](default={})
    annotations = _Option[dict[str, str]](default={})
    node_selector = _Option[dict[str, str]](default={})
    tolerations = _Option[list[dict[str, Any]]](default=[])
    priority_class_name = _Option[str | None]()
    spot = _Option[bool](default=False)
    queue = _Option[str | None]()
    queue_name = _Option[str | None]()
    scheduler_name = _Option[str | None]()
    service_account_name = _Option[str | None]()
    service_template = _Option[dict[str, Any]](default={})
    kubeconfig_path = _Option[str | None]()
    freeze = _Option[bool](default=False)
    logging_config = _Option[LoggingConfig](default=LoggingConfig())
    inactivity_ttl = _Option[Duration | None]()
    launch_timeout = _Option[float](lambda settings: settings.spec().launch_timeout)
    allowed_serialization = _Option[list[str]](lambda settings: list(settings.spec().allowed_serialization))

    def __init__(
        self,
        cpus: float | str | None = None,
        memory: float | str | None = None,
        disk_size: float | str | None = None,
        gpus: float | str | None = None,
        *,
        gpu_type: str | Iterable[str] | None = None,
        gpu_memory: float | str | None = None,
        gpu_anti_affinity: bool | None = None,
        shared_memory_limit: float | str | None = None,
        replicas: int | None = None,
        image: Image | str | None = None,
        image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None,
        working_dir: str | None = None,
        env_vars: Scalars | None = None,
        secrets: Iterable[Secret | str] | None = None,
        volumes: Iterable[Volume | str] | None = None,
        mounts: Mapping[str, str] | None = None,
        namespace: str | None = None,
        labels: Scalars | None = None,
        annotations: Scalars | None = None,
        node_selector: Scalars | None = None,
        tolerations: Iterable[Mapping[str, Any]] | None = None,
        priority_class_name: str | None = None,
        spot: bool = False,
        queue: str | None = None,
        queue_name: str | None = None,
        scheduler_name: str | None = None,
        service_account_name: str | None = None,
        service_template: Mapping[str, Any] | None = None,
        kubeconfig_path: str | os.PathLike[str] | None = None,
        freeze: bool = False,
        logging_config: LoggingConfig | None = None,
        inactivity_ttl: Duration | None = None,
        launch_timeout: Duration | None = None,
        allowed_serialization: Iterable[str] | None = None,
    ) -> None:
        given = locals()
        self._settings = Settings().changed({name: given[name] for name in PARSERS})

    def __repr__(self) -> str:
        shown = {
            name: dict.fromkeys(value, "...") if name == "env_vars" else value
            for name, value in self._settings.options.items()
            if value is not False
        }
        return f"Compute({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def serving(
        self,
        *,
        concurrency: int | None = None,
        num_proc: int = 1,
        max_queued: int | None = None,
        balance: Literal["least_load", "round_robin", "gpu_weighted", "reported"] = "least_load",
        update: Literal["rolling", "blue_green", "recreate", "canary"] = "rolling",
        drain_timeout: Duration = 300,
        auth: bool = True,
        token_scope: Literal["call", "deploy"] | None = "call",
        cancel_grace: Duration | None = None,
        rate_limit: str | None = None,
        preload: str | Sequence[str] = (),
        canary_interval: Duration = 60,
        canary_calls: int = 100,
        routes: str | Sequence[str] = (),
        max_surge: int | str | None = None,
        max_unavailable: int | str | None = None,
        min_on_demand: int = 0,
    ) -> Self:
        """Say how calls are admitted and balanced, and how updates go. Replaces an earlier `serving`."""
        serving = Serving(
            concurrency=concurrency,
            num_proc=num_proc,
            max_queued=max_queued,
            balance=balance,
            update=update,
            drain_timeout=values.seconds(drain_timeout, "drain_timeout"),
            auth=values.flag(auth, "auth"),
            token_scope=token_scope,
            cancel_grace=_optional_seconds(cancel_grace, "cancel_grace"),
            rate_limit=rate_limit,
            preload=tuple(dict.fromkeys(values.texts(preload, "preload"))),
            canary_interval=values.seconds(canary_interval, "canary_interval"),
            canary_calls=canary_calls,
            routes=tuple(dict.fromkeys(values.texts(routes, "routes"))),
            max_surge=max_surge,
            max_unavailable=max_unavailable,
            min_on_demand=min_on_demand,
        )
        self._settings = self._settings.changed(serving=serving)
        return self

    def autoscale(
        self,
        *,
        min_scale: int | None = 0,
        max_scale: int | None = None,
        initial_scale: int | None = None,
        metric: Literal["concurrency", "rps", "cpu", "memory", "reported"] | None = None,
        target: float | Mapping[str, float] | None = None,
        target_utilization: float | None = None,
        window: Duration = "60s",
        scale_down_delay: Duration = "1m",
        scale_to_zero_pod_retention_period: Duration = "10m",
        concurrency: int | None = None,
        progress_deadline: Duration | None = None,
        autoscaler_class: str | None = None,
    ) -> Self:
        """Follow the load. `target` is per replica, or per GPU of each type; `target_utilization` is in %."""
        if autoscaler_class is not None:
            check_choice(autoscaler_class, "autoscaler_class", _METRICS_BY_CLASS)
            metrics: Any = _METRICS_BY_CLASS[autoscaler_class]
            check_choice(metric := metric or metrics[0], f"with {autoscaler_class}, metric", metrics)
        retention = values.seconds(scale_to_zero_pod_retention_period, "scale_to_zero_pod_retention_period")
        scaling = Autoscaling(
            min_scale=0 if min_scale is None else min_scale,
            max_scale=None if max_scale == 0 else max_scale,  # as in Knative, 0 sets no limit
            initial_scale=initial_scale,
            metric=metric or "concurrency",
            target=dict(target) if isinstance(target, Mapping) else target,
            target_utilization=100.0 if target_utilization is None else target_utilization,
            window=values.seconds(window, "window"),
            scale_down_delay=values.seconds(scale_down_delay, "scale_down_delay"),
            scale_to_zero_retention=retention,
        )
        self._settings = self._settings.changed(
            autoscaling=scaling,
            concurrency=None if concurrency == 0 else concurrency,
            progress_deadline=_optional_seconds(progress_deadline, "progress_deadline"),
        )
        return self

    def distribute(
        self,
        distribution_type: str | None = "spmd",
        workers: int | None = None,
        quorum_timeout: Duration | None = None,
        quorum_workers: int | None = None,
        monitor_members: bool | None = None,
        *,
        num_proc: int | Literal["auto"] | None = None,
        port: int | None = None,
        restart_procs: bool = False,
        max_threads_per_proc: int | None = None,
    ) -> Self:
        """Run each call on `workers` pods of `num_proc` processes: by default, one for each GPU."""
        kind: Any = values.text(distribution_type or "spmd", "distribution_type").lower()
        check_choice(kind := "tensorflow" if kind == "tf" else kind, "distribution_type", _GANGS)
        gang = Distribution(
            kind,
            workers=self._settings.options.get("replicas", 1) if workers is None else workers,
            num_proc=1 if num_proc is None or num_proc == "auto" else num_proc,
            port=port,
            quorum_workers=quorum_workers,
            quorum_timeout=_optional_seconds(quorum_timeout, "quorum_timeout"),
            monitor_members=kind != "ray"
            if monitor_members is None
            else values.flag(monitor_members, "monitor_members"),
            restart_procs=values.flag(restart_procs, "restart_procs"),
        )
        per_gpu = num_proc in (None, "auto") and kind != "ray"
        self._settings = self._settings.changed(
            distribution=gang, per_gpu=per_gpu, concurrency=max_threads_per_proc
        )
        return self

    def _check_kubeconfig(self) -> None:
        """Lookups, secrets and volumes follow the settings, so a service must not go to another cluster."""
        if not (path := self.kubeconfig_path):
            return
        used = map(os.path.realpath, kubeconfig_files(config.kubeconfig))
        require(
            config.backend == "kubernetes" and os.path.realpath(os.path.expanduser(path)) in used,
            f"kubeconfig_path={path!r} is not the cluster that the settings name. "
            f"Set kt.config.kubeconfig = {path!r} and kt.config.backend = 'kubernetes', or run `kt connect`",
        )

    def _spec(self, code: Code) -> ServiceSpec:
        """What a deploy would ask for, with no word to the gateway. Reads the files that the image copies."""
        spec = self._settings.spec(code, (self.image or Image())._package()[0])
        check_spec(spec)
        return spec

    async def _prepare(self, client: Client, namespace: str | None, code: Code) -> tuple[ServiceSpec, Blobs]:
        """Create the secrets and volumes, and give the spec with the image's blobs."""
        settings, image = self._settings, self.image or Image()
        packaged, blobs = await asyncio.to_thread(image._package) if image._steps else image._package()
        check_spec(spec := settings.spec(code, packaged))
        target = namespace or client.namespace
        parts: list[Secret | Volume] = [*self.secrets, *settings.volumes]
        for part in parts:
            require(
                part.namespace in (None, target),
                f"{part!r} is in the namespace {part.namespace!r}, not {target!r}",
            )
        secrets = tuple([await secret._provide(client, namespace) for secret in self.secrets])
        volumes = tuple([await volume._provide(client, namespace) for volume in settings.volumes])
        return replace(spec, pod=replace(spec.pod, secrets=secrets, volumes=volumes)), blobs

    def _bound(self, client: Client | None, namespace: str | None, service_name: str) -> Self:
        """The copy that a handle keeps. This one remembers the last service that it was given to."""
        self._deployment = Deployment(client, namespace, service_name)
        bound = copy.copy(self)
        bound._settings = replace(self._settings, options=self._settings.options | {"namespace": namespace})
        return bound

    @classmethod
    def _from_spec(cls, spec: ServiceSpec, namespace: str | None) -> Self:
        compute = cls.__new__(cls)
        compute._settings = Settings.from_spec(spec, namespace)
        return compute


def _optional_seconds(value: Duration | None, what: str) -> float | None:
    return None if value is None else values.seconds(value, what)

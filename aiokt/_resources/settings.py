"""All that a Compute was told, as one immutable value, and its translation to a spec and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from aiokt._config import config
from aiokt._resources import values
from aiokt._resources.image import Image
from aiokt._resources.logging_config import parse_logging_config
from aiokt._resources.secret import Secret
from aiokt._resources.volume import Volume
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.rules import check_name, require
from aiokt.wire.schema.spec import (
    Autoscaling,
    Code,
    Distribution,
    ImageSpec,
    Mount,
    PodSpec,
    ServiceSpec,
    Serving,
    Target,
)

_NO_CODE = Code(Target("fn", ""))
_ALWAYS_ALLOWED = ("msgpack", "json")


def _image(value: object, what: str) -> Image:
    require(isinstance(value, Image | str), f"{what} must be a kt.Image, not {type(value).__name__}")
    return value if isinstance(value, Image) else Image(image_id=str(value))


def _namespace(value: object, what: str) -> object:
    check_name(value, what)
    return value


def _duration(value: object, what: str) -> object:
    values.seconds(value, what)
    return value


def _gpu_type(value: object, what: str) -> str | list[str]:
    return value if isinstance(value, str) else values.texts(value, what)


def _secrets(value: object, what: str) -> list[Secret]:
    return [Secret._coerce(item) for item in values.listed(value)]


def _volumes(value: object, what: str) -> list[Volume]:
    return [Volume._coerce(item) for item in values.listed(value)]


def _mounts(value: object, what: str) -> dict[str, str]:
    given = values.mapping(value, what)
    return {path: values.text(source, f"{what}[{path!r}]") for path, source in given.items()}


def _source(given: str) -> str:
    """Outer slashes do not matter, but `s3://` alone must not become a key."""
    return given if given.endswith("://") else given.strip("/")


_PLAIN_TEXT = (
    "priority_class_name",
    "queue",
    "scheduler_name",
    "service_account_name",
    "image_pull_policy",
    "working_dir",
)
# These have the same name and form in a PodSpec.
_POD_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "cpus": values.cores,
    "gpu_anti_affinity": values.flag,
    "spot": values.flag,
    "service_template": values.mapping,
    **dict.fromkeys(("memory", "disk_size", "gpu_memory", "shared_memory_limit"), values.size),
    **dict.fromkeys(("labels", "annotations", "node_selector"), values.scalars),
    **dict.fromkeys(_PLAIN_TEXT, values.text),
}
PARSERS: dict[str, Callable[[object, str], Any]] = _POD_PARSERS | {
    "gpus": values.gpus,
    "gpu_type": _gpu_type,
    "queue_name": values.text,
    "tolerations": values.mappings,
    "env_vars": values.scalars,
    "image": _image,
    "secrets": _secrets,
    "volumes": _volumes,
    "mounts": _mounts,
    "namespace": _namespace,
    "kubeconfig_path": values.text,
    "freeze": values.flag,
    "logging_config": parse_logging_config,
    "inactivity_ttl": _duration,
    "launch_timeout": values.seconds,
    "allowed_serialization": values.texts,
    "replicas": lambda value, what: value,
}


@dataclass(frozen=True)
class Settings:
    options: dict[str, Any] = field(default_factory=dict)  # only those that were given
    serving: Serving = field(default_factory=Serving)
    autoscaling: Autoscaling | None = None
    distribution: Distribution | None = None
    per_gpu: bool = False  # the gang has one process for each GPU
    concurrency: int | None = None  # given to `autoscale` or `distribute`
    progress_deadline: float | None = None

    def changed(self, options: dict[str, Any] | None = None, **parts: Any) -> "Settings":
        """A copy with these changes, or a ValueError. An option of None returns to its default."""
        merged = dict(self.options)
        for name, value in (options or {}).items():
            merged.pop(name, None)
            if value is not None:
                merged[name] = PARSERS[name](value, name)
        settings = replace(self, options=merged, **parts)
        check_spec(settings.spec())
        return settings

    @property
    def gpus(self) -> float | None:
        implied = 1 if self.options.get("gpu_type") or "gpu_memory" in self.options else None
        return self.options.get("gpus", implied)

    @property
    def volumes(self) -> list[Volume]:
        return self.options["volumes"] if "volumes" in self.options else _volumes(config.volumes, "volumes")

    def spec(self, code: Code = _NO_CODE, image: ImageSpec | None = None) -> ServiceSpec:
        """Secrets and volumes are as this process knows them; the gateway has the last word."""
        get, gang, scaling = self.options.get, self.distribution, self.autoscaling
        pod, replicas = self._pod(image), get("replicas")
        if gang:
            require(
                replicas in (None, gang.workers), f"replicas={replicas} contradicts workers={gang.workers}"
            )
            replicas = gang.workers
            gang = replace(gang, num_proc=max(pod.gpus, 1)) if self.per_gpu else gang
        elif scaling and replicas is not None:
            initial = scaling.initial_scale
            require(initial in (None, replicas), f"replicas={replicas} contradicts initial_scale={initial}")
            scaling = replace(scaling, initial_scale=replicas)
        serving = self.serving
        if self.concurrency is not None:
            agree = serving.concurrency in (None, self.concurrency)
            require(agree, f"concurrency was given as both {serving.concurrency} and {self.concurrency}")
            serving = replace(serving, concurrency=self.concurrency)
        timeouts = [limit for limit in (get("launch_timeout"), self.progress_deadline) if limit is not None]
        ttl = get("inactivity_ttl")
        return ServiceSpec(
            code,
            pod,
            1 if replicas is None else replicas,
            serving,
            scaling,
            gang,
            allowed_serialization=tuple(dict.fromkeys([*_ALWAYS_ALLOWED, *get("allowed_serialization", ())])),
            launch_timeout=min(timeouts) if timeouts else config.launch_timeout,
            inactivity_ttl=None if ttl is None else values.seconds(ttl, "inactivity_ttl"),
            mounts=tuple(
                Mount(path.removeprefix("./").rstrip("/") or path, _source(source))
                for path, source in sorted(get("mounts", {}).items())
            ),
        )

    def _pod(self, image: ImageSpec | None) -> PodSpec:
        get, gpus = self.options.get, self.gpus or 0
        pod = PodSpec(
            **{name: self.options[name] for name in _POD_PARSERS.keys() & self.options.keys()},
            gpus=math.ceil(gpus),
            gpu_fraction=gpus if 0 < gpus < 1 else None,
            gpu_types=tuple(dict.fromkeys(values.texts(get("gpu_type", ()), "gpu_type"))),
            tolerations=tuple(get("tolerations", ())),
            env=get("env_vars", {}),
            image=image or (get("image") or Image())._outline(),
            secrets=tuple(secret._reference() for secret in get("secrets", ())),
            volumes=tuple(volume._reference() for volume in self.volumes),
        )
        if (queue := get("queue_name")) is not None:  # kubetorch's name, which is for Kueue
            require(pod.queue in (None, queue), f"queue={pod.queue!r} contradicts queue_name={queue!r}")
            pod = replace(pod, queue=queue, scheduler_name=pod.scheduler_name or "default-scheduler")
        if len(pod.gpu_types) == 1 and ":" in pod.gpu_types[0]:  # "label: value" names the node's label too
            key, _, value = pod.gpu_types[0].partition(":")
            return replace(pod, gpu_types=(), node_selector=pod.node_selector | {key.strip(): value.strip()})
        return pod

    @classmethod
    def from_spec(cls, spec: ServiceSpec, namespace: str | None) -> "Settings":
        pod = spec.pod
        options = {
            each.name: getattr(pod, each.name) for each in fields(pod) if each.name in _POD_PARSERS
        } | {
            "gpus": pod.gpu_fraction or pod.gpus,
            "gpu_type": pod.gpu_types[0] if len(pod.gpu_types) == 1 else list(pod.gpu_types),
            "tolerations": list(pod.tolerations),
            "env_vars": pod.env,
            "image": Image._from_spec(pod.image),
            "secrets": [Secret._named(each.name, namespace, each.mount_path) for each in pod.secrets],
            "mounts": {mount.path: mount.source for mount in spec.mounts},
            "namespace": namespace,
            "inactivity_ttl": spec.inactivity_ttl,
            "launch_timeout": spec.launch_timeout,
            "allowed_serialization": list(spec.allowed_serialization),
        }
        given = {name: value for name, value in options.items() if value}
        given["volumes"] = [Volume._named(each.name, namespace, each.mount_path) for each in pod.volumes]
        if not spec.autoscaling and not spec.distribution:
            given["replicas"] = spec.replicas
        return cls(given, spec.serving, spec.autoscaling, spec.distribution)

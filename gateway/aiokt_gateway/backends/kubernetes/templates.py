"""The manifests of a group: a Deployment, or for a gang a StatefulSet and its headless Service."""

import json
import math
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.schema.loading import POD_PORT
from aiokt.wire.schema.quantities import parse_quantity
from aiokt.wire.schema.spec import PodSpec
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes import container_command, gpus, queues
from aiokt_gateway.backends.kubernetes.nodes import Labels
from aiokt_gateway.backends.kubernetes.objects import Json, metadata, pruned
from aiokt_gateway.backends.kubernetes.overrides import at, overridden
from aiokt_gateway.backends.kubernetes.placement import placement

GPU_TYPES_ANNOTATION = "aiokt.dev/gpu-types"
CREDENTIAL_KEY = "credential"
TRUST_KEY = "ca.crt"
TRUST_FILE = f"/var/run/aiokt-trust/{TRUST_KEY}"
HOME = "/home/aiokt"
SCRATCH = "/aiokt"
USER = 1000
EXIT_SECONDS = 15  # for a pod to stop its workers, after the drain

_INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_LINKED_SECRETS = "/var/run/aiokt-secrets"


@dataclass(frozen=True)
class TemplateContext:
    """What a manifest depends on besides its group."""

    gateway: str  # host and port
    defaults: NamespaceDefaults = field(default_factory=NamespaceDefaults)
    owners: Sequence[Json] = ()
    nodes: Sequence[Labels] = ()
    secret_variables: Collection[str] = ()  # the names of those that its Secrets give


def resource_of(group: Group) -> str:
    return "statefulsets" if group.spec.distribution else "deployments"


def workload(group: Group, size: int, site: TemplateContext, name: str | None = None) -> Json:
    """`name` is the group's own, but for the on-demand part of a spot service."""
    pod = group.spec.pod
    if reserved := [key for key in (*pod.labels, *pod.annotations) if key.startswith("aiokt.dev/")]:
        raise ValueError(
            f"{reserved[0]} is reserved: labels and annotations under aiokt.dev/ are aiokt's own"
        )
    meta: Json = metadata_of(group, site) | {"name": name or group.name}
    on_spot, selector = pod.spot and meta["name"] == group.name, _selector(group)
    if pod.spot:
        selector[cluster.CAPACITY_LABEL] = "spot" if on_spot else "on-demand"
    meta["labels"] |= queues.labels(pod, site.defaults) | pod.labels | selector
    pod_spec = _pod_spec(group, site) | placement(group, site.nodes, on_spot=on_spot)
    annotations = _pod_annotations(pod, pod_spec) | pod.annotations
    template = {"metadata": {"labels": meta["labels"], "annotations": annotations}, "spec": pod_spec}
    spec = {"replicas": size, "selector": {"matchLabels": selector}, "template": template}
    if group.spec.distribution:
        spec |= {
            "serviceName": group.name,
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},
        }
    manifest = {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet" if group.spec.distribution else "Deployment",
        "metadata": meta | pruned(annotations=pod.annotations),
        "spec": spec,
    }
    return overridden(manifest, pod.service_template)


def headless_service(group: Group, site: TemplateContext) -> Json:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _selector(group)}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata_of(group, site), "spec": spec}


def in_pod(pod: PodSpec, path: str) -> str:
    """The absolute form of a mount path, which may start with "~/"."""
    if path == "~" or path.startswith("~/"):
        path = pod.env.get("HOME", HOME) + path[1:]
    return posixpath.normpath(path)


def shares_gpu(pod: PodSpec) -> bool:
    return pod.gpu_fraction is not None or pod.gpu_memory is not None


def whole_gpus(pod: PodSpec, defaults: NamespaceDefaults) -> int:
    """A scheduler that shares GPUs goes by annotations alone. Kubernetes' own gives only whole ones."""
    if not shares_gpu(pod):
        return pod.gpus
    return 0 if queues.can_share_gpus(pod, defaults) else max(pod.gpus, 1)


def _selector(group: Group) -> dict[str, str]:
    return {cluster.GROUP_LABEL: group.name}


def metadata_of(group: Group, site: TemplateContext) -> Json:
    meta = metadata(group.name, cluster.REPLICA_KIND, group.service.name)
    meta["labels"] |= _selector(group)
    return meta | pruned(ownerReferences=list(site.owners))


def _pod_annotations(pod: PodSpec, pod_spec: Json) -> dict[str, str]:
    scratch = ",".join(volume["name"] for volume in pod_spec["volumes"] if "emptyDir" in volume)
    annotations = {
        "kubectl.kubernetes.io/default-container": cluster.CONTAINER_NAME,
        "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": scratch,
    }
    if pod.gpu_types:
        annotations[GPU_TYPES_ANNOTATION] = "\n".join(pod.gpu_types)
    if pod.gpu_fraction is not None:
        annotations["gpu-fraction"] = str(pod.gpu_fraction)
    if pod.gpu_memory is not None:
        annotations["gpu-memory"] = str(math.ceil(parse_quantity(pod.gpu_memory) / 2**20))
    return annotations


def _pod_spec(group: Group, site: TemplateContext) -> Json:
    pod = group.spec.pod
    security = _pod_security(pod, site.defaults)
    mounts = _mounts(group, _secret_mode(pod, security))
    container = _container(group, site, root=security.get("runAsUser") == 0)
    container["volumeMounts"] = [{"name": name, "mountPath": place} for name, place, _ in mounts]
    return pruned(
        containers=[container],
        volumes=[{"name": name, **source} for name, _, source in mounts],
        securityContext=security,
        # The sandbox's process becomes PID 1. It reaps orphans, and no SIGTERM is lost while Python starts.
        shareProcessNamespace=not at(pod.service_template, "spec", "template", "spec", "hostPID"),
        terminationGracePeriodSeconds=math.ceil(group.spec.serving.drain_timeout) + EXIT_SECONDS,
        enableServiceLinks=False,
        automountServiceAccountToken=pod.service_account_name is not None,
        serviceAccountName=pod.service_account_name,
        imagePullSecrets=[{"name": name} for name in site.defaults.pull_secrets],
        priorityClassName=pod.priority_class_name,
        schedulerName=queues.scheduler_of(pod, site.defaults),
    )


def _pod_security(pod: PodSpec, defaults: NamespaceDefaults) -> Json:
    identity = defaults.security_context
    if identity is None:
        identity = {"runAsUser": USER, "runAsGroup": USER, "fsGroup": USER}
    asked = at(pod.service_template, "spec", "template", "spec", "securityContext", "runAsUser")
    user = identity.get("runAsUser") if asked is None else asked
    return {
        "runAsNonRoot": user != 0,
        "seccompProfile": {"type": "RuntimeDefault"},
        "fsGroupChangePolicy": "OnRootMismatch",
        **identity,
        **pruned(runAsUser=user),
    }


def _container(group: Group, site: TemplateContext, *, root: bool) -> Json:
    pod = group.spec.pod
    limits = pruned(
        **{"memory": pod.memory, "ephemeral-storage": pod.disk_size},
        **{gpus.RESOURCE: str(count) if (count := whole_gpus(pod, site.defaults)) else None},
    )
    return pruned(
        name=cluster.CONTAINER_NAME,
        image=pod.image.image_id or f"python:{pod.image.python or '3.11'}-slim",
        imagePullPolicy=pod.image_pull_policy,
        command=[_literal(word) for word in container_command.command(pod.image)],
        workingDir=in_pod(pod, pod.working_dir) if pod.working_dir else None,
        env=_environment(group, site),
        envFrom=[{"secretRef": {"name": ref.name}} for ref in pod.secrets if ref.mount_path is None],
        ports=[{"name": "aiokt", "containerPort": POD_PORT}],
        # No CPU limit: it would only slow a pod down while its node has time to spare.
        resources=pruned(requests=limits | pruned(cpu=pod.cpus), limits=limits),
        # Root keeps the usual capabilities, which a package manager needs.
        securityContext=pruned(
            allowPrivilegeEscalation=False, capabilities=None if root else {"drop": ["ALL"]}
        ),
        startupProbe=_probe("/health", period=1, failures=3600),  # It may have to wait for the gateway.
        readinessProbe=_probe("/ready", period=2, failures=2),
        livenessProbe=_probe("/health", period=10, failures=6),
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _probe(path: str, *, period: int, failures: int) -> Json:
    request = {"path": path, "port": POD_PORT}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _environment(group: Group, site: TemplateContext) -> list[Json]:
    pod = group.spec.pod
    links = {
        f"{_LINKED_SECRETS}/{ref.name}": in_pod(pod, ref.mount_path)
        for ref in pod.secrets
        if ref.mount_path and _is_linked(ref.mount_path)
    }
    boot = {"gateway": site.gateway, "trust": TRUST_FILE, "scratch": SCRATCH, "links": links}
    values = {
        "HOME": HOME,
        # The image has no name for the user, and getpass.getuser() would raise.
        **({} if "USER" in site.secret_variables else {"USER": "aiokt"}),
        **pod.env,
        "KT_SERVICE_NAME": group.service.name,
        "AIOKT_POD_BOOT": json.dumps(boot),
    }
    credential = {"name": cluster.CREDENTIAL_PREFIX + group.service.name, "key": CREDENTIAL_KEY}
    sources = {
        "POD_NAME": {"fieldRef": {"fieldPath": "metadata.name"}},
        "POD_NAMESPACE": {"fieldRef": {"fieldPath": "metadata.namespace"}},
        "POD_IP": {"fieldRef": {"fieldPath": "status.podIP"}},
        "AIOKT_POD_CREDENTIAL": {"secretKeyRef": credential},
    }
    return [
        *({"name": name, "value": _literal(value)} for name, value in values.items() if name not in sources),
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
        *_package_index(pod, site),
    ]


def _package_index(pod: PodSpec, site: TemplateContext) -> list[Json]:
    """The service's own, for either installer, comes before the namespace's. `env` would hide a Secret's."""
    if site.defaults.package_index is None:
        return []
    given = [name for name in _INDEX_VARIABLES if name in pod.env or name in site.secret_variables]
    value = f"$({given[0]})" if given else _literal(site.defaults.package_index)
    return [{"name": name, "value": value} for name in _INDEX_VARIABLES[:2] if name not in given]


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")


def _is_linked(mount_path: str) -> bool:
    """A mount at ~/.cache/huggingface would make all of it read-only, so the boot script links the files."""
    return mount_path.startswith("~")


def _secret_mode(pod: PodSpec, security: Json) -> int:
    """The files are root's, and only an fsGroup lets another user read what is private."""
    asked = at(pod.service_template, "spec", "template", "spec", "securityContext")
    final = security | asked if isinstance(asked, dict) else security
    return 0o400 if final.get("fsGroup") is not None or final.get("runAsUser") == 0 else 0o444


def _mounts(group: Group, secret_mode: int) -> list[tuple[str, str, Json]]:
    """Each volume's name, its place and its source."""
    pod = group.spec.pod
    trust = {
        "secretName": cluster.CREDENTIAL_PREFIX + group.service.name,
        "items": [{"key": TRUST_KEY, "path": TRUST_KEY}],
        "optional": True,
    }
    mounts: list[tuple[str, str, Json]] = [
        ("aiokt", SCRATCH, {"emptyDir": {}}),
        ("aiokt-home", HOME, {"emptyDir": {}}),
        ("aiokt-trust", posixpath.dirname(TRUST_FILE), {"secret": trust}),
        ("aiokt-shm", "/dev/shm", {"emptyDir": pruned(medium="Memory", sizeLimit=pod.shared_memory_limit)}),
    ]
    for number, ref in enumerate(pod.secrets):
        if ref.mount_path:
            place = f"{_LINKED_SECRETS}/{ref.name}" if _is_linked(ref.mount_path) else ref.mount_path
            mounts.append(
                (f"secret-{number}", place, {"secret": {"secretName": ref.name, "defaultMode": secret_mode}})
            )
    for number, volume in enumerate(pod.volumes):
        claim = {"persistentVolumeClaim": {"claimName": volume.name}}
        mounts.append((f"volume-{number}", in_pod(pod, volume.mount_path), claim))
    return mounts

"""What a deployer may not ask of a pod, since it would reach beyond their namespace's services.

The final manifest is searched by field name at every depth, so no kind of container is overlooked.
"""

from collections.abc import Callable, Iterator
from typing import Any

from aiokt.wire.errors import AuthError
from aiokt.wire.schema.cluster import CREDENTIAL_PREFIX, RESERVED_PREFIXES, NamespaceDefaults
from aiokt_gateway.backends.kubernetes.objects import Json
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.service_key import ServiceKey

# These follow the `baseline` Pod Security level, and `restricted` for volumes.
_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_VOLUME_FIELDS = (
    *("name", "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image"),
    *("persistentVolumeClaim", "projected", "secret"),
)
_REACHES_HOST: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("hostNetwork", "hostPID", "hostIPC", "hostPort", "hostProcess", "privileged"), bool),
    **dict.fromkeys(("httpGet", "tcpSocket"), lambda probe: at(probe, "host")),
    **dict.fromkeys(
        ("seccompProfile", "appArmorProfile"), lambda profile: at(profile, "type") == "Unconfined"
    ),
    "capabilities": lambda value: any(name not in _CAPABILITIES for name in _listed(at(value, "add"))),
    "procMount": lambda value: value != "Default",
    "seLinuxOptions": lambda value: any(at(value, key) for key in ("type", "user", "role")),
    "sysctls": bool,
}
_FREE_FORM = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes")


def enforce(manifest: Json, service: ServiceKey, defaults: NamespaceDefaults) -> None:
    pod = manifest["spec"]["template"]["spec"]
    problems = [*_identities(pod, defaults)]
    if not defaults.allow_host_access:
        reaching = _host_access(manifest["spec"]["template"], defaults)
        problems += [f"{place} gives access to the node, and allow_host_access is off" for place in reaching]
    problems += [
        f"the Secret {name!r} is aiokt's own"
        for name in secrets_named(pod)
        if name.startswith(RESERVED_PREFIXES) and name != CREDENTIAL_PREFIX + service.name
    ]
    if problems:
        raise AuthError(
            f"The namespace {service.namespace!r} does not allow this pod: {'; '.join(problems)}. "
            "An administrator sets what a namespace allows with `kt install`.",
            status_code=403,
        )


def secrets_named(pod: Json) -> list[str]:
    """Every Secret that a pod refers to, in any way."""
    names = [
        item if isinstance(item, str) else at(item, "name")
        for _, key, value in _fields(pod, "spec")
        if "secret" in key.lower()
        for item in _listed(value)
    ]
    return sorted({name for name in names if isinstance(name, str) and name})


def _identities(pod: Json, defaults: NamespaceDefaults) -> Iterator[str]:
    accounts = [pod[key] for key in ("serviceAccountName", "serviceAccount") if pod.get(key)]
    projected = any(key == "serviceAccountToken" for _, key, _ in _fields(pod, "spec"))
    if not accounts and (projected or pod.get("automountServiceAccountToken") is not False):
        accounts = ["default"]
    for account in accounts:
        if account not in defaults.service_accounts:
            yield f"the service account {account!r} is not among its service_accounts"


def _host_access(template: Json, defaults: NamespaceDefaults) -> Iterator[str]:
    granted = {
        f"spec.securityContext.{key}": value for key, value in (defaults.security_context or {}).items()
    }
    for place, key, value in _fields(template["spec"], "spec"):
        if key in _REACHES_HOST and _REACHES_HOST[key](value) and granted.get(place) != value:
            yield place
    for number, volume in enumerate(_listed(template["spec"].get("volumes"))):
        if isinstance(volume, dict):
            yield from (f"spec.volumes[{number}].{key}" for key in volume if key not in _VOLUME_FIELDS)
    annotations = at(template, "metadata", "annotations")
    for key, value in annotations.items() if isinstance(annotations, dict) else ():
        if key.startswith("container.apparmor.security.beta.kubernetes.io/") and value == "unconfined":
            yield f"the annotation {key}"


def _fields(value: Any, place: str) -> Iterator[tuple[str, str, Any]]:
    """The place, name and value of every field under `value`."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            yield from _fields(item, f"{place}[{number}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _FREE_FORM:
                yield f"{place}.{key}", str(key), item
                yield from _fields(item, f"{place}.{key}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

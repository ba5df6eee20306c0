"""Finding out, before anything is made, whether the cluster would take a group's pods."""

import asyncio
from collections.abc import Awaitable

from aiokt.wire.errors import AuthError, ResourceNotAvailableError, SecretNotFound, VolumeNotFound
from aiokt.wire.schema.cluster import CREDENTIAL_PREFIX
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes import policy, templates
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, path
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.backends.kubernetes.secrets import is_off_limits
from aiokt_gateway.backends.pace import pace


async def check_references(api: KubernetesApi, group: Group, manifest: Json) -> set[str]:
    """Gives the names of the variables that the pod has from its Secrets."""
    namespace, pod = group.service.namespace, group.spec.pod
    needed, variables = {ref.name: ref for ref in pod.secrets}, set[str]()

    async def check_secret(name: str) -> None:
        found = await api.get(path("secrets", namespace, name))
        if found is None and name in needed:
            raise SecretNotFound(f"No secret {name!r} in the namespace {namespace!r}; see `kt secrets list`")
        if found and is_off_limits(found):
            raise AuthError(
                f"The Secret {name!r} holds a credential that services may not use", status_code=403
            )
        if found and name in needed and needed[name].mount_path is None:
            variables.update(found.get("data") or ())

    async def check_volume(name: str) -> None:
        found = await api.get(path("persistentvolumeclaims", namespace, name))
        if found is None or "deletionTimestamp" in found["metadata"]:
            raise VolumeNotFound(f"No volume {name!r} in the namespace {namespace!r}; see `kt volumes list`")

    names = policy.secrets_named(manifest["spec"]["template"]["spec"])
    await _all(
        *(check_secret(name) for name in names if name != CREDENTIAL_PREFIX + group.service.name),
        *(check_volume(volume.name) for volume in pod.volumes),
    )
    return variables


async def rehearse(api: KubernetesApi, group: Group, manifest: Json, *, replacing: bool) -> list[str]:
    """Dry-run the workload and one of its pods. `replacing` says that pods may leave and free some quota."""
    namespace = group.service.namespace
    warnings = await api.rehearse(path(templates.resource_of(group), namespace), manifest)
    template = manifest["spec"]["template"]
    meta = template["metadata"] | {"name": f"{group.name}-trial"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": template["spec"]}
    try:
        # A StatefulSet's claims become volumes only as it makes each pod.
        if not at(manifest, "spec", "volumeClaimTemplates"):
            warnings = await api.rehearse(path("pods", namespace), pod)
    except ResourceNotAvailableError as error:
        if not replacing:
            raise
        serving = group.spec.serving
        if serving.update != "recreate" and pace(serving, group.spec.replicas or 1)[0] != 0:
            way = 'update="recreate"' if group.spec.distribution else 'max_surge=0 or update="recreate"'
            warnings.append(f"{error}. With {way} in serving(...), old pods leave first.")
    return warnings


async def _all(*checks: Awaitable[None]) -> None:
    """Run them together, and raise the first one's failure as itself."""
    for outcome in await asyncio.gather(*checks, return_exceptions=True):
        if outcome:
            raise outcome

"""Users' secrets, as Secrets of the same name. One made by other means can be used, but not changed."""

from collections.abc import Callable

from aiokt.wire.errors import AuthError, SecretNotFound
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import SecretInfo
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import (
    Json,
    annotation,
    label,
    metadata,
    name_of,
    path,
    pruned,
    secret,
    secret_values,
)

MOUNT_PATH = "aiokt.dev/mount-path"
PROVIDER = "aiokt.dev/provider"


def is_off_limits(item: Json) -> bool:
    """It is ours, or would let a service act as a service account."""
    reserved = name_of(item).startswith(cluster.RESERVED_PREFIXES)
    return reserved or item.get("type") == "kubernetes.io/service-account-token"


def require_ours(item: Json, kind: str) -> None:
    if label(item, cluster.KIND_LABEL) != kind:
        raise AuthError(
            f"The {kind} {name_of(item)!r} was not made by aiokt, which therefore will not change it",
            status_code=403,
        )


class ClusterSecrets:
    def __init__(self, api: KubernetesApi, enrolled: Callable[[str], str]) -> None:
        self._api = api
        self._enrolled = enrolled

    async def put(
        self,
        namespace: str,
        name: str,
        values: dict[str, bytes],
        mount_path: str | None,
        provider: str | None,
    ) -> SecretInfo:
        if name.startswith(cluster.RESERVED_PREFIXES):
            raise ValueError(f"The name {name!r} is reserved for aiokt's own Secrets; choose another")
        notes = pruned(**{MOUNT_PATH: mount_path, PROVIDER: provider})
        wanted = secret(metadata(name, cluster.SECRET_KIND) | {"annotations": notes}, values)
        place = self._path(namespace, name)
        while (found := await self._api.get(place)) is None:
            if created := await self._api.create(self._path(namespace), wanted):
                return _info(created)
        require_ours(found, cluster.SECRET_KIND)
        info = _info(found)
        if (secret_values(found), info.mount_path, info.provider) == (values, mount_path, provider):
            return info
        return _info(await self._api.replace(place, wanted))

    async def get(self, namespace: str, name: str) -> tuple[SecretInfo, dict[str, bytes]]:
        found = await self._api.get(self._path(namespace, name))
        if found is None or is_off_limits(found):
            raise SecretNotFound(f"No secret {name!r} in the namespace {namespace!r}; see `kt secrets list`")
        return _info(found), secret_values(found)

    async def all(self, namespace: str) -> list[SecretInfo]:
        selector = f"{cluster.KIND_LABEL}={cluster.SECRET_KIND}"
        return [_info(item) for item in await self._api.items(self._path(namespace), labelSelector=selector)]

    async def delete(self, namespace: str, name: str) -> None:
        place = self._path(namespace, name)
        if (found := await self._api.get(place)) and not is_off_limits(found):
            require_ours(found, cluster.SECRET_KIND)
            await self._api.delete(place)

    def _path(self, namespace: str, name: str | None = None) -> str:
        return path("secrets", self._enrolled(namespace), name)


def _info(item: Json) -> SecretInfo:
    return SecretInfo(
        name=name_of(item),
        version=item["metadata"]["resourceVersion"],
        keys=tuple(sorted(item.get("data") or ())),
        mount_path=annotation(item, MOUNT_PATH),
        provider=annotation(item, PROVIDER),
    )

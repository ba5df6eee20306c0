"""Users' volumes, as claims of the same name. One made by other means can be mounted, but not deleted."""

from collections.abc import Callable

from aiokt.wire.errors import AuthError, VolumeNotFound
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import VolumeInfo
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, annotation, metadata, name_of, path, pruned
from aiokt_gateway.backends.kubernetes.secrets import MOUNT_PATH, require_ours

# Kubernetes does not say which classes many nodes can mount, but their provisioners' names do.
_SHARED = (
    "nfs",
    "efs.",
    "fsx.",
    "filestore",
    "file.csi.azure",
    "azure-file",
    "cephfs",
    "juicefs",
    "lustre",
    "weka",
)
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"


class ClusterVolumes:
    def __init__(self, api: KubernetesApi, enrolled: Callable[[str], str]) -> None:
        self._api = api
        self._enrolled = enrolled

    async def create(self, namespace: str, volume: VolumeInfo) -> VolumeInfo:
        found = await self._api.get(self._path(namespace, volume.name))
        if found and "deletionTimestamp" in found["metadata"]:
            raise ValueError(f"The volume {volume.name!r} is being deleted, and goes once no pod uses it")
        found = found or await self._api.create(self._path(namespace), await self._claim(volume))
        return _info(found) if found else await self.get(namespace, volume.name)

    async def get(self, namespace: str, name: str) -> VolumeInfo:
        found = await self._api.get(self._path(namespace, name))
        if found is None or "deletionTimestamp" in found["metadata"]:
            raise VolumeNotFound(f"No volume {name!r} in the namespace {namespace!r}; see `kt volumes list`")
        return _info(found)

    async def all(self, namespace: str) -> list[VolumeInfo]:
        selector = f"{cluster.KIND_LABEL}={cluster.VOLUME_KIND}"
        claims = await self._api.items(self._path(namespace), labelSelector=selector)
        return [_info(claim) for claim in claims if "deletionTimestamp" not in claim["metadata"]]

    async def delete(self, namespace: str, name: str) -> None:
        if claim := await self._api.get(self._path(namespace, name)):
            require_ours(claim, cluster.VOLUME_KIND)
            await self._api.delete(self._path(namespace, name))

    async def _claim(self, volume: VolumeInfo) -> Json:
        provisioner = await self._provisioner(volume.storage_class)
        widest = "ReadWriteMany" if any(word in provisioner for word in _SHARED) else "ReadWriteOnce"
        return {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": metadata(volume.name, cluster.VOLUME_KIND)
            | {"annotations": {MOUNT_PATH: volume.mount_path}},
            "spec": pruned(
                accessModes=[volume.access_mode or widest],
                storageClassName=volume.storage_class,
                resources={"requests": {"storage": volume.size}},
            ),
        }

    async def _provisioner(self, storage_class: str | None) -> str:
        try:
            classes = await self._api.items(path("storageclasses"))
        except AuthError:  # The right to read them is optional.
            return ""
        for item in classes:
            if name_of(item) == storage_class or (
                not storage_class and annotation(item, _DEFAULT_CLASS) == "true"
            ):
                return str(item["provisioner"])
        return ""

    def _path(self, namespace: str, name: str | None = None) -> str:
        return path("persistentvolumeclaims", self._enrolled(namespace), name)


def _info(claim: Json) -> VolumeInfo:
    spec = claim["spec"]
    return VolumeInfo(
        name=name_of(claim),
        size=spec["resources"]["requests"]["storage"],
        mount_path=annotation(claim, MOUNT_PATH) or f"/ktfs/{name_of(claim)}",
        access_mode=spec["accessModes"][0],
        storage_class=spec.get("storageClassName"),
    )

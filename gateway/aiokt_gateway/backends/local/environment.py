"""What stands in, on this machine, for the parts of a pod's spec that Kubernetes would provide."""

import asyncio
import json
import os
import tempfile
from pathlib import Path

from aiokt.wire.schema.spec import PodSpec
from aiokt.wire.storage.removal import remove_tree
from aiokt_gateway.backends.local.stores import LocalSecrets, LocalVolumes, inside

# Requests for CPU and memory go unmentioned: nearly every service has them, and a machine simply shares.
_CLUSTER_ONLY = (
    "disk_size",
    "gpu_fraction",
    "gpu_memory",
    "node_selector",
    "tolerations",
    "priority_class_name",
    "spot",
    "queue",
    "scheduler_name",
    "service_account_name",
    "image_pull_policy",
    "shared_memory_limit",
    "service_template",
)


def warnings_for(pod: PodSpec) -> list[str]:
    unused = ["image_id"] * bool(pod.image.image_id) + [name for name in _CLUSTER_ONLY if getattr(pod, name)]
    return [f"The local backend runs plain processes, so it cannot apply: {', '.join(unused)}"] * bool(unused)


class Provisions:
    def __init__(self, secrets: LocalSecrets, volumes: LocalVolumes) -> None:
        self._secrets = secrets
        self._volumes = volumes

    async def variables(self, namespace: str, pod: PodSpec) -> dict[str, str]:
        """Raises if a secret or a volume is missing."""
        variables: dict[str, str] = {}
        for secret in pod.secrets:
            _, values = await self._secrets.get(namespace, secret.name)
            if secret.mount_path is None:
                variables |= {key: _as_text(secret.name, key, value) for key, value in values.items()}
        for volume in pod.volumes:
            await self._volumes.get(namespace, volume.name)
        paths = {volume.name: str(self._volumes.path(namespace, volume.name)) for volume in pod.volumes}
        return {**variables, **pod.env, "AIOKT_VOLUMES": json.dumps(paths)}

    async def secret_files(self, namespace: str, pod: PodSpec, directory: Path) -> dict[str, str]:
        """Lay the file secrets out under `directory`: their mount paths may be the user's real files."""
        places = {}
        for secret in pod.secrets:
            if secret.mount_path is not None:
                info, values = await self._secrets.get(namespace, secret.name)
                place = inside(directory, f"{secret.name[:200]}-{info.version}")
                await asyncio.to_thread(_lay_out, values, place)
                places[secret.name] = str(place)
        return {"AIOKT_SECRET_FILES": json.dumps(places)} if places else {}


def _as_text(secret: str, key: str, value: bytes) -> str:
    text = value.decode(errors="replace")
    if "\0" in text or text.encode() != value:
        raise ValueError(f"{key} of secret {secret!r} is not text, so it cannot be a variable; mount it")
    return text


def _lay_out(values: dict[str, bytes], place: Path) -> None:
    if place.exists():
        return
    place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=place.parent))
    try:
        for key, value in values.items():
            (draft / key).write_bytes(value)
            (draft / key).chmod(0o400)
        os.rename(draft, place)
        place.chmod(0o500)
    except OSError:
        remove_tree(draft)
        if not place.exists():  # else another load of this pod got there first
            raise

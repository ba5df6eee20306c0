"""One namespace's service records, as Secrets that an earlier gateway cannot take back from a later one."""

from aiokt.wire.errors import GatewayUnavailable, LimitExceeded, TransientError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.kubernetes.api import ATTEMPTS, KubernetesApi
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

RECORD_KEY = "record"
LARGEST_RECORD = 2**20 - len(RECORD_KEY)
_EPOCH = "aiokt.dev/epoch"  # an annotation: of the gateway that wrote the record last


async def stored_records(api: KubernetesApi, namespace: str) -> list[Json]:
    selector = f"{cluster.KIND_LABEL}={cluster.RECORD_KIND}"
    found = await api.items(path("secrets", namespace), labelSelector=selector)
    return [item for item in found if name_of(item) == cluster.RECORD_PREFIX + service_in(item)]


def service_in(record: Json) -> str:
    return label(record, cluster.SERVICE_LABEL) or ""


def content_of(record: Json) -> bytes:
    return secret_values(record).get(RECORD_KEY, b"")


def owned_by(record: Json) -> list[Json]:
    return [{"apiVersion": "v1", "kind": "Secret", "name": name_of(record), "uid": record["metadata"]["uid"]}]


class RecordWriter:
    def __init__(self, api: KubernetesApi, namespace: str, epoch: int) -> None:
        self._api = api
        self._namespace = namespace
        self._epoch = epoch
        self._versions: dict[str, str] = {}  # by service: as our last write left it

    async def save(self, service: str, content: bytes) -> Json:
        if len(content) > LARGEST_RECORD:
            raise LimitExceeded(
                f"The record of {service!r} takes {len(content):,} bytes, and Kubernetes stores 1 MiB. "
                "Move large env_vars, annotations or templates into files."
            )
        meta = metadata(cluster.RECORD_PREFIX + service, cluster.RECORD_KIND, service)
        meta["annotations"] = {_EPOCH: str(self._epoch)}
        # A conflict may be harmless: someone has added a label, or a request of ours was repeated.
        for _ in range(ATTEMPTS):
            version = self._versions.pop(service, None) or await self.require_ours(service)
            item = secret(meta | pruned(resourceVersion=version), {RECORD_KEY: content})
            if saved := await self._api.apply_if_unchanged(self._path(service), item):
                self._versions[service] = saved["metadata"]["resourceVersion"]
                return saved
        raise TransientError(f"Something else keeps changing the Secret {meta['name']}")

    async def require_ours(self, service: str) -> str | None:
        """Raises if a later gateway has written the record. Gives its version, if there is one."""
        if (record := await self._api.get(self._path(service))) is None:
            return None
        if (epoch := annotation(record, _EPOCH) or "").isdecimal() and int(epoch) > self._epoch:
            raise GatewayUnavailable(f"a later gateway has taken {service} over, and this one has stood back")
        return str(record["metadata"]["resourceVersion"])

    async def delete(self, service: str) -> None:
        self._versions.pop(service, None)
        await self._api.delete(self._path(service))

    def _path(self, service: str) -> str:
        return path("secrets", self._namespace, cluster.RECORD_PREFIX + service)

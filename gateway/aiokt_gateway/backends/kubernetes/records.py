"""One namespace's service records, as Secrets that an earlier gateway cannot take back from a later one."""

import asyncio

from aiokt.wire.errors import GatewayUnavailable, LimitExceeded, TransientError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import Observer
from aiokt_gateway.backends.kubernetes.api import ATTEMPTS, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import (
    Json,
    annotation,
    label,
    metadata,
    name_of,
    path,
    secret,
    secret_values,
)
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks

RECORD_KEY = "record"
LARGEST_RECORD = 2**20 - len(RECORD_KEY)
_EPOCH = "aiokt.dev/epoch"  # an annotation: of the gateway that wrote the record last
_SELECTOR = f"{cluster.KIND_LABEL}={cluster.RECORD_KIND}"


async def stored_records(api: KubernetesApi, namespace: str) -> list[Json]:
    return list(filter(_is_record, await api.items(path("secrets", namespace), labelSelector=_SELECTOR)))


def _is_record(item: Json) -> bool:
    return name_of(item) == cluster.RECORD_PREFIX + service_in(item)


def service_in(record: Json) -> str:
    return label(record, cluster.SERVICE_LABEL) or ""


def content_of(record: Json) -> bytes:
    return secret_values(record).get(RECORD_KEY, b"")


def owned_by(record: Json) -> list[Json]:
    return [{"apiVersion": "v1", "kind": "Secret", "name": name_of(record), "uid": record["metadata"]["uid"]}]


def _epoch_in(record: Json) -> int:
    return int(epoch) if (epoch := annotation(record, _EPOCH) or "").isdecimal() else 0


def _identity(record: Json) -> Json:
    """With the uid, a write fails if the record is gone. With the version alone it would make it anew."""
    return {field: record["metadata"][field] for field in ("uid", "resourceVersion")}


class RecordMirror(Mirror):
    """The records of other gateways' services too."""

    def __init__(self, api: KubernetesApi, tasks: Tasks, namespace: str, observer: Observer) -> None:
        super().__init__(api, tasks, path("secrets", namespace), self._note, labelSelector=_SELECTOR)
        self.contents: dict[str, bytes] = {}  # by service
        self._namespace = namespace
        self._observer = observer

    async def aclose(self) -> None:
        await super().aclose()
        for service in self.contents:
            self._observer.record_changed(ServiceKey(self._namespace, service), None)

    def _note(self, before: Json | None, after: Json | None) -> None:
        if after and _is_record(after):
            self.contents[service := service_in(after)] = content_of(after)
        elif before and _is_record(before):
            self.contents.pop(service := service_in(before), None)
        else:
            return
        self._observer.record_changed(ServiceKey(self._namespace, service), self.contents.get(service))


class RecordWriter:
    def __init__(self, api: KubernetesApi, namespace: str, observer: Observer) -> None:
        self._api = api
        self._namespace = namespace
        self._observer = observer
        self._written: dict[str, Json] = {}  # by service: its identity, as our last write left it

    async def claim(self, records: list[Json]) -> list[Json]:
        """Stamp them with our epochs, and give those that are still there, as they were at that moment."""
        outcomes = await asyncio.gather(*map(self._claim, records), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, dict)]

    async def _claim(self, record: Json) -> Json | None:
        service = service_in(record)
        epoch = self._observer.epoch_of(ServiceKey(self._namespace, service))
        for _ in range(ATTEMPTS):
            if _epoch_in(record) >= epoch:  # if higher, we can change nothing, and its pods refuse us
                return record
            meta = record["metadata"]
            meta = meta | {"annotations": meta.get("annotations", {}) | {_EPOCH: str(epoch)}}
            item = record | {"apiVersion": "v1", "kind": "Secret", "metadata": meta}
            if saved := await self._api.replace_if_unchanged(self._path(service), item):
                self._written[service] = _identity(saved)
                return saved
            if (latest := await self._api.get(self._path(service))) is None:
                return None
            record = latest
        raise TransientError(f"Something else keeps changing the Secret {name_of(record)}")

    async def save(self, service: str, content: bytes) -> Json:
        if len(content) > LARGEST_RECORD:
            raise LimitExceeded(
                f"The record of {service!r} takes {len(content):,} bytes, and Kubernetes stores 1 MiB. "
                "Move large env_vars, annotations or templates into files."
            )
        key = ServiceKey(self._namespace, service)
        meta = metadata(cluster.RECORD_PREFIX + service, cluster.RECORD_KIND, service)
        meta["annotations"] = {_EPOCH: str(self._observer.epoch_of(key))}
        # A conflict may be harmless: someone has added a label, or a request of ours was repeated.
        for _ in range(ATTEMPTS):
            identity = self._written.pop(service, None) or await self.require_ours(service)
            item = secret(meta | identity, {RECORD_KEY: content})
            if saved := await self._api.apply_if_unchanged(self._path(service), item):
                self._written[service] = _identity(saved)
                return saved
        raise TransientError(f"Something else keeps changing the Secret {meta['name']}")

    async def require_ours(self, service: str) -> Json:
        """Raises if the service has a later owner. Gives the record's identity, if there is one."""
        key = ServiceKey(self._namespace, service)
        if (record := await self._api.get(self._path(service))) is None:
            await self._observer.confirm_owner(key)  # a later one may have torn it down
            return {}
        if _epoch_in(record) > self._observer.epoch_of(key):
            raise GatewayUnavailable(f"a later gateway has taken {service} over, and this one has stood back")
        return _identity(record)

    async def delete(self, service: str) -> None:
        self.forget(service)
        await self._api.delete(self._path(service))

    def forget(self, service: str) -> None:
        self._written.pop(service, None)

    def _path(self, service: str) -> str:
        return path("secrets", self._namespace, cluster.RECORD_PREFIX + service)

"""Kubernetes objects as plain JSON: where they live in the API, and how ours are marked."""

import base64
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from aiokt.wire.schema.cluster import KIND_LABEL, SERVICE_LABEL

Json = dict[str, Any]

_ROOTS = {
    "deployments": "/apis/apps/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "podgroups": "/apis/scheduling.run.ai/v2alpha2",
    "replicasets": "/apis/apps/v1",
    "statefulsets": "/apis/apps/v1",
    "storageclasses": "/apis/storage.k8s.io/v1",
}


def path(resource: str, namespace: str | None = None, name: str | None = None) -> str:
    scope = "" if namespace is None else f"/namespaces/{_segment(namespace)}"
    item = "" if name is None else f"/{_segment(name)}"
    return f"{_ROOTS.get(resource, '/api/v1')}{scope}/{resource}{item}"


def _segment(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError(f"{name!r} is not a name that Kubernetes allows")
    return quote(name, safe="")


def metadata(name: str, kind: str, service: str | None = None) -> Json:
    labels = {"app.kubernetes.io/managed-by": "aiokt", KIND_LABEL: kind}
    return {"name": name, "labels": labels | ({SERVICE_LABEL: service} if service else {})}


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def label(item: Json, key: str) -> str | None:
    labels: dict[str, str] = item["metadata"].get("labels") or {}
    return labels.get(key)


def annotation(item: Json, key: str) -> str | None:
    annotations: dict[str, str] = item["metadata"].get("annotations") or {}
    return annotations.get(key)


def secret(meta: Json, values: Mapping[str, bytes]) -> Json:
    data = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "type": "Opaque", "data": data}


def secret_values(item: Json) -> dict[str, bytes]:
    return {key: base64.b64decode(value or "") for key, value in (item.get("data") or {}).items()}


def pruned(**fields: Any) -> Json:
    """The fields that have a value."""
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}

"""Laying a `service_template` over the manifest that we made."""

from typing import Any

from aiokt.wire.schema.cluster import CAPACITY_LABEL, CONTAINER_NAME, GROUP_LABEL, KIND_LABEL, SERVICE_LABEL
from aiokt_gateway.backends.kubernetes.objects import Json

# Lists whose items are merged by this key. Any other list is replaced.
_ITEM_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}

# What the controller needs in order to find, size and delete a group.
_OURS = [
    ("apiVersion",),
    ("kind",),
    *(("metadata", field) for field in ("name", "namespace", "ownerReferences", "finalizers")),
    *(("spec", field) for field in ("replicas", "selector", "serviceName", "paused", "ordinals")),
    *(
        (*place, "metadata", "labels", key)
        for place in ((), ("spec", "template"))
        for key in (KIND_LABEL, SERVICE_LABEL, GROUP_LABEL, CAPACITY_LABEL)
    ),
]


def overridden(manifest: Json, template: Json) -> Json:
    """Maps merge, None removes a key, and a container with no name means the service's own."""
    merged: Json = _merge(manifest, template, "")
    for place in _OURS:
        if at(merged, *place) != at(manifest, *place):
            raise ValueError(f"service_template cannot set {'.'.join(place)}, which aiokt manages")
    if not isinstance(at(merged, "spec", "template", "spec", "containers"), list):
        raise ValueError("In service_template, spec.template.spec.containers must be a list")
    return merged


def at(value: Any, *keys: str) -> Any:
    """What lies under `keys`, or None, whatever the shape of `value`."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _merge(ours: Any, theirs: Any, field: str) -> Any:
    if isinstance(theirs, dict):
        ours = ours if isinstance(ours, dict) else {}
        merged = ours | {key: _merge(ours.get(key), value, key) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list) and field in _ITEM_KEYS:
        return _merge_items(ours, theirs, field)
    return theirs


def _merge_items(ours: list[Json], theirs: list[Any], field: str) -> list[Json]:
    key = _ITEM_KEYS[field]
    items = {item[key]: item for item in ours}
    for item in theirs:
        if field == "containers" and isinstance(item, dict) and item.get(key) in (None, "kubetorch"):
            item = item | {key: CONTAINER_NAME}
        if not isinstance(at(item, key), str | int):
            raise ValueError(f"In service_template, each of {field} needs a {key!r}")
        # A variable has one source and a volume one type, so theirs takes the place of ours.
        items[item[key]] = _merge(items.get(item[key]) if field == "containers" else None, item, "")
    return list(items.values())

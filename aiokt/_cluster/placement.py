"""The options that size the gateways' pods and say where they may run, as Kubernetes spells them."""

from aiokt._cluster.api import Object
from aiokt.wire.schema import rules
from aiokt.wire.schema.quantities import parse_quantity

_EFFECTS = "NoSchedule", "PreferNoSchedule", "NoExecute"


def resources(cpus: str, memory: str, memory_limit: str | None) -> Object:
    rules.check_cores(cpus, "--gateway-cpus")
    rules.check_size(memory, "--gateway-memory")
    requests = {"requests": {"cpu": cpus, "memory": memory}}
    if memory_limit is None:
        return requests
    rules.check_size(memory_limit, "--gateway-memory-limit")
    rules.require(
        parse_quantity(memory_limit) >= parse_quantity(memory),
        f"--gateway-memory-limit {memory_limit} is below --gateway-memory, which is {memory}",
    )
    return requests | {"limits": {"memory": memory_limit}}


def node_selector(labels: list[str]) -> dict[str, str]:
    selector: dict[str, str] = {}
    for label in labels:
        key, equals, value = label.partition("=")
        rules.require(equals, f"--gateway-node-selector must be KEY=VALUE, not {label!r}")
        _check_label(key, value, "--gateway-node-selector")
        rules.require(
            selector.setdefault(key, value) == value,
            f"--gateway-node-selector names {key} twice, and no node has both values",
        )
    return selector


def toleration(taint: str) -> Object:
    """From KEY[=VALUE][:EFFECT], as `kubectl taint` writes it. A part that is left out matches any."""
    label, colon, effect = taint.partition(":")
    key, equals, value = label.partition("=")
    _check_label(key, value, "--gateway-toleration KEY[=VALUE][:EFFECT]")
    if colon:
        rules.check_choice(effect, "the effect in --gateway-toleration", _EFFECTS)
    match = {"operator": "Equal", "value": value} if equals else {"operator": "Exists"}
    return {"key": key, **match, **({"effect": effect} if effect else {})}


def _check_label(key: str, value: str, flag: str) -> None:
    rules.check_label_key(key, f"the key in {flag}")
    rules.check_label_value(value, f"the value in {flag}")

"""Which deploys are canaries, and which cannot be."""

from typing import Literal

from aiokt.wire.schema.rules import require
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.traffic_share import STEPS, Canary

Traffic = float | Literal["all"] | None  # a percentage, or None to leave it to the spec's `update`


def canary_for(spec: ServiceSpec, serving: Revision | None, traffic: Traffic) -> Canary | None:
    """None if the deploy is to take all calls: with nothing else to serve, or nothing to compare."""
    if serving is None or traffic == "all":
        return None
    if traffic is None and (spec.serving.update != "canary" or spec == serving.spec):
        return None
    way_out = "without traffic=" if traffic is not None else 'once with update="rolling"'
    old = serving.spec
    require(
        not (spec.distribution or old.distribution),
        f"a distributed service changes as a whole, and can have no canary; deploy it {way_out}",
    )
    require(
        spec.code.target.kind != "app" or spec.code.target.port is not None,
        f"a command with no port takes no calls, and can have no canary; deploy it {way_out}",
    )
    require(not spec.keep_state, f"a canary has new workers, so keep_state needs a deploy {way_out}")
    ours, theirs = _seen_by_callers(spec), _seen_by_callers(old)
    changed = [name for name in ours if ours[name] != theirs[name]]
    require(
        not changed,
        f"a canary shares its callers with revision {serving.number}, "
        f"so it cannot change {' or '.join(changed)}; deploy it {way_out}",
    )
    return Canary(STEPS[0], automatic=True) if traffic is None else Canary(traffic)


def asked_for_again(canary: Canary, spec: ServiceSpec, traffic: Traffic) -> Canary:
    """What becomes of a canary when its own code is deployed once more."""
    if traffic is None and spec.serving.update == "canary":
        return canary if canary.promoting else canary.asked_for(canary.wanted or STEPS[0], automatic=True)
    return canary.promoted() if traffic is None or traffic == "all" else canary.asked_for(traffic)


def _seen_by_callers(spec: ServiceSpec) -> dict[str, object]:
    target = spec.code.target
    return {
        "the kind of target": target.kind,
        "the target's name": target.name if target.kind in ("fn", "cls") else None,
        "serialization": spec.serialization,
        "auth": spec.serving.auth,
        "token_scope": spec.serving.token_scope,
    }

"""The fields of a pod's spec that say which nodes it may go to, and which it would rather."""

from collections.abc import Sequence
from itertools import chain, product

from aiokt.wire.schema.cluster import GROUP_LABEL
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes import gpus, spot
from aiokt_gateway.backends.kubernetes.nodes import Labels, Terms
from aiokt_gateway.backends.kubernetes.objects import Json, pruned

_ZONE = "topology.kubernetes.io/zone"


def placement(group: Group, nodes: Sequence[Labels], *, on_spot: bool) -> Json:
    pod = group.spec.pod
    has_gpu = bool(pod.gpus or pod.gpu_fraction or pod.gpu_memory)
    conditions: list[Terms] = []
    if pod.gpu_types:
        conditions.append(gpus.having(pod.gpu_types, nodes))
    elif pod.gpu_anti_affinity and not has_gpu:
        conditions.append(gpus.having_none(nodes))
    if pod.spot:
        conditions.append(spot.terms(nodes, on_spot=on_spot))
    # What can be a plain selector is one, since that is the form that every autoscaler reads.
    selector, others = dict(pod.node_selector), []
    for terms in conditions:
        match terms:
            case [[{"key": key, "operator": "In", "values": [value]}]] if key not in selector:
                selector[key] = value
            case _:
                others.append(terms)
    tolerations = [*pod.tolerations, *(spot.tolerations(nodes) if on_spot else ())]
    if has_gpu:
        tolerations.append({"key": gpus.RESOURCE, "operator": "Exists", "effect": "NoSchedule"})
    return pruned(
        nodeSelector=selector,
        affinity=_affinity(others) if others else None,
        tolerations=tolerations,
        topologySpreadConstraints=None if group.spec.distribution else _spread(group, nodes),
    )


def _affinity(conditions: list[Terms]) -> Json:
    terms = [{"matchExpressions": list(chain(*each))} for each in product(*conditions)]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def _spread(group: Group, nodes: Sequence[Labels]) -> list[Json]:
    """The scheduler gives no score at all to a node that lacks one of the keys.

    Karpenter tries to meet even a soft rule, and with a skew of 1 would start a node for each replica.
    """
    skews = {"kubernetes.io/hostname": 2} | ({_ZONE: 1} if any(_ZONE in each for each in nodes) else {})
    return [
        {
            "topologyKey": key,
            "maxSkew": skew,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {GROUP_LABEL: group.name}},
        }
        for key, skew in skews.items()
    ]

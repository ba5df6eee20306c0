"""Spot nodes as each cloud marks them, and the two Deployments that make up a spot service's group."""

from collections.abc import Sequence

from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes.nodes import Cloud, Labels, Terms, cloud_of, requirement
from aiokt_gateway.backends.kubernetes.objects import Json

_KARPENTER = {"karpenter.sh/capacity-type": "spot"}
_MARKS: dict[Cloud, dict[str, str]] = {
    "gke": {"cloud.google.com/gke-spot": "true"},
    "eks": _KARPENTER | {"eks.amazonaws.com/capacityType": "SPOT"},
    "aks": _KARPENTER | {"kubernetes.azure.com/scalesetpriority": "spot"},
}
_ON_DEMAND = "-od"  # after the group's name, which the Deployment on spot nodes has as it is


def _marks(nodes: Sequence[Labels]) -> dict[str, str]:
    cloud = cloud_of(nodes)
    return _MARKS[cloud] if cloud else {key: value for each in _MARKS.values() for key, value in each.items()}


def terms(nodes: Sequence[Labels], *, on_spot: bool) -> Terms:
    if on_spot:
        return [[requirement(key, "In", [value])] for key, value in _marks(nodes).items()]
    return [[requirement(key, "NotIn", [value]) for key, value in _marks(nodes).items()]]


def tolerations(nodes: Sequence[Labels]) -> list[Json]:
    """AKS and GKE taint spot nodes with their label, and others often do the same."""
    return [
        {"key": key, "operator": "Equal", "value": value, "effect": "NoSchedule"}
        for key, value in _marks(nodes).items()
    ]


def workload_sizes(group: Group, size: int) -> dict[str, int]:
    """By each one's name. A gang is whole or empty: Kueue refuses any other change of a StatefulSet."""
    if gang := group.spec.distribution:
        return {group.name: size and gang.workers}
    if group.spec.pod.spot:
        return {group.name: group.on_spot, on_demand_name(group.name): size - group.on_spot}
    return {group.name: size}


def on_demand_name(group: str) -> str:
    return group + _ON_DEMAND


def group_of(workload: str) -> str:
    return workload.removesuffix(_ON_DEMAND)

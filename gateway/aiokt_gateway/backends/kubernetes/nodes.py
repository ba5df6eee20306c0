"""What a cluster's nodes tell of the labels that it goes by, and node selector terms over those."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from aiokt_gateway.backends.kubernetes.objects import Json

Labels = Mapping[str, str]
Cloud = Literal["gke", "eks", "aks"]
Terms = list[list[Json]]  # a node must meet all the requirements of any one

_SIGNS: dict[Cloud, tuple[str, ...]] = {
    "gke": ("cloud.google.com/gke-",),
    "eks": ("eks.amazonaws.com/", "karpenter.k8s.aws/", "topology.k8s.aws/"),
    "aks": ("kubernetes.azure.com/", "karpenter.azure.com/"),
}


def cloud_of(nodes: Sequence[Labels]) -> Cloud | None:
    keys = {key for labels in nodes for key in labels}
    return next(
        (cloud for cloud, signs in _SIGNS.items() if any(key.startswith(signs) for key in keys)), None
    )


def requirement(key: str, operator: str, values: Iterable[str] = ()) -> Json:
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})

"""From a GPU's short name, such as "A100", to the labels of the nodes that have one, and back."""

import re
from collections.abc import Iterable, Mapping, Sequence

from aiokt_gateway.backends.gpu_types import is_gpu_type
from aiokt_gateway.backends.kubernetes.objects import Json

RESOURCE = "nvidia.com/gpu"
PRODUCT_LABEL = "nvidia.com/gpu.product"
GKE_LABEL = "cloud.google.com/gke-accelerator"
AWS_LABELS = ("karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name")
TYPE_LABELS = (PRODUCT_LABEL, GKE_LABEL, *AWS_LABELS)

# Products whose label is more than the vendor and the short name. An autoscaler may have no such node yet.
_KNOWN = {
    PRODUCT_LABEL: (
        "NVIDIA-A100-SXM4-40GB",
        "NVIDIA-A100-SXM4-80GB",
        "NVIDIA-A100-PCIE-40GB",
        "NVIDIA-A100-80GB-PCIe",
        "NVIDIA-H100-80GB-HBM3",
        "NVIDIA-H100-PCIe",
        "NVIDIA-H100-NVL",
        "Tesla-T4",
        "Tesla-V100-SXM2-16GB",
        "Tesla-V100-SXM2-32GB",
    ),
    GKE_LABEL: (
        "nvidia-tesla-a100",
        "nvidia-a100-80gb",
        "nvidia-h100-80gb",
        "nvidia-h100-mega-80gb",
        "nvidia-h200-141gb",
        "nvidia-tesla-t4",
        "nvidia-tesla-v100",
    ),
}

Labels = Mapping[str, str]


def having(types: Sequence[str], nodes: Iterable[Labels] = ()) -> list[Json]:
    """Node selector terms for any of `types`. A type written "label: value" names its own label."""
    seen = [*((key, value) for key, values in _KNOWN.items() for value in values)]
    seen += [(key, labels[key]) for labels in nodes for key in TYPE_LABELS if key in labels]
    accepted: set[tuple[str, str]] = set()
    for wanted in types:
        if own := _own_label(wanted):
            accepted.add(own)
            continue
        name = "-".join(wanted.split())
        bare = re.sub("^nvidia-", "", name, flags=re.IGNORECASE)
        accepted |= {(PRODUCT_LABEL, name), (PRODUCT_LABEL, f"NVIDIA-{bare.upper()}")}
        accepted |= {(GKE_LABEL, f"nvidia-{bare.lower()}"), *((key, bare.lower()) for key in AWS_LABELS)}
        accepted |= {(key, value) for key, value in seen if is_gpu_type(wanted, value)}
    values: dict[str, list[str]] = {}
    for key, value in sorted(accepted):
        values.setdefault(key, []).append(value)
    return [{"matchExpressions": [{"key": key, "operator": "In", "values": values[key]}]} for key in values]


def having_none() -> list[Json]:
    keys = (*TYPE_LABELS, RESOURCE, f"{RESOURCE}.present")
    return [{"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in keys]}]


def type_on(node: Labels, asked: Sequence[str]) -> str | None:
    """The node's type of GPU: in the deployer's words if they asked for it, else in the node's."""
    products = [node[key] for key in TYPE_LABELS if key in node]
    for wanted in asked:
        if own := _own_label(wanted):
            if node.get(own[0]) == own[1]:
                return own[1]
        elif len(asked) == 1 or any(is_gpu_type(wanted, product) for product in products):
            return wanted
    return next(iter(products), None)


def _own_label(wanted: str) -> tuple[str, str] | None:
    key, colon, value = wanted.partition(":")
    return (key.strip(), value.strip()) if colon else None

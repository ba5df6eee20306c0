"""From a GPU's short name, such as "A100", to the labels of the nodes that have one, and back."""

import re
from collections.abc import Sequence

from aiokt_gateway.backends.gpu_types import is_gpu_type
from aiokt_gateway.backends.kubernetes.nodes import Cloud, Labels, Terms, cloud_of, requirement

RESOURCE = "nvidia.com/gpu"
PRODUCT_LABEL = "nvidia.com/gpu.product"  # of NVIDIA's feature discovery
GKE_LABEL = "cloud.google.com/gke-accelerator"
KARPENTER_LABEL = "karpenter.k8s.aws/instance-gpu-name"
EKS_AUTO_LABEL = "eks.amazonaws.com/instance-gpu-name"
AKS_LABEL = "karpenter.azure.com/sku-gpu-name"

_ON_AWS = "t4 t4g a10g l4 l40s v100 a100 h100 h200 b200"
# The values that each label takes, since an autoscaler may have no such node yet. The usual one is first.
_KNOWN = {
    GKE_LABEL: "nvidia-tesla-t4 nvidia-l4 nvidia-tesla-p4 nvidia-tesla-p100 nvidia-tesla-v100 "
    "nvidia-tesla-a100 nvidia-a100-80gb nvidia-h100-80gb nvidia-h100-mega-80gb nvidia-h200-141gb "
    "nvidia-b200 nvidia-rtx-pro-6000",
    KARPENTER_LABEL: _ON_AWS,
    EKS_AUTO_LABEL: _ON_AWS,
    AKS_LABEL: "T4 V100 A10 A100 H100",
    PRODUCT_LABEL: "Tesla-T4 Tesla-V100-SXM2-16GB Tesla-V100-SXM2-32GB NVIDIA-A10 NVIDIA-A10G NVIDIA-A30 "
    "NVIDIA-A40 NVIDIA-L4 NVIDIA-L40 NVIDIA-L40S NVIDIA-A100-SXM4-40GB NVIDIA-A100-SXM4-80GB "
    "NVIDIA-A100-PCIE-40GB NVIDIA-A100-80GB-PCIe NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H100-NVL "
    "NVIDIA-H200 NVIDIA-B200",
}
_SAME_AS = {"nvidia-tesla-a100": "nvidia-tesla-a100-40gb"}  # what a value leaves unsaid
TYPE_LABELS = (PRODUCT_LABEL, GKE_LABEL, KARPENTER_LABEL, EKS_AUTO_LABEL, AKS_LABEL)
_LABELS_OF: dict[Cloud | None, tuple[str, ...]] = {
    "gke": (GKE_LABEL,),  # Autopilot refuses keys that it does not know
    "eks": (KARPENTER_LABEL, PRODUCT_LABEL),
    "aks": (AKS_LABEL, PRODUCT_LABEL),
    None: (PRODUCT_LABEL,),
}


def _labels_in(nodes: Sequence[Labels]) -> tuple[str, ...]:
    """With no node to look at, any may be the right one."""
    if any(labels.get("eks.amazonaws.com/compute-type") == "auto" for labels in nodes):
        return EKS_AUTO_LABEL, PRODUCT_LABEL
    return _LABELS_OF[cloud_of(nodes)] if nodes else tuple(_KNOWN)


def _values_for(wanted: str, key: str, nodes: Sequence[Labels]) -> list[str]:
    if key == GKE_LABEL and wanted in _KNOWN[key].split():
        return [wanted]
    present, known = (
        [value for value in values if is_gpu_type(wanted, _SAME_AS.get(value, value))]
        for values in (sorted({labels[key] for labels in nodes if key in labels}), _KNOWN[key].split())
    )
    if key == GKE_LABEL and nodes:  # it makes a node only for a pod that names one value
        return present or known[:1]
    return present + known


def having(types: Sequence[str], nodes: Sequence[Labels]) -> Terms:
    """For any of `types`. A type written "label: value" names its own label."""
    values: dict[str, list[str]] = {}
    for wanted in types:
        found = [own] if (own := _own_label(wanted)) else _matches(wanted, nodes)
        for key, value in found or _guesses(wanted, nodes):
            values.setdefault(key, []).append(value)
    return [[requirement(key, "In", dict.fromkeys(values[key]))] for key in values]


def _matches(wanted: str, nodes: Sequence[Labels]) -> list[tuple[str, str]]:
    """By the cluster's usual labels, or else by any that a node has."""
    usual = [(key, value) for key in _labels_in(nodes) for value in _values_for(wanted, key, nodes)]
    present = [(key, labels[key]) for labels in nodes for key in TYPE_LABELS if key in labels]
    present = [(key, value) for key, value in present if is_gpu_type(wanted, value)]
    return usual if (GKE_LABEL, wanted) in usual or set(usual) & set(present) else usual + present


def _guesses(wanted: str, nodes: Sequence[Labels]) -> list[tuple[str, str]]:
    """For a model that is in none of the lists above, and on no node yet."""
    name = "-".join(wanted.split())
    bare = re.sub("^(nvidia-)?(tesla-)?", "", name, flags=re.IGNORECASE)
    product = f"NVIDIA-{name.upper()}" if bare == name else name
    values = {PRODUCT_LABEL: product, GKE_LABEL: product.lower(), AKS_LABEL: bare.upper()}
    return [(key, values.get(key, bare.lower())) for key in _labels_in(nodes)]


def warnings_for(types: Sequence[str], nodes: Sequence[Labels]) -> list[str]:
    present = sorted({labels[each] for labels in nodes for each in TYPE_LABELS if each in labels})
    seen = f"The cluster has {', '.join(present) or 'no labelled GPU'} now"
    return [
        f"No node is known to have the gpu_type {wanted!r}, so its pods ask for "
        f"{' or '.join(map('='.join, _guesses(wanted, nodes)))}. "
        f"{seen if nodes else 'The gateway may not read nodes'}. "
        'To name the label yourself, write gpu_type="LABEL: VALUE"'
        for wanted in types
        if not (_own_label(wanted) or _matches(wanted, nodes))
    ]


def having_none(nodes: Sequence[Labels]) -> Terms:
    keys = _labels_in(nodes)
    if keys != (GKE_LABEL,):
        keys = *keys, RESOURCE, f"{RESOURCE}.present"
    return [[requirement(key, "DoesNotExist") for key in keys]]


def type_on(node: Labels, asked: Sequence[str]) -> str | None:
    """The node's type of GPU: in the deployer's words if they asked for it, else in the node's."""
    products = [node[key] for key in TYPE_LABELS if key in node]
    for wanted in asked:
        if own := _own_label(wanted):
            if node.get(own[0]) == own[1]:
                return own[1]
        elif len(asked) == 1 or any(
            is_gpu_type(wanted, _SAME_AS.get(product, product)) for product in products
        ):
            return wanted
    return next(iter(products), None)


def _own_label(wanted: str) -> tuple[str, str] | None:
    key, colon, value = wanted.partition(":")
    return (key.strip(), value.strip()) if colon else None

"""Which nodes a pod may go to, in the labels of each kind of cluster."""

import pytest

from aiokt_gateway.backends.kubernetes import gpus
from support.groups import manifest

GKE = {"cloud.google.com/gke-nodepool": "default"}
EKS = {"eks.amazonaws.com/nodegroup": "system"}
EKS_AUTO = {"eks.amazonaws.com/compute-type": "auto"}
AKS = {"kubernetes.azure.com/mode": "system"}
PLAIN = {"kubernetes.io/os": "linux"}


def pod(*nodes, **options):
    return manifest(nodes=nodes, **options)["spec"]["template"]["spec"]


def terms_of(spec):
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [term["matchExpressions"] for term in required["nodeSelectorTerms"]]


def fits(spec, node):
    def meets(rule):
        if rule["operator"] == "DoesNotExist":
            return rule["key"] not in node
        return (node.get(rule["key"]) in rule["values"]) == (rule["operator"] == "In")

    is_selected = spec.get("nodeSelector", {}).items() <= node.items()
    return is_selected and ("affinity" not in spec or any(all(map(meets, term)) for term in terms_of(spec)))


@pytest.mark.parametrize(
    ("wanted", "node", "expected"),
    [
        ("A100", {gpus.PRODUCT_LABEL: "NVIDIA-A100-SXM4-80GB"}, True),
        ("a100", {gpus.GKE_LABEL: "nvidia-tesla-a100"}, True),
        ("A100", {gpus.GKE_LABEL: "nvidia-a100-80gb"}, True),
        ("RTX 4090", {gpus.PRODUCT_LABEL: "NVIDIA-GeForce-RTX-4090"}, True),
        ("L4", {gpus.KARPENTER_LABEL: "l4"}, True),
        ("L4", {gpus.EKS_AUTO_LABEL: "l4"}, True),
        ("t4", {gpus.AKS_LABEL: "T4"}, True),
        ("nvidia-t4", {gpus.PRODUCT_LABEL: "Tesla-T4"}, True),
        ("T4", GKE | {gpus.PRODUCT_LABEL: "Tesla-T4"}, True),
        ("pool: fast", {"pool": "fast"}, True),
        ("L4", {gpus.PRODUCT_LABEL: "NVIDIA-L40"}, False),
        ("A10", {gpus.PRODUCT_LABEL: "NVIDIA-A100-SXM4-80GB"}, False),
    ],
)
def test_a_gpu_type_finds_its_nodes(wanted, node, expected):
    assert fits(pod(node, gpus=1, gpu_types=(wanted,)), node) == expected


@pytest.mark.parametrize(
    ("wanted", "value"),
    [
        ("L4", "nvidia-l4"),
        ("T4", "nvidia-tesla-t4"),
        ("A100", "nvidia-tesla-a100"),
        ("A100-40GB", "nvidia-tesla-a100"),
        ("A100 80GB", "nvidia-a100-80gb"),
        ("H100", "nvidia-h100-80gb"),
    ],
)
def test_gke_gets_one_selector_with_one_real_value_before_it_has_such_a_node(wanted, value):
    spec = pod(GKE, gpus=1, gpu_types=(wanted,), spot=True)
    assert spec["nodeSelector"] == {gpus.GKE_LABEL: value, "cloud.google.com/gke-spot": "true"}
    assert "affinity" not in spec


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (EKS, {gpus.KARPENTER_LABEL: ["t4"], gpus.PRODUCT_LABEL: ["Tesla-T4"]}),
        (EKS_AUTO, {gpus.EKS_AUTO_LABEL: ["t4"], gpus.PRODUCT_LABEL: ["Tesla-T4"]}),
        (AKS, {gpus.AKS_LABEL: ["T4"], gpus.PRODUCT_LABEL: ["Tesla-T4"]}),
    ],
)
def test_other_clouds_get_only_their_own_keys_and_values(node, expected):
    terms = terms_of(pod(node, gpus=1, gpu_types=("T4",)))
    assert {rule["key"]: rule["values"] for [rule] in terms} == expected


def test_with_no_right_to_read_nodes_any_clouds_node_will_do():
    spec = pod(gpus=1, gpu_types=("L4",))
    for key, value in (
        (gpus.GKE_LABEL, "nvidia-l4"),
        (gpus.KARPENTER_LABEL, "l4"),
        (gpus.PRODUCT_LABEL, "NVIDIA-L4"),
    ):
        assert fits(spec, {key: value})


@pytest.mark.parametrize("wanted", ["B300", "NVIDIA-B300"])
def test_an_unlisted_type_is_asked_for_by_each_label_that_the_cluster_may_have(wanted):
    def asked(*nodes):
        return {rule["key"]: rule["values"] for [rule] in terms_of(pod(*nodes, gpus=1, gpu_types=(wanted,)))}

    assert asked(EKS) == {gpus.KARPENTER_LABEL: ["b300"], gpus.PRODUCT_LABEL: ["NVIDIA-B300"]}
    others = {gpus.GKE_LABEL: ["nvidia-b300"], gpus.EKS_AUTO_LABEL: ["b300"], gpus.AKS_LABEL: ["B300"]}
    assert asked() == asked(EKS) | others
    [warning] = gpus.warnings_for([wanted], [])
    assert "may not read nodes" in warning and "no labelled GPU" not in warning


@pytest.mark.parametrize(
    ("wanted", "other"),
    [("nvidia-tesla-a100", "nvidia-a100-80gb"), ("nvidia-h100-80gb", "nvidia-h100-mega-80gb")],
)
def test_one_of_gkes_own_values_means_only_itself(wanted, other):
    spec = pod(GKE | {gpus.GKE_LABEL: other}, gpus=1, gpu_types=(wanted,))
    assert spec["nodeSelector"] == {gpus.GKE_LABEL: wanted}


def test_a_type_that_nothing_knows_is_warned_of():
    nodes = [{gpus.PRODUCT_LABEL: "Tesla-T4"}]
    [warning] = gpus.warnings_for(["T4", "L4", "pool: x", "A1000"], nodes)
    assert "'A1000'" in warning and "nvidia.com/gpu.product=NVIDIA-A1000" in warning and "Tesla-T4" in warning


@pytest.mark.parametrize(
    ("cloud", "key", "value"),
    [
        (GKE, "cloud.google.com/gke-spot", "true"),
        (EKS, "eks.amazonaws.com/capacityType", "SPOT"),
        (EKS, "karpenter.sh/capacity-type", "spot"),
        (AKS, "kubernetes.azure.com/scalesetpriority", "spot"),
        (PLAIN, "karpenter.sh/capacity-type", "spot"),
    ],
)
@pytest.mark.parametrize("gpu", [{}, {"gpus": 1, "gpu_types": ("pool: a", "pool: b")}])
def test_each_part_of_a_spot_service_keeps_to_its_nodes(cloud, key, value, gpu):
    spot, on_demand = (pod(cloud, spot=True, workload=name, **gpu) for name in (None, "model-0123abcd-od"))
    usual = cloud | {"pool": "b"}
    cheap = usual | {key: value}
    assert [fits(spot, cheap), fits(spot, usual)] == [True, False]
    assert [fits(on_demand, cheap), fits(on_demand, usual)] == [False, True]
    assert fits(spot, cheap | {"pool": "c"}) == (not gpu)
    taint = {"key": key, "operator": "Equal", "value": value, "effect": "NoSchedule"}
    assert taint in spot["tolerations"] and taint not in on_demand.get("tolerations", ())


def test_replicas_spread_softly_over_zones_only_where_there_are_any_and_a_gang_does_not():
    def spread(*nodes, **options):
        rules = pod(*nodes, **options).get("topologySpreadConstraints", ())
        assert all(rule["whenUnsatisfiable"] == "ScheduleAnyway" for rule in rules)
        return [rule["topologyKey"].partition("/")[2] for rule in rules]

    zoned = {"topology.kubernetes.io/zone": "a"}
    assert (spread(zoned), spread(PLAIN), spread(zoned, gang=True)) == (
        ["hostname", "zone"],
        ["hostname"],
        [],
    )

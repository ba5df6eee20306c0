"""The objects that a plan makes, and the plans that are refused."""

import types

import pytest

from aiokt._cluster import manifests, source
from aiokt._cluster.plan import GatewayOptions, InstallPlan, amended, installed_plan

PLACED = {
    "cpus": "2",
    "memory": "1Gi",
    "memory_limit": "2Gi",
    "node_selector": ["pool=system", "example.com/arch=arm64"],
    "tolerations": ["dedicated=system:NoSchedule", "spot", "example.com/old:NoExecute"],
    "priority_class": "high",
}


def objects(secret_version=None, **options):
    plan = InstallPlan("aiokt", GatewayOptions(image="mine", **options))
    plan.validate()
    return {item["kind"]: item for item in manifests.gateway(plan, secret_version)}


def template(**options):
    return objects(**options)["Deployment"]["spec"]["template"]


def test_gateways_that_share_their_state_have_no_volume_and_stop_one_at_a_time():
    made = objects(count=3, state_secret="state")
    assert "PersistentVolumeClaim" not in made and "PodDisruptionBudget" not in objects()
    deployment, budget = made["Deployment"]["spec"], made["PodDisruptionBudget"]["spec"]
    assert (budget["maxUnavailable"], budget["selector"]) == (1, deployment["selector"])
    assert deployment["replicas"] == 3
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    pod = deployment["template"]["spec"]
    assert all("emptyDir" in volume for volume in pod["volumes"])
    [container] = pod["containers"]
    assert "--shared" in container["args"] and container["envFrom"] == [{"secretRef": {"name": "state"}}]
    assert {"POD_NAME", "POD_IP", "POD_NAMESPACE"} <= {each["name"] for each in container["env"]}


def test_pods_are_replaced_for_a_changed_secret_and_not_for_another_count():
    first = template(state_secret="state", secret_version="1")
    assert first == template(state_secret="state", secret_version="1", count=5)
    assert first != template(state_secret="state", secret_version="2")


def test_only_gateways_that_share_their_state_install_its_libraries():
    extra = set(source._requirements(shared=True)) - set(source._requirements(shared=False))
    assert sorted(line.partition(">")[0] for line in extra) == ["asyncpg", "obstore"]
    assert not any(";" in line for line in extra)


@pytest.mark.parametrize("secret", [None, "state"])
def test_gateways_are_sized_and_placed(secret):
    pod = template(state_secret=secret, **PLACED)["spec"]
    resources = {"requests": {"cpu": "2", "memory": "1Gi"}, "limits": {"memory": "2Gi"}}
    assert pod["containers"][0]["resources"] == resources
    assert pod["nodeSelector"] == {"pool": "system", "example.com/arch": "arm64"}
    assert pod["priorityClassName"] == "high"
    assert pod["tolerations"] == [
        {"key": "dedicated", "operator": "Equal", "value": "system", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
        {"key": "example.com/old", "operator": "Exists", "effect": "NoExecute"},
    ]


def test_options_are_remembered_and_can_be_removed():
    plan = InstallPlan("aiokt", GatewayOptions(count=3, state_secret="state", **PLACED), state_identity="1.5")
    stored = installed_plan(types.SimpleNamespace(find=lambda _: manifests.configuration(plan)), "aiokt")
    assert stored == plan
    emptied = {key: [""] if isinstance(value, list) else "" for key, value in PLACED.items()}
    assert amended(stored.gateway, count=None, **emptied) == GatewayOptions(count=3, state_secret="state")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 33, "state_secret": "state"}, "--gateways must be a whole number from 1 to 32"),
        ({"state_secret": "state.env/x"}, "--state-secret must be lower-case"),
        ({"cpus": "1Gi"}, "--gateway-cpus must be a number of cores"),
        ({"memory": "512"}, "write a size such as '512Mi'"),
        ({"memory_limit": "128Mi"}, "is below --gateway-memory"),
        ({"node_selector": ["pool"]}, "must be KEY=VALUE"),
        ({"node_selector": ["a=1,b=2"]}, "the value in --gateway-node-selector"),
        ({"node_selector": ["a=1", "a=2"]}, "names a twice"),
        ({"tolerations": ["spot:Never"]}, "must be one of 'NoSchedule'"),
        ({"tolerations": [":NoSchedule"]}, "the key in --gateway-toleration"),
        ({"priority_class": "High"}, "--gateway-priority-class must be lower-case"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        objects(**options)

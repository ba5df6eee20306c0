"""From a service's spec to the manifest of its workload."""

import dataclasses
import json

import pytest

from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.schema.spec import ImageSpec, PodSpec, SecretRef, VolumeRef
from support.groups import group, manifest, pod_template

EVERY_FIELD = {
    "cpus": "2",
    "memory": "1Gi",
    "disk_size": "3Gi",
    "gpus": 2,
    "gpu_fraction": 0.5,
    "gpu_types": ("L4",),
    "gpu_memory": "4Gi",
    "gpu_anti_affinity": True,
    "node_selector": {"zone": "a"},
    "tolerations": ({"key": "spot", "operator": "Exists"},),
    "priority_class_name": "high",
    "queue": "research",
    "scheduler_name": "volcano",
    "service_account_name": "trainer",
    "image_pull_policy": "Never",
    "working_dir": "/app",
    "shared_memory_limit": "2Gi",
    "labels": {"team": "a"},
    "annotations": {"note": "b"},
    "env": {"A": "1"},
    "service_template": {"spec": {"minReadySeconds": 1}},
    "image": ImageSpec(python="3.13"),
    "secrets": (SecretRef("keys"),),
    "volumes": (VolumeRef("data", "/data"),),
    "spot": True,
}


def template(**options):
    return manifest(**options)["spec"]["template"]


def container(**options):
    return template(**options)["spec"]["containers"][0]


def variables(**options):
    return {item["name"]: item.get("value") for item in container(**options)["env"]}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(PodSpec)])
def test_no_field_is_ignored(field):
    assert manifest(**{field: EVERY_FIELD[field]}) != manifest()


def test_the_grace_period_covers_the_drain():
    assert template(drain_timeout=600.5)["spec"]["terminationGracePeriodSeconds"] > 601


def test_kubernetes_expands_nothing_in_a_value():
    assert variables(env={"A": "$(POD_IP) costs $$5"})["A"] == "$$(POD_IP) costs $$$$5"


def test_a_token_is_mounted_only_for_a_named_account():
    assert template()["spec"]["automountServiceAccountToken"] is False
    assert template(service_account_name="trainer")["spec"]["automountServiceAccountToken"] is True


def test_the_credential_is_not_in_the_manifest():
    assert group().credential not in json.dumps(manifest())


def test_a_gang_starts_together_and_is_never_rolled():
    gang = manifest(gang=True)
    assert (gang["kind"], gang["spec"]["podManagementPolicy"]) == ("StatefulSet", "Parallel")
    assert gang["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_namespace_defaults_apply():
    defaults = NamespaceDefaults(["registry"], "http://index/simple", {"runAsUser": 0})
    pod = template(defaults=defaults)["spec"]
    assert pod["imagePullSecrets"] == [{"name": "registry"}]
    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"]) == (0, False)
    assert "capabilities" not in pod["containers"][0]["securityContext"]
    assert variables(defaults=defaults)["PIP_INDEX_URL"] == "http://index/simple"


def test_an_empty_security_context_leaves_the_user_to_the_cluster():
    context = template(defaults=NamespaceDefaults(security_context={}))["spec"]["securityContext"]
    assert context["runAsNonRoot"] and not {"runAsUser", "fsGroup"} & context.keys()


@pytest.mark.parametrize(
    ("context", "mode"),
    [(None, 0o400), ({"runAsUser": 0}, 0o400), ({"runAsUser": 2000}, 0o444), ({}, 0o444)],
)
def test_a_secrets_files_are_readable_by_the_pods_user(context, mode):
    defaults, secrets = NamespaceDefaults(security_context=context), (SecretRef("keys", mount_path="/keys"),)
    volume = template(defaults=defaults, secrets=secrets)["spec"]["volumes"][-1]
    assert volume["secret"] == {"secretName": "keys", "defaultMode": mode}


def test_a_shared_gpu_is_left_to_a_scheduler_that_can_share():
    queued = template(gpus=1, gpu_memory="4Gi", queue="research")
    assert queued["metadata"]["annotations"]["gpu-memory"] == "4096"
    assert queued["metadata"]["labels"]["kai.scheduler/queue"] == "research"
    assert "resources" not in queued["spec"]["containers"][0]
    assert container(gpus=1, gpu_fraction=0.5)["resources"]["limits"] == {"nvidia.com/gpu": "1"}


@pytest.mark.parametrize(
    ("chosen", "scheduler", "system", "expected"),
    [
        (None, None, "kai.scheduler/queue", "kai-scheduler"),
        ("kai", None, "kai.scheduler/queue", "kai-scheduler"),
        ("kueue", None, "kueue.x-k8s.io/queue-name", None),
        (None, "default-scheduler", "kueue.x-k8s.io/queue-name", "default-scheduler"),
        ("kueue", "kai-scheduler", "kai.scheduler/queue", "kai-scheduler"),
        ("kueue", "binpacker", "kueue.x-k8s.io/queue-name", "binpacker"),
    ],
)
@pytest.mark.parametrize("gang", [False, True])
def test_a_queue_is_named_on_the_workload_and_its_pods(chosen, scheduler, system, expected, gang):
    made = manifest(NamespaceDefaults(queue_system=chosen), queue="q", scheduler_name=scheduler, gang=gang)
    for item in made, made["spec"]["template"]:
        assert [key for key, value in item["metadata"]["labels"].items() if value == "q"] == [system]
    assert made["spec"]["template"]["spec"].get("schedulerName") == expected


def test_no_scratch_volume_keeps_the_cluster_autoscaler_from_a_node():
    made = template(volumes=(VolumeRef("data", "/data"),))
    named = made["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"]
    assert named.split(",") == ["aiokt", "aiokt-home", "aiokt-shm"]


@pytest.mark.parametrize(
    ("given", "pip", "uv"),
    [
        ({"secret_variables": ["PIP_INDEX_URL"]}, None, "$(PIP_INDEX_URL)"),
        ({"secret_variables": ["UV_INDEX_URL"]}, "$(UV_INDEX_URL)", "$(UV_INDEX_URL)"),
        ({"env": {"UV_DEFAULT_INDEX": "own"}}, "$(UV_DEFAULT_INDEX)", "own"),
        ({"secret_variables": ["OTHER"]}, "shared", "shared"),
    ],
)
def test_a_services_own_index_comes_before_the_namespaces_for_both_installers(given, pip, uv):
    found = variables(defaults=NamespaceDefaults(package_index="shared"), **given)
    assert (found.get("PIP_INDEX_URL"), found.get("UV_DEFAULT_INDEX")) == (pip, uv)


@pytest.mark.parametrize("name", [{}, {"name": "kubetorch"}, {"name": "aiokt"}])
def test_a_template_merges_into_our_container(name):
    ours = {**name, "env": [{"name": "HOME", "value": "/h"}], "livenessProbe": None}
    options = {"service_template": pod_template(containers=[ours, {"name": "sidecar", "image": "x"}])}
    main, sidecar = template(**options)["spec"]["containers"]
    assert main["command"] == container()["command"] and "livenessProbe" not in main
    assert variables(**options) == variables() | {"HOME": "/h"}
    assert sidecar == {"name": "sidecar", "image": "x"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"service_template": {"kind": "DaemonSet"}}, "cannot set kind"),
        ({"service_template": {"metadata": {"namespace": "other"}}}, "metadata.namespace"),
        ({"service_template": {"spec": {"replicas": 9}}}, "spec.replicas"),
        ({"service_template": {"spec": {"template": "text"}}}, "aiokt.dev/kind"),
        ({"service_template": pod_template(containers="text")}, "must be a list"),
        ({"service_template": pod_template(volumes=[{"emptyDir": {}}])}, "needs a 'name'"),
        ({"labels": {"aiokt.dev/service": "other"}}, "reserved"),
    ],
)
def test_what_aiokt_manages_cannot_be_overridden(options, message):
    with pytest.raises(ValueError, match=message):
        manifest(**options)

"""The backend's groups and names, on a real cluster with no gateway."""

import base64
import contextlib
from dataclasses import replace

import pytest

from aiokt._cluster import manifests
from aiokt._cluster.api import path_of, path_to
from aiokt.wire import errors
from aiokt.wire.schema import cluster as names
from aiokt.wire.schema.spec import SecretRef, VolumeRef
from aiokt_gateway.backends.base import VolumeInfo
from aiokt_gateway.backends.kubernetes import container_command
from aiokt_gateway.backends.kubernetes.objects import path
from aiokt_gateway.service_key import ServiceKey
from support import bare_backend
from support.bare_backend import NOWHERE, guarded, launched, may_list, running
from support.groups import group, pod_template
from support.kube import RESTART, delete_pod, edit, existing, objects_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
site, backend = bare_backend.site, bare_backend.backend


async def test_a_group_loses_the_replicas_that_are_named_and_replaces_the_rest(backend, site):
    made, replicas = await launched(backend, site, "sized", 4, **NOWHERE)
    first, second, *kept = sorted(replicas)
    await backend.ensure_group(made, 2, remove=[first, second])
    assert sorted(await backend.witness.sees(made, 2)) == kept
    await backend.delete_replica(ServiceKey(site.namespace, "another"), kept[1])
    await backend.delete_replica(made.service, kept[0])
    await until(lambda: kept[0] in backend.witness.removed)
    assert kept[1] in await backend.witness.sees(made, 2)
    assert backend.witness.removed[kept[0]].ended.reason == "Deleted"


async def test_a_successor_that_is_not_ready_outlasts_the_replica_that_leaves(backend, site):
    gated = pod_template(schedulingGates=[{"name": "aiokt.dev/test"}])
    made, replicas = await launched(backend, site, "relay", 2, service_template=gated)
    leaving, successor = replicas
    site.api.patch(path_to("Pod", site.namespace, leaving), {"spec": {"schedulingGates": None}})
    await until(
        lambda: backend._namespaces[site.namespace].replicas.pods.items[leaving]["spec"].get("nodeName")
    )
    await backend.ensure_group(made, 1, remove=[leaving])

    def has_shrunk():
        [workload] = objects_of(site, "relay", "Deployment")
        status = workload["status"]
        return (status["observedGeneration"], status.get("replicas")) == (
            workload["metadata"]["generation"],
            1,
        )

    await until(has_shrunk)
    assert list(await backend.witness.sees(made, 1)) == [successor]
    await backend.delete_service(made.service)


async def test_a_gang_has_ordinals_and_teardown_leaves_nothing(backend, site):
    made, _ = await launched(backend, site, "gang", 2, gang=True)
    await until(lambda: all(replica.address for replica in backend.witness.staying(made).values()))
    replicas = backend.witness.staying(made)
    assert {name: r.ordinal for name, r in replicas.items()} == {f"{made.name}-0": 0, f"{made.name}-1": 1}
    [service] = [each for each in objects_of(site, "gang", "Service") if each["metadata"]["name"] != "gang"]
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    for _ in range(2):
        await backend.delete_service(made.service)
    assert not backend.witness.staying(made)
    await until(lambda: not objects_of(site, "gang"))


def service_named(site, name):
    return site.api.find(path_to("Service", site.namespace, name))


async def test_a_name_goes_with_its_service_and_passes_to_the_next_of_that_name(backend, site):
    key = ServiceKey(site.namespace, "named")

    def is_owned_by_the_record():
        record = site.api.find(path_to("Secret", site.namespace, "aiokt-record-named"))
        alias = service_named(site, "named")
        return alias and alias["metadata"]["ownerReferences"][0]["uid"] == record["metadata"]["uid"]

    for _ in range(2):
        await backend.save_record(key, b"record")
        await until(is_owned_by_the_record)
        await until(lambda: backend.cluster_url(key) == f"http://named.{site.namespace}")
        await backend.delete_service(key)
    await until(lambda: not service_named(site, "named") and not backend.cluster_url(key))


async def test_a_service_that_we_did_not_make_is_left_alone(backend, site):
    made, later = group("foreign", site.namespace, cpus="10m"), ServiceKey(site.namespace, "later")
    with existing(site.api, "Service", site.namespace, "foreign", spec={"clusterIP": "None"}):
        before = service_named(site, "foreign")
        [warning] = await until(lambda: backend.check(made))
        assert f"http://foreign.{site.namespace} will not lead to this service" in warning
        for key in made.service, later:
            await backend.save_record(key, b"record")
        await until(lambda: backend.cluster_url(later))  # names are made in order
        assert backend.cluster_url(made.service) is None

        theirs = {"type": "ClusterIP", "externalName": "", "selector": {"app": "theirs"}}
        edit(site, "Service", site.namespace, "later", {"spec": theirs})
        await until(lambda: "ownerReferences" not in service_named(site, "later")["metadata"])
        for key in made.service, later:
            await backend.delete_service(key)
        assert service_named(site, "foreign") == before and not objects_of(site, "later")
    site.api.request("DELETE", path_to("Service", site.namespace, "later"))


async def test_the_record_owns_everything(backend, site):
    await launched(backend, site, "owned", 1, gang=True, **NOWHERE)
    site.api.delete(path_to("Secret", site.namespace, "aiokt-record-owned"))
    await until(lambda: not objects_of(site, "owned"))


async def test_a_later_release_adopts_services_and_restarts_no_pod(backend, site, tmp_path, monkeypatch):
    text = "\N{ROCKET} \x7f \x85 \u2028 $(HOME)"
    made, replicas = await launched(backend, site, "adopted", 1, annotations={"note": text}, **NOWHERE)
    before = await guarded(site, "adopted")
    assert before["spec"]["template"]["metadata"]["annotations"]["note"] == text
    monkeypatch.setattr(container_command, "_BOOT", "a later boot script")
    (tmp_path / "tls.crt").write_text("a new certificate")
    async with running(site, tmp_path, tls_cert=tmp_path / "tls.crt") as successor:
        assert successor.witness.records[made.service] == b"record of adopted"
        assert successor.witness.staying(made).keys() == replicas.keys()
        await successor.ensure_group(made, 1)
    assert objects_of(site, "adopted", "Deployment")[0]["spec"] == before["spec"]
    credential = site.api.find(path_to("Secret", site.namespace, "aiokt-credential-adopted"))
    assert base64.b64decode(credential["data"]["ca.crt"]) == b"a new certificate"


async def test_an_earlier_gateway_cannot_change_what_a_later_one_has_written(backend, site, tmp_path):
    service, place = (
        group("fenced", site.namespace).service,
        ("Secret", site.namespace, "aiokt-record-fenced"),
    )
    await backend.save_record(service, b"first")
    edit(site, *place, {"metadata": {"labels": {"backed-up": "yes"}}})
    await backend.save_record(service, b"second")
    async with running(site, tmp_path) as later:
        await backend.save_record(service, b"too late")
        await later.save_record(service, b"later")
        for change in backend.save_record(service, b"earlier"), backend.delete_service(service):
            with pytest.raises(errors.GatewayUnavailable, match="a later gateway"):
                await change
        assert base64.b64decode(site.api.find(path_to(*place))["data"]["record"]) == b"later"
        await later.delete_service(service)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
async def test_an_edit_made_with_no_gateway_is_put_back_by_a_later_release(site, tmp_path, monkeypatch, kind):
    async with running(site, tmp_path) as first:
        made, replicas = await launched(first, site, "edited", 4, gang=kind == "StatefulSet", **NOWHERE)
        original = (await guarded(site, "edited"))["spec"]
    edit(site, kind, site.namespace, made.name, RESTART)
    monkeypatch.setattr(container_command, "_BOOT", "a later boot script")
    async with running(site, tmp_path) as later:
        await later.witness.sees(made, 5 if kind == "Deployment" else 4)
        await later.ensure_group(made, 4)
        [what] = await until(lambda: later.witness.edits)
        assert f"{kind} {made.name} was edited from outside (spec.template), and is put back" in what
        assert (await guarded(site, "edited"))["spec"] == original
        assert (await later.witness.sees(made, 4)).keys() == replicas.keys()
        await later.delete_service(made.service)
    await until(lambda: not objects_of(site, "edited"))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"secrets": (SecretRef("absent"),)}, errors.SecretNotFound, "'absent'"),
        ({"volumes": (VolumeRef("absent", "/data"),)}, errors.VolumeNotFound, "'absent'"),
        ({"service_template": pod_template(hostNetwork=True)}, errors.AuthError, "allow_host_access"),
        (
            {"service_template": pod_template(securityContext={"runAsUser": 0})},
            errors.AuthError,
            "admission.*PodSecurity",
        ),
        ({"service_template": pod_template(hostnetwork=True)}, ValueError, "unknown field.*hostnetwork"),
        ({"priority_class_name": "absent"}, errors.AuthError, "no PriorityClass with name absent"),
    ],
)
async def test_check_names_what_is_wrong_and_makes_nothing(backend, site, options, error, text):
    with pytest.raises(error, match=text):
        await backend.check(group("checked", site.namespace, **options))
    assert not objects_of(site, "checked")


@pytest.mark.parametrize("options", [{}, {"gang": True}, {"gpus": 1, "gpu_types": ("A100", "L4")}])
async def test_default_pods_pass_the_restricted_level(backend, site, options):
    assert await backend.check(group("checked", site.namespace, **options)) == []


async def test_a_quota_is_named_before_and_during_a_launch(backend, site):
    quota = {"hard": {"requests.memory": "100Mi"}, "scopes": ["NotBestEffort"]}
    await backend.delete_service(ServiceKey(site.namespace, "sized"))
    with existing(site.api, "ResourceQuota", site.namespace, "small", spec=quota) as place:
        await until(lambda: site.api.find(place)["status"].get("used"))
        with pytest.raises(errors.ResourceNotAvailableError, match=r"quota.*small"):
            await backend.check(group("greedy", site.namespace, memory="1Gi"))
        made, _ = await launched(backend, site, "greedy", 1, memory="64Mi", **NOWHERE)
        assert await backend.check(made) == []
        [warning] = await backend.check(replace(made, name="greedy-next"))
        assert "recreate" in warning
        await backend.ensure_group(made, 2)
        refusal = await until(lambda: backend.witness.refusals.get(made.name))
    assert type(refusal) is errors.ResourceNotAvailableError and "exceeded quota: small" in str(refusal)


async def test_with_the_cluster_role_nodes_and_storage_classes_are_read(backend, site):
    api, name, product = site.api, f"{site.namespace}-idle", "NVIDIA-GeForce-RTX-4090"
    classes, rights = (
        "/apis/storage.k8s.io/v1/storageclasses",
        manifests.cluster_rights(site.install_namespace),
    )
    node = {"metadata": {"labels": {"nvidia.com/gpu.product": product}}, "spec": {"unschedulable": True}}
    with existing(api, "Node", None, name, **node), contextlib.ExitStack() as stack:
        api.request("POST", classes, {"metadata": {"name": name}, "provisioner": "nfs.csi.k8s.io"})
        stack.callback(api.delete, f"{classes}/{name}")
        for item in rights:
            api.apply(item)
            stack.callback(api.delete, path_of(item))
        await until(lambda: may_list(site, "nodes"))
        options = {
            "gpus": 2,
            "gpu_types": ("L4", "RTX 4090"),
            "service_template": pod_template(nodeName=name),
        }
        made, [pod] = await launched(backend, site, "gpu", 1, **options)
        await until(lambda: backend.witness.replicas[pod].gpu_type)
        replica = backend.witness.replicas[pod]
        assert product in str(objects_of(site, "gpu", "Pod")[0]["spec"]["affinity"])
        await backend.delete_service(made.service)
        delete_pod(site, pod)
        volume = await backend.volumes.create(site.namespace, VolumeInfo("shared", "1Gi", "/s", None, name))
        await backend.volumes.delete(site.namespace, "shared")
    assert (replica.gpu_type, replica.gpus, volume.access_mode) == ("RTX 4090", 2, "ReadWriteMany")


async def test_a_gang_of_kais_has_a_pod_group_if_the_gateway_may_make_one(backend, site):
    """KAI itself does not run here, so its PodGroup is a bare definition."""
    options = {"gang": True, "queue": "research", "scheduler_name": "kai-scheduler"}
    [warning] = await backend.check(group("kai", site.namespace, **options))
    assert "pod by pod" in warning
    kind = {"plural": "podgroups", "singular": "podgroup", "kind": "PodGroup"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v2alpha2", "served": True, "storage": True, "schema": schema}]
    spec = {"group": "scheduling.run.ai", "scope": "Namespaced", "names": kind, "versions": versions}
    name, definitions = (
        "podgroups.scheduling.run.ai",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    )
    with contextlib.ExitStack() as stack:
        if not site.api.find(f"{definitions}/{name}"):
            site.api.request("POST", definitions, {"metadata": {"name": name}, "spec": spec})
            stack.callback(site.api.delete, f"{definitions}/{name}")
        defaults = names.NamespaceDefaults(queue_system="kai")
        site.api.apply(manifests.enrolment(site.install_namespace, site.namespace, defaults)[0])

        async def is_allowed():
            return not await backend.check(group("kai", site.namespace, **options))

        await until(is_allowed)
        made, _ = await launched(backend, site, "kai", 2, **options)
        pod_group = site.api.find(path("podgroups", site.namespace, made.name))
        workload, *pods = objects_of(site, "kai", "StatefulSet", "Pod")
        await backend.delete_service(made.service)
    assert pod_group["spec"] == {"minMember": 2, "queue": "research"}
    for each in workload, *pods:
        assert each["metadata"]["annotations"]["kai.scheduler/skip-podgrouper"] == "true"
    assert [pod["metadata"]["annotations"]["pod-group-name"] for pod in pods] == [made.name] * 2

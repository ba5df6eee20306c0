"""The backend on its own, against a real cluster, with only the rights that `kt install` gives it.

No gateway runs, so its pods get as far as asking for their runtime.
"""

import asyncio
import base64
import contextlib
import itertools
import json
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from aiokt._cluster import manifests
from aiokt._cluster.api import path_of, path_to
from aiokt.wire import errors
from aiokt.wire.schema import cluster as names
from aiokt.wire.schema.spec import SecretRef, VolumeRef
from aiokt.wire.schema.status import Interface
from aiokt_gateway.backends.base import Token, VolumeInfo
from aiokt_gateway.backends.kubernetes import container_command, watch
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.backend import KubernetesBackend
from aiokt_gateway.backends.kubernetes.objects import path
from aiokt_gateway.control.records import Record, pack_record
from aiokt_gateway.gateway import Gateway
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.jobs import JobSettings
from support.cluster import fresh_namespaces
from support.gateway_tasks import owned_tasks
from support.groups import group, pod_template
from support.kube import RESTART, delete_pod, edit, existing, objects_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

NOWHERE = {"node_selector": {"nowhere": "true"}}  # Pods that need no node cost nothing to make and delete.
_epochs = itertools.count(1)


class Witness:
    def __init__(self, backend):
        self.backend = backend
        self.replicas, self.removed, self.refusals, self.token_changes = {}, {}, {}, 0
        self.gone, self.records, self.edits, self.epoch = [], {}, [], next(_epochs)

    def epoch_of(self, service):
        return self.epoch

    async def confirm_owner(self, service):
        pass

    async def namespace_found(self, namespace):
        self.records |= (records := await self.backend.claim_records(namespace, lambda service: True))
        self.backend.report_replicas(records)

    def group_edited(self, service, group, what):
        self.edits.append(what)

    def replica_changed(self, replica):
        self.replicas[replica.name] = replica

    def replica_removed(self, replica):
        del self.replicas[replica.name]
        self.removed[replica.name] = replica

    def group_refused(self, service, group, error):
        self.refusals[group] = error

    def service_gone(self, service):
        self.gone.append(service)

    def tokens_changed(self):
        self.token_changes += 1

    def staying(self, made):
        return {r.name: r for r in self.replicas.values() if r.group == made.name and not r.terminating}

    async def sees(self, made, count):
        await until(lambda: len(self.staying(made)) == count)
        return self.staying(made)


def enrol(site, *namespaces):
    text = json.dumps({"format": 1, "namespaces": {name: {} for name in namespaces}})
    site.api.apply(
        manifests.manifest(
            "ConfigMap", site.install_namespace, names.CONFIG_NAME, data={names.CONFIG_KEY: text}
        )
    )


def issue_token(site):
    account = path_to("ServiceAccount", site.install_namespace, names.GATEWAY_NAME)
    return site.api.request("POST", f"{account}/token", {"spec": {}})["status"]["token"]


def may_list(site, resource, namespace=""):
    user = f"system:serviceaccount:{site.install_namespace}:{names.GATEWAY_NAME}"
    asked = {"verb": "list", "resource": resource, "namespace": namespace}
    review = {"spec": {"user": user, "resourceAttributes": asked}}
    return site.api.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
        "allowed"
    ]


@pytest.fixture(scope="module")
def site(kubeconfig, tmp_path_factory):
    """An installation with no gateway and no cluster role. Its account's files are in .home."""
    with (
        fresh_namespaces(kubeconfig, tmp_path_factory.mktemp("account")) as site,
        pytest.MonkeyPatch.context() as patch,
    ):
        api, home = site.api, site.install_namespace
        api.apply(manifests.manifest("ServiceAccount", home, names.GATEWAY_NAME))
        for item in manifests._granted(home, home, names.GATEWAY_NAME, names.GATEWAY_RULES):
            api.apply(item)
        for item in manifests.enrolment(home, site.namespace):
            api.apply(item)
        enrol(site, site.namespace, home)
        (site.home / "token").write_text(issue_token(site))
        authority = api.find(path_to("ConfigMap", "default", "kube-root-ca.crt"))
        (site.home / "ca.crt").write_text(authority["data"]["ca.crt"])
        server = urlsplit(api.context.server)
        patch.setenv("KUBERNETES_SERVICE_HOST", server.hostname)
        patch.setenv("KUBERNETES_SERVICE_PORT", str(server.port or 443))
        yield site


@contextlib.asynccontextmanager
async def running(site, data, api=None, **settings):
    async with owned_tasks() as tasks:
        backend = KubernetesBackend(
            GatewaySettings(data, **settings),
            api or KubernetesApi.in_cluster(site.home),
            site.install_namespace,
            tasks,
        )
        try:
            backend.witness = Witness(backend)
            await backend.start(backend.witness)
            yield backend
        finally:
            await backend.aclose(stop_replicas=False)


@pytest.fixture(scope="module")
async def backend(site, tmp_path_factory):
    async with running(site, tmp_path_factory.mktemp("data")) as backend:
        yield backend


async def launched(backend, site, name, size, **options):
    made = group(name, site.namespace, cpus="10m", **options)
    await backend.save_record(made.service, b"record of " + name.encode())
    await backend.ensure_group(made, size)
    return made, await backend.witness.sees(made, size)


async def guarded(site, service):
    """The service's workload, once it carries its original."""

    def find():
        [workload] = objects_of(site, service, "Deployment", "StatefulSet")
        return "aiokt.dev/original" in workload["metadata"].get("annotations", ()) and workload

    return await until(find)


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


async def test_a_pod_deleted_while_the_watch_is_expired_is_reported(site, tmp_path):
    api, away, back = KubernetesApi.in_cluster(site.home), asyncio.Event(), asyncio.Event()
    real_watch = api.watch

    async def expired_watch(place, seconds, **query):
        """Stays away, then comes back with the oldest version there is."""
        api.watch = real_watch
        away.set()
        await back.wait()
        async with contextlib.aclosing(
            real_watch(place, seconds, **query | {"resourceVersion": "1"})
        ) as events:
            answer = await anext(events)
        # A cluster that is only minutes old has dropped no version yet.
        yield answer if answer["type"] == "ERROR" else {"type": "ERROR", "object": {"code": 410}}

    async with running(site, tmp_path, api) as backend:
        _, [name] = await launched(backend, site, "missed", 1, **NOWHERE)
        api.watch = expired_watch
        await backend._namespaces[site.namespace].replicas.pods.refresh()
        await away.wait()
        delete_pod(site, name)
        assert name in backend.witness.replicas
        back.set()
        await until(lambda: name in backend.witness.removed)


async def test_a_silent_watch_is_given_up(site, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 2)
    server, pipes = urlsplit(site.api.context.server), []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection(server.hostname, server.port or 443)
        pipes.append((asyncio.create_task(pipe(reader, upstream[1])), upstream[1]))
        pipes.append((asyncio.create_task(pipe(upstream[0], writer)), writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener, owned_tasks() as tasks:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(listener.sockets[0].getsockname()[1]))
        api = KubernetesApi.in_cluster(site.home)
        mirror = watch.Mirror(api, tasks, path("secrets", site.namespace), lambda before, after: None)
        try:
            await mirror.started()
            with existing(site.api, "Secret", site.namespace, "heard"):
                await until(lambda: "heard" in mirror.items)
                for task, _ in pipes:
                    task.cancel()  # The sockets stay open.
            await until(lambda: "heard" not in mirror.items)
        finally:
            await mirror.aclose()
            await api.aclose()
            for task, writer in pipes:
                task.cancel()
                writer.close()


async def test_a_rewritten_token_file_is_read_once_for_many_requests(site, tmp_path, monkeypatch):
    (tmp_path / "ca.crt").write_text((site.home / "ca.crt").read_text())
    (tmp_path / "token").write_text("expired")
    api, reloads = KubernetesApi.in_cluster(tmp_path), []
    reload = api._reload
    monkeypatch.setattr(api, "_reload", lambda: reloads.append(reload()))
    (tmp_path / "token").write_text(issue_token(site) + "\n")
    answers = await asyncio.gather(*(api.get(path("secrets", site.namespace, "absent")) for _ in range(100)))
    await api.aclose()
    assert (answers, len(reloads)) == ([None] * 100, 1)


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


async def test_a_service_accounts_token_cannot_be_read_or_mounted(backend, site):
    api, owner = site.api, {"annotations": {"kubernetes.io/service-account.name": "default"}}
    with existing(
        api, "Secret", site.namespace, "robot", metadata=owner, type="kubernetes.io/service-account-token"
    ):
        with pytest.raises(errors.SecretNotFound):
            await backend.secrets.get(site.namespace, "robot")
        with pytest.raises(errors.AuthError, match="'robot'"):
            await backend.check(group("checked", site.namespace, secrets=(SecretRef("robot"),)))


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


async def test_enrolling_needs_no_restart_and_missing_roles_are_named(backend, site):
    other = site.other_namespace
    with pytest.raises(errors.AuthError, match="not enrolled"):
        await backend.check(group("new", other))
    with pytest.raises(errors.AuthError, match="gateway's own namespace"):
        await backend.check(group("new", site.install_namespace))
    enrol(site, site.namespace, other)
    await backend.refresh_tokens(other)
    with pytest.raises(errors.AuthError, match="RBAC"):
        await backend.check(group("new", other))
    for item in manifests.enrolment(site.install_namespace, other):
        site.api.apply(item)
    token = Token("ci", other, "call", "value")
    data = {"token": "value\r\n", "scope": "call"}
    labels = {"labels": {names.KIND_LABEL: names.TOKEN_KIND}}
    with existing(site.api, "Secret", other, "aiokt-token-ci", metadata=labels, stringData=data):
        await backend.refresh_tokens(other)
        assert token in backend.tokens()
        assert await backend.check(group("new", other)) == []
        enrol(site, site.namespace)
        await until(lambda: token not in backend.tokens())


async def test_a_namespace_that_leaves_loses_only_the_services_whose_records_went(backend, site):
    other, rights = site.other_namespace, manifests.enrolment(site.install_namespace, site.other_namespace)
    kept, removed = (group(name, other).service for name in ("kept", "removed"))
    for item in rights:
        site.api.apply(item)
    enrol(site, site.namespace, other)
    await backend.refresh_tokens(other)
    for service in kept, removed:
        await backend.save_record(service, b"record")
    site.api.delete(path_to("Secret", other, "aiokt-record-removed"))
    enrol(site, site.namespace)
    await until(lambda: backend.witness.gone)
    assert backend.witness.gone == [removed]
    for place in path_to("Secret", other, "aiokt-record-kept"), *map(path_of, rights):
        site.api.delete(place)


async def test_a_namespace_that_cannot_be_read_is_taken_up_when_it_can(backend, site, tmp_path):
    other, rights = site.other_namespace, manifests.enrolment(site.install_namespace, site.other_namespace)
    made = group("late", other, cpus="10m", **NOWHERE)
    record = Record.new(ephemeral=False).with_candidate("late", made.spec, None).promoted(Interface(), 1)
    made = replace(made, name=record.revisions[0].group, credential=record.credential)
    keys = made.service, ServiceKey(other, "gone")
    for item in rights:
        site.api.apply(item)
    enrol(site, site.namespace, other)
    await backend.refresh_tokens(other)
    await backend.save_token(Token("late", other, "call", "value"))
    await backend.save_record(made.service, pack_record(record))
    await backend.ensure_group(made, 1)
    [pod] = await backend.witness.sees(made, 1)
    site.api.delete(path_of(rights[1]))
    await until(lambda: not may_list(site, "secrets", other))

    async with owned_tasks() as tasks:
        settings, api = GatewaySettings(tmp_path), KubernetesApi.in_cluster(site.home)
        gateway = Gateway(settings, KubernetesBackend(settings, api, site.install_namespace, tasks), tasks)
        store, auth = gateway.jobs.store, gateway.state.auth

        async def states():
            return [(await store.get(other, key.name)).state for key in keys]

        for key in keys:
            await store.add(key, key.name, "", JobSettings(), b"")
        async with gateway.running():
            with pytest.raises(errors.GatewayUnavailable, match=f"cannot read the namespace '{other}'"):
                await auth.authenticate("value", other)
            assert await states() == ["queued", "queued"]
            site.api.apply(rights[1])
            await until(lambda: auth.recognise("value", other))
            service = gateway.controller.get(made.service)
            assert list(service.replicas) == [pod]
            assert await states() == ["queued", "cancelled"]
            await until(lambda: service.router.demand)  # its job waits for the pod
            await gateway.controller.teardown(made.service)
    enrol(site, site.namespace)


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


async def test_tokens_take_effect_at_once(backend, site):
    token, changes = Token("mine", site.namespace, "deploy", "value"), backend.witness.token_changes
    await backend.save_token(token)
    assert token in backend.tokens()
    with pytest.raises(errors.SecretNotFound):
        await backend.secrets.get(site.namespace, "aiokt-token-mine")
    await backend.secrets.delete(site.namespace, "aiokt-token-mine")
    await backend.refresh_tokens(site.namespace)
    assert token in backend.tokens()
    await backend.delete_token(site.namespace, "mine")
    assert token not in backend.tokens() and backend.witness.token_changes == changes + 2


async def test_secrets_are_versioned_and_those_of_others_are_only_read(backend, site):
    secrets, namespace = backend.secrets, site.namespace
    first = await secrets.put(namespace, "keys", {"a": b"\0\xff", "b": b""}, "~/.keys", "aws")
    assert await secrets.put(namespace, "keys", {"a": b"\0\xff", "b": b""}, "~/.keys", "aws") == first
    second = await secrets.put(namespace, "keys", {"c": b"3"}, None, None)
    assert second.version != first.version and (second.keys, second.mount_path) == (("c",), None)
    with existing(site.api, "Secret", namespace, "theirs", stringData={"k": "v"}):
        assert await secrets.all(namespace) == [second]
        assert (await secrets.get(namespace, "theirs"))[1] == {"k": b"v"}
        for change in secrets.put(namespace, "theirs", {}, None, None), secrets.delete(namespace, "theirs"):
            with pytest.raises(errors.AuthError, match="not made by aiokt"):
                await change
    with pytest.raises(ValueError, match="reserved"):
        await secrets.put(namespace, "aiokt-token-new", {"token": b"t"}, None, None)
    for _ in range(2):
        await secrets.delete(namespace, "keys")
    assert await secrets.all(namespace) == []


async def test_creating_or_deleting_a_volume_twice_changes_nothing(backend, site):
    volumes, namespace = backend.volumes, site.namespace
    made = await volumes.create(namespace, VolumeInfo("data", "1Gi", "/data"))
    assert (made.size, made.mount_path, made.access_mode) == ("1Gi", "/data", "ReadWriteOnce")
    assert await volumes.create(namespace, VolumeInfo("data", "5Gi", "/other")) == made
    assert await volumes.all(namespace) == [made]
    for _ in range(2):
        await volumes.delete(namespace, "data")
    with pytest.raises(errors.VolumeNotFound):
        await volumes.get(namespace, "data")

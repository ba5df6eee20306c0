"""The backend's namespaces, with their tokens, secrets and volumes, on a real cluster with no gateway."""

from dataclasses import replace

import pytest

from aiokt._cluster import manifests
from aiokt._cluster.api import path_of, path_to
from aiokt.wire import errors
from aiokt.wire.schema import cluster as names
from aiokt.wire.schema.spec import SecretRef
from aiokt.wire.schema.status import Interface
from aiokt_gateway.backends.base import Token, VolumeInfo
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.backend import KubernetesBackend
from aiokt_gateway.control.records import Record, pack_record
from aiokt_gateway.gateway import Gateway
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.jobs import JobSettings
from support import bare_backend
from support.bare_backend import NOWHERE, enrol, may_list
from support.gateway_tasks import owned_tasks
from support.groups import group
from support.kube import existing, until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
site, backend = bare_backend.site, bare_backend.backend


async def test_a_service_accounts_token_cannot_be_read_or_mounted(backend, site):
    api, owner = site.api, {"annotations": {"kubernetes.io/service-account.name": "default"}}
    with existing(
        api, "Secret", site.namespace, "robot", metadata=owner, type="kubernetes.io/service-account-token"
    ):
        with pytest.raises(errors.SecretNotFound):
            await backend.secrets.get(site.namespace, "robot")
        with pytest.raises(errors.AuthError, match="'robot'"):
            await backend.check(group("checked", site.namespace, secrets=(SecretRef("robot"),)))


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
    await until(lambda: other not in backend.namespaces())  # which changes the tokens, also for the next test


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

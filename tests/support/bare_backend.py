"""The Kubernetes backend on its own, against a real cluster, with only the rights that `kt install` gives it.

No gateway runs, so its pods get as far as asking for their runtime.
"""

import contextlib
import itertools
import json
from urllib.parse import urlsplit

import pytest

from aiokt._cluster import manifests
from aiokt._cluster.api import path_to
from aiokt.wire.schema import cluster as names
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.backend import KubernetesBackend
from aiokt_gateway.settings import GatewaySettings
from support.cluster import fresh_namespaces
from support.gateway_tasks import owned_tasks
from support.groups import group
from support.kube import objects_of, until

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
    made = group(name, site.namespace, cpus="10m", workers=size, **options)
    await backend.save_record(made.service, b"record of " + name.encode())
    await backend.ensure_group(made, size)
    return made, await backend.witness.sees(made, size)


async def guarded(site, service):
    """The service's workload, once it carries its original."""

    def find():
        [workload] = objects_of(site, service, "Deployment", "StatefulSet")
        return "aiokt.dev/original" in workload["metadata"].get("annotations", ()) and workload

    return await until(find)

"""Installing, checking and uninstalling, with the real commands."""

import json
import subprocess
import time

import pytest
import yaml

import aiokt as kt
from aiokt._cluster.api import path_to
from aiokt._cluster.install import install
from aiokt._cluster.lookups import namespace_token
from aiokt._cluster.plan import InstallPlan, installed_plan
from aiokt._cluster.rollout import wait_for_gateway
from support.browser import CHROMIUM
from support.cluster import default_client_at, fresh_namespaces
from support.cluster_names import health_by_name
from support.dashboard_tour import tour_through_kt_dashboard
from support.forwarding import forwarded
from support.stock_targets import ask, echo

pytestmark = pytest.mark.cluster


def names(installation, kind, namespace):
    items = installation.api.items(kind, namespace, labelSelector="aiokt.dev/kind")
    return [item["metadata"]["name"] for item in items if "deletionTimestamp" not in item["metadata"]]


def last_finding(installation, **environment):
    done = installation.kt("check", "--json", check=False, **environment)
    last = json.loads(done.stdout)[-1]
    assert done.returncode == (last["state"] != "ok")
    return last


def test_install_records_the_cluster(installation):
    saved = yaml.safe_load((installation.home / "config.yaml").read_text())
    assert saved["backend"] == "kubernetes"
    assert saved["kube_context"] == installation.api.context.name
    assert saved["install_namespace"] == installation.install_namespace


def test_check_finds_what_is_wrong_and_installing_again_mends_only_that(installation):
    api, home, other = installation.api, installation.install_namespace, installation.other_namespace
    pods, token = names(installation, "Pod", home), namespace_token(api, other)
    api.delete(path_to("RoleBinding", other, "aiokt-gateway"))
    finding = last_finding(installation, AIOKT_NAMESPACE=other)
    assert finding["check"] == "enrolment" and f"kt install --namespace {other}" in finding["detail"]

    installation.kt("install", "--namespace", other, "--service-account", "trainer")
    assert last_finding(installation, AIOKT_NAMESPACE=other)["state"] == "ok"
    assert (names(installation, "Pod", home), namespace_token(api, other)) == (pods, token)
    enrolled = installed_plan(api, home).namespaces
    assert enrolled[other].service_accounts == ["trainer"]
    assert "trainer" not in enrolled[installation.namespace].service_accounts


def test_a_namespace_has_one_gateway(installation):
    done = installation.kt("install", "--install-namespace", f"{installation.namespace}-second", check=False)
    assert (
        done.returncode and f"enrolled with the gateway in '{installation.install_namespace}'" in done.stderr
    )


def test_no_gateway_is_installed_where_anothers_services_run(installation):
    plan = InstallPlan(installation.namespace)
    with pytest.raises(ValueError, match=f"enrolled with the gateway in '{installation.install_namespace}'"):
        install(installation.api, plan, print)


@pytest.mark.early
@pytest.mark.timeout(400)
def test_from_printed_manifests_with_tls_to_uninstalling(kubeconfig, tmp_path):
    with fresh_namespaces(kubeconfig, tmp_path) as fresh:
        api, home = fresh.api, fresh.install_namespace
        done = fresh.kt("install", "--tls-secret", "tls", check=False)
        assert done.returncode and "kubectl create secret tls tls" in done.stderr
        api.create(self_signed_secret(tmp_path, home))

        printed = fresh.kt("install", "--print", "--tls-secret", "tls").stdout
        for item in yaml.load_all(printed, yaml.CSafeLoader):
            api.apply(item)
        wait_for_gateway(api, home, 300, print)
        assert last_finding(fresh)["check"] == "token"
        fresh.kt("connect")

        with default_client_at(fresh.settings):
            inner = kt.fn(echo).to(kt.Compute(cpus="10m"))
            assert kt.fn(ask).to(kt.Compute(cpus="10m"))(inner, "over tls")[1] == "over tls"
            assert health_by_name(inner) == "healthy"
            with forwarded(fresh) as http:
                assert http.get("/health").status_code == 200
            if CHROMIUM:
                tour_through_kt_dashboard(gateways=1)

            fresh.kt("install", "--namespace", fresh.other_namespace)
            kt.fn(echo).to(kt.Compute(cpus="10m", namespace=fresh.other_namespace))
            assert names(fresh, "Deployment", fresh.other_namespace)
            fresh.kt("uninstall", "--namespace", fresh.other_namespace, "--yes")
            assert names(fresh, "Secret", fresh.other_namespace) == []
            while any(names(fresh, kind, fresh.other_namespace) for kind in ("Deployment", "Service", "Pod")):
                time.sleep(0.1)  # the cluster's garbage collector is at work
            assert inner("still here") == "still here"
            fresh.kt("install", "--namespace", fresh.other_namespace)
            assert json.loads(fresh.kt("list", "--json", AIOKT_NAMESPACE=fresh.other_namespace).stdout) == []

        done = fresh.kt("install", "--image", "aiokt.invalid/absent", check=False)
        assert done.returncode and "cannot pull aiokt.invalid/absent" in done.stderr
        assert installed_plan(api, home).gateway.tls_secret == "tls"
        assert names(fresh, "ConfigMap", home) == ["aiokt-config"]

        assert "--yes" in fresh.kt("uninstall", check=False).stderr
        fresh.kt("uninstall", "--yes")
        kinds = "Deployment", "Service", "ConfigMap", "Secret", "Role", "RoleBinding", "PersistentVolumeClaim"
        assert [
            name for kind in kinds for at in (home, fresh.namespace) for name in names(fresh, kind, at)
        ] == []
        assert api.find(path_to("ClusterRole", None, f"aiokt-gateway-{home}")) is None
        assert api.find(path_to("Secret", home, "tls")) is not None
        assert "kt install" in last_finding(fresh)["detail"]


def self_signed_secret(directory, namespace):
    host = f"aiokt-gateway.{namespace}.svc"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=aiokt -addext"
    subprocess.run(
        [*command.split(), f"subjectAltName=DNS:{host}"], cwd=directory, check=True, capture_output=True
    )
    files = {name: (directory / name).read_text() for name in ("tls.crt", "tls.key")}
    metadata = {"name": "tls", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files}

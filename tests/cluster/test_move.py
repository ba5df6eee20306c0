"""From the last release's lone gateway to several, with all that can go wrong on the way."""

import json
import lzma
import time

import pytest

import aiokt as kt
from aiokt._cluster import manifests
from aiokt._cluster.api import path_to
from aiokt._cluster.install import install, remove_unused_sources
from aiokt._cluster.manifests import names_of
from aiokt._cluster.plan import installed_plan
from aiokt._cluster.rollout import gateway_pods, wait_for_gateway
from support.callers import small
from support.cluster import default_client_at, fresh_namespaces
from support.command import Kt
from support.faults import informant
from support.faults.copies import copy_of
from support.faults.last_release import LastRelease
from support.several_gateways import STATE_SECRET, fresh_state, store_state_secret

pytestmark = [pytest.mark.cluster, pytest.mark.shared, pytest.mark.timeout(900)]

SHARING = "--gateways", "2", "--state-secret", STATE_SECRET, "--gateway-cpus", "10m"


@pytest.fixture
def lone(kubeconfig, state_env, tmp_path_factory):
    """The Installation, and the variables of a state for it."""
    with fresh_namespaces(kubeconfig, tmp_path_factory.mktemp("installer")) as fresh:
        release = LastRelease(tmp_path_factory.mktemp("release"))
        release.kt(fresh.environment, "install", "--namespace", fresh.namespace, "--no-wait")
        state = fresh_state(fresh, state_env)
        wait_for_gateway(fresh.api, fresh.install_namespace, 300, print)
        fresh.kt("connect")
        yield fresh, state


def findings(installation):
    found = json.loads(installation.kt("check", "--json", check=False).stdout)
    return {each["check"]: f"{each['state']}: {each['detail']}" for each in found}


def in_use(installation):
    api, home = installation.api, installation.install_namespace
    items = [item for kind in ("ConfigMap", "Service") for item in api.items(kind, home)]
    deployment = api.find(path_to("Deployment", home, "aiokt-gateway"))
    versions = {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in items}
    return versions, deployment["metadata"]["generation"], names_of(gateway_pods(api, home))


def until_moving(installation, process):
    """The path of the pod that copies the volume."""
    home = installation.install_namespace
    while True:
        assert process.poll() is None, process.stderr.read()
        for pod in installation.api.items("Pod", home):
            if (
                pod["metadata"]["name"].startswith("aiokt-move")
                and "deletionTimestamp" not in pod["metadata"]
            ):
                return path_to("Pod", home, pod["metadata"]["name"])
        time.sleep(0.1)


def upgrade(installation, monkeypatch):
    """To other source, with a Secret that has changed."""
    api, home = installation.api, installation.install_namespace

    def sources():
        return set(names_of(api.items("ConfigMap", home, labelSelector=manifests.SOURCE_SELECTOR)))

    def secret_versions():
        return [
            pod["metadata"]["annotations"]["aiokt.dev/state-secret-version"]
            for pod in gateway_pods(api, home)
        ]

    old, [old_version, _] = sources(), secret_versions()
    parts = [*manifests.source_parts(shared=True), lzma.compress(b"")]
    monkeypatch.setattr(manifests, "source_parts", lambda shared: parts)
    install(api, installed_plan(api, home), print)
    remove_unused_sources(api, home)
    assert old < sources()
    wait_for_gateway(api, home, 300, print)
    remove_unused_sources(api, home)
    assert not old & sources()
    assert len(versions := secret_versions()) == 2 and old_version not in versions


def test_a_move_that_is_refused_fails_and_is_killed_loses_nothing(lone, tmp_path, monkeypatch):
    fresh, state = lone
    api, home, command = fresh.api, fresh.install_namespace, Kt(tmp_path, **fresh.environment)
    with copy_of(informant) as targets, default_client_at(fresh.settings):
        service = kt.cls(targets.DistantInformant, name="moved").to(small())
        ended, running = service.in_thread.spawn("ended"), service.in_thread.spawn("running", "gate")
        assert ended.result() == "ended"
        service.until("running", "started", async_=False)

        before = in_use(fresh)
        assert "there is no Secret 'state'" in command("install", *SHARING, code=2).stderr
        store_state_secret(fresh, {"state.env": "AIOKT_DATABASE_URL=hunter2"})
        assert "lacks AIOKT_DATABASE_URL and AIOKT_BUCKET_URL" in command("install", *SHARING, code=2).stderr
        store_state_secret(fresh, state | {"AWS_SECRET_ACCESS_KEY": "hunter2"})
        said = command("install", *SHARING, code=1).stderr
        assert "403" in said and "hunter2" not in said
        assert in_use(fresh) == before

        store_state_secret(fresh, {name: f'"{value}"\r' for name, value in state.items()})
        with command.started("install", *SHARING) as process:
            api.delete(until_moving(fresh, process))
            assert "The gateway is starting again" in process.communicate()[1] and process.returncode == 1
        wait_for_gateway(api, home, 300, print)
        assert findings(fresh)["gateway"].startswith("warning: it serves from its volume")
        later = service.in_thread.spawn("later", "gate")

        with command.started("install") as process:
            until_moving(fresh, process)
        assert "`kt install` finishes the move" in findings(fresh)["gateway"]

        assert f"kubectl delete pvc aiokt-gateway --namespace {home}" in command("install").stderr
        found = findings(fresh)
        assert found["database"] == found["bucket"] == "ok: it answers"
        assert all(name in found["gateways"] for name in names_of(gateway_pods(api, home)))
        service.compute.run_bash("touch gate.open")
        for key, job in {"ended": ended, "running": running, "later": later}.items():
            assert job.result() == key
            assert service.until(key, "started", async_=False) == 1
        assert found["files"] == "ok: the gateway has the code of every service"

        before = in_use(fresh)
        assert "kt backup" in command("install", "--state-secret", "", code=2).stderr
        assert "Trying" not in command("install").stderr
        assert in_use(fresh) == before

        store_state_secret(fresh, state)
        upgrade(fresh, monkeypatch)
        assert service.until("running", "started", async_=False) == 1

    api.patch(path_to("Deployment", home, "aiokt-gateway"), {"spec": {"replicas": 1}})
    while len(gateway_pods(api, home)) > 1:
        time.sleep(0.2)
    assert findings(fresh)["gateways"].startswith("failed: some are missing. 1 of 2 pods are ready")

    assert "The database and the bucket are left" in command("uninstall", "--yes").stdout
    kinds = "Deployment", "PodDisruptionBudget", "PersistentVolumeClaim", "ConfigMap"
    left = [item for kind in kinds for item in api.items(kind, home, labelSelector="aiokt.dev/kind")]
    assert names_of([item for item in left if "deletionTimestamp" not in item["metadata"]]) == []

"""Fixtures that point the default client at a backend, and a gateway installed on the cluster for them."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from aiokt.wire.errors import ServiceNotFound

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


@dataclass(frozen=True)
class Installation:
    """Namespaces of our own: the gateway's, the one that tests work in, and a neighbour."""

    kubeconfig: str
    home: Path  # `kt install` records the cluster here, away from the tests' own settings
    install_namespace: str
    namespace: str
    other_namespace: str

    @property
    def api(self):
        from aiokt._cluster.api import ClusterApi
        from aiokt._cluster.kubeconfig import load_context

        return ClusterApi(load_context(self.kubeconfig, None))

    @property
    def settings(self):
        return {
            "AIOKT_BACKEND": "kubernetes",
            "AIOKT_KUBECONFIG": self.kubeconfig,
            "AIOKT_INSTALL_NAMESPACE": self.install_namespace,
            "AIOKT_NAMESPACE": self.namespace,
        }

    @property
    def environment(self):
        return os.environ | self.settings | {"AIOKT_HOME": str(self.home)}

    def kt(self, *arguments, check=True, **environment):
        done = subprocess.run(
            [Path(sys.executable).with_name("kt"), *arguments],
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done


@contextlib.contextmanager
def fresh_namespaces(kubeconfig, home):
    """An Installation with nothing installed yet."""
    stem = f"aiokt-test-{secrets.token_hex(3)}"
    names = f"{stem}-gateway", stem, f"{stem}-other"
    installation = Installation(kubeconfig, home, *names)
    api = installation.api
    with contextlib.ExitStack() as stack:
        for name in names:
            api.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": RESTRICTED}}
            )
            stack.callback(api.delete, f"/api/v1/namespaces/{name}")
        for kind in "clusterroles", "clusterrolebindings":
            stack.callback(api.delete, f"/apis/rbac.authorization.k8s.io/v1/{kind}/aiokt-gateway-{names[0]}")
        yield installation


@pytest.fixture(scope="session")
def kubeconfig(request):
    return os.path.abspath(request.config.getoption("--kubeconfig"))


@pytest.fixture(scope="session")
def installation(kubeconfig, scratch_home, tmp_path_factory, request):
    home = tmp_path_factory.mktemp("installer")
    if gateways := request.config.getoption("--gateways"):
        from support.several_gateways import shared_installation

        state_env = request.config.getoption("--state-env")
        with shared_installation(kubeconfig, state_env, home, gateways=gateways) as fresh:
            yield fresh
        return
    with fresh_namespaces(kubeconfig, home) as fresh:
        fresh.kt("install", "--namespace", fresh.namespace, "--namespace", fresh.other_namespace)
        yield fresh


@contextlib.contextmanager
def default_client_at(settings):
    """Through the environment, so that subprocesses follow. Services deployed meanwhile are torn down."""
    from aiokt._blocking import run
    from aiokt._client.client import default_client

    def deployed():
        return {status.name for status in run(default_client().services())}

    async def tear_down(names):
        teardowns = (default_client().teardown(name, purge=True) for name in names)
        for error in await asyncio.gather(*teardowns, return_exceptions=True):
            if error and not isinstance(error, ServiceNotFound):  # it may have been on its way out
                raise error

    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        before = deployed()
        yield
        run(tear_down(deployed() - before))


@pytest.fixture(scope="module")
def cluster(installation):
    """The Installation, with the default client pointed at it. Mark the tests `cluster`."""
    with default_client_at(installation.settings):
        yield installation


@pytest.fixture(scope="module", params=["local", pytest.param("kubernetes", marks=pytest.mark.cluster)])
def backend(request):
    """The name of each backend in turn, with the default client pointed at it."""
    settings = {"AIOKT_BACKEND": "local"}
    if request.param == "kubernetes":
        settings = request.getfixturevalue("installation").settings
    with default_client_at(settings):
        yield request.param


@pytest.fixture
def priority_class(cluster):
    name, classes = f"aiokt-test-{secrets.token_hex(3)}", "/apis/scheduling.k8s.io/v1/priorityclasses"
    cluster.api.request("POST", classes, {"metadata": {"name": name}, "value": 1})
    yield name
    cluster.api.delete(f"{classes}/{name}")

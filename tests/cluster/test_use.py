"""A day's work on a cluster, with nothing but a kubeconfig."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._cluster.lookups import FORWARDED_PORT, namespace_token
from support.forwarding import forwarded
from support.kubeconfigs import service_account_token
from support.stock_targets import ask, echo, run_python

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def remote_echo(cluster):
    return kt.fn(echo).to(kt.Compute(cpus="10m"))


def test_the_readmes_program_runs_unchanged(cluster, tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "hello.py").write_text(program)
    done = subprocess.run([sys.executable, "hello.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr
    assert cluster.api.items("Event", cluster.namespace, fieldSelector="reason=Started")


def test_a_service_calls_another(cluster, remote_echo):
    pod, answer = kt.fn(ask).to(kt.Compute(cpus="10m"))(remote_echo, (1, b"two"))
    assert answer == (1, b"two")
    assert cluster.api.find(f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}")


def test_port_forward_carries_plain_http_untouched(cluster, remote_echo):
    origin = f"http://127.0.0.1:{FORWARDED_PORT}"
    assert remote_echo.endpoint().startswith(f"{origin}/{cluster.namespace}/")
    path, large = remote_echo.endpoint().removeprefix(origin), "x" * 3_000_000
    bearer = {"Authorization": f"Bearer {namespace_token(cluster.api, cluster.namespace)}"}
    with forwarded(cluster) as http:
        assert http.post(path, json={"args": [1]}).status_code == 401
        assert http.post(path, json={"args": [large]}, headers=bearer).json() == large
        assert (
            http.post(path, json={"args": [large]}, headers=bearer | {"Connection": "close"}).json() == large
        )
        taken = cluster.kt("port-forward", "--port", str(http.base_url.port), check=False)
        assert taken.returncode and "Choose another with --port" in taken.stderr


def test_connect_to_an_address_saves_only_what_works(cluster, remote_echo, tmp_path):
    token, elsewhere = namespace_token(cluster.api, cluster.namespace), {"AIOKT_HOME": str(tmp_path)}
    with forwarded(cluster) as http:
        connect = "connect", "--url", str(http.base_url)
        assert cluster.kt(*connect, check=False, AIOKT_TOKEN="wrong", **elsewhere).returncode
        assert not (tmp_path / "config.yaml").exists()
        cluster.kt(*connect, AIOKT_TOKEN=token, **elsewhere)
        listed = cluster.kt("list", AIOKT_KUBECONFIG=str(tmp_path / "absent"), **elsewhere)
        assert remote_echo.service_name in listed.stdout


def test_port_forward_to_a_pods_own_port(cluster, remote_echo):
    with forwarded(cluster, remote_echo.service_name, "0", "32300") as http:
        assert http.get("/ready").status_code == 200


def test_a_pod_with_no_kubeconfig_goes_straight_to_the_gateway(cluster):
    service_account_token(cluster, "notebook", [cluster.namespace, cluster.install_namespace])
    cluster.kt("install", "--service-account", "notebook")
    compute = kt.Compute(
        cpus="10m", service_account_name="notebook", image=kt.Image().pip_install(["pyyaml"])
    )
    remote = kt.fn(run_python).to(compute)
    program = f"import aiokt as kt; print(kt.Fn.from_name({remote.service_name!r}).endpoint())"
    settings = {"AIOKT_BACKEND": "kubernetes", "AIOKT_INSTALL_NAMESPACE": cluster.install_namespace}
    direct = f"http://aiokt-gateway.{cluster.install_namespace}.svc:8080/{cluster.namespace}/"
    assert remote(program, settings).startswith(direct)

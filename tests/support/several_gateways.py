"""Gateways on the cluster that share their state, on the servers for pods that --state-env names.

Mark the tests `cluster` and `shared`.
"""

import contextlib
import secrets
import time

import pytest

from aiokt._cluster.api import path_to
from aiokt._cluster.gateway_pod import template
from aiokt._cluster.manifests import manifest
from aiokt._cluster.plan import GatewayOptions
from aiokt._cluster.rollout import is_ready
from support.cluster import default_client_at, fresh_namespaces
from support.shared_state import own_part, read_env

STATE_SECRET = "state"

# Only a pod reaches the server. This one keeps a database for as long as its namespace lasts.
_KEEPER = """
import asyncio, signal, subprocess, sys

subprocess.run([sys.executable, *"-m pip install --no-compile --target /tmp/libs asyncpg".split()])
sys.path.insert(0, "/tmp/libs")
import asyncpg

async def keep(url, name):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stopped := asyncio.Event()).set)
    server = await asyncpg.connect(url)
    await server.execute(f"CREATE DATABASE {name}")
    await asyncio.start_server(lambda _, writer: writer.close(), port=8080)
    await stopped.wait()
    await server.execute(f"DROP DATABASE {name} WITH (FORCE)")

asyncio.run(keep(*sys.argv[1:]))
"""


def fresh_state(installation, state_env):
    """The variables of a new database and a new prefix in the bucket."""
    api, home = installation.api, installation.install_namespace
    variables, name = read_env(state_env), f"test_{secrets.token_hex(5)}"
    like = template(GatewayOptions(), [], None)["spec"]
    container = {
        "name": "keeper",
        "image": GatewayOptions.base_image,
        "command": ["python", "-c", _KEEPER, variables["AIOKT_DATABASE_URL"], name],
        "env": [{"name": "HOME", "value": "/tmp"}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": like["containers"][0]["securityContext"] | {"readOnlyRootFilesystem": False},
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "securityContext": like["securityContext"],
        "containers": [container],
    }
    while api.find(path_to("ServiceAccount", home, "default")) is None:
        time.sleep(0.1)
    pod = api.create(manifest("Pod", home, name.replace("_", "-"), {}, spec=spec))
    while not is_ready(pod):
        assert pod["status"]["phase"] != "Failed", pod["status"]
        time.sleep(0.2)
        pod = api.find(path_to("Pod", home, pod["metadata"]["name"]))
    return own_part(variables, name)


def store_state_secret(installation, variables, name=STATE_SECRET):
    """In place of any that there is."""
    api, home = installation.api, installation.install_namespace
    api.delete(path_to("Secret", home, name))
    api.create(manifest("Secret", home, name, {}, stringData=variables))


@contextlib.contextmanager
def shared_installation(kubeconfig, state_env, home, *options, gateways=3):
    """An Installation with both of its namespaces enrolled. `options` go to `kt install`."""
    with fresh_namespaces(kubeconfig, home) as fresh:
        store_state_secret(fresh, fresh_state(fresh, state_env))
        fresh.kt(
            *("install", "--namespace", fresh.namespace, "--namespace", fresh.other_namespace),
            *("--gateways", str(gateways), "--state-secret", STATE_SECRET, *options),
        )
        yield fresh


@pytest.fixture(scope="session")
def state_env(request):
    return request.config.getoption("--state-env")


@pytest.fixture(scope="module")
def several_gateways(kubeconfig, state_env, scratch_home, tmp_path_factory):
    """An Installation of three, with the default client pointed at it."""
    with (
        shared_installation(kubeconfig, state_env, tmp_path_factory.mktemp("installer")) as fresh,
        default_client_at(fresh.settings),
    ):
        yield fresh

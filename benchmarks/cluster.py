"""What measuring on a cluster needs: a gateway of its own, and the floor under a cold deploy."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from aiokt._cluster.api import ClusterApi, path_of, path_to
from aiokt._cluster.kubeconfig import load_context
from aiokt._cluster.rollout import is_ready

_TIMEOUT = 300.0


@contextlib.contextmanager
def scratch_installation(kubeconfig: Path, state_env: Path | None = None) -> Iterator[dict[str, str]]:
    """Install a gateway into new namespaces, and give the settings that lead to it."""
    namespace = f"aiokt-bench-{secrets.token_hex(3)}"
    settings = {
        "AIOKT_BACKEND": "kubernetes",
        "AIOKT_KUBECONFIG": str(kubeconfig.absolute()),
        "AIOKT_INSTALL_NAMESPACE": f"{namespace}-gateway",
        "AIOKT_NAMESPACE": namespace,
    }
    api, kt = ClusterApi(load_context(str(kubeconfig), None)), Path(sys.executable).with_name("kt")
    with tempfile.TemporaryDirectory(prefix="bench-") as home:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIOKT_")}
        env = inherited | settings | {"AIOKT_HOME": home}
        try:
            shared = [] if state_env is None else _state_secret(kubeconfig, f"{namespace}-gateway", state_env)
            subprocess.run([kt, "install", *shared], env=env, stdout=sys.stderr, check=True)
            yield settings
        finally:
            subprocess.run([kt, "uninstall", "--yes"], env=env, capture_output=True)
            for name in namespace, f"{namespace}-gateway":
                api.delete(path_to("Namespace", None, name))


@contextlib.contextmanager
def using_scratch_installation(kubeconfig: Path, state_env: Path) -> Iterator[None]:
    """Point this process at one, from a home of its own."""
    with scratch_installation(kubeconfig, state_env) as settings, tempfile.TemporaryDirectory() as home:
        os.environ.update(settings, AIOKT_HOME=home)
        yield


def _state_secret(kubeconfig: Path, namespace: str, state_env: Path) -> list[str]:
    """Gives the option of `kt install` that names it."""
    create = ["kubectl", f"--kubeconfig={kubeconfig}", f"--namespace={namespace}", "create"]
    for what in ["namespace", namespace], ["secret", "generic", "state", f"--from-env-file={state_env}"]:
        subprocess.run([*create, *what], stdout=sys.stderr, check=True)
    return ["--state-secret", "state"]


def bare_pod_seconds(api: ClusterApi, namespace: str) -> float:
    """From creating a pod of aiokt's default image, with no probe and nothing to do, until it is Ready."""
    container = {
        "name": "idle",
        "image": f"python:{sys.version_info.major}.{sys.version_info.minor}-slim",
        "command": ["sleep", "600"],
        "resources": {"requests": {"cpu": "10m"}},
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"bare-{secrets.token_hex(3)}", "namespace": namespace},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
    }
    start = time.perf_counter()
    api.create(pod)
    try:
        while not is_ready(api.request("GET", path_of(pod))):
            if time.perf_counter() > start + _TIMEOUT:
                raise TimeoutError(f"a bare pod was not ready in {_TIMEOUT:.0f} s")
            time.sleep(0.05)
        return time.perf_counter() - start
    finally:
        api.delete(path_of(pod))

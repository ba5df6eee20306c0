"""Ending the pods of a test's own Installation. All of these block."""

import subprocess
import time

from aiokt._cluster.api import path_to
from aiokt.wire.schema.cluster import GATEWAY_NAME

# PID 1 takes no SIGKILL from inside its container, but the kernel sends one when its CPU time is up.
_KILL = "import resource, time; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0)); time.sleep(60)"


def delete_pod(installation, namespace, name, grace=None):
    api, path = installation.api, path_to("Pod", namespace, name)
    api.delete(path if grace is None else f"{path}?gracePeriodSeconds={grace}")
    while api.find(path):
        time.sleep(0.2)


def _running_gateway(installation):
    while True:
        for pod in installation.api.items("Pod", installation.install_namespace):
            assert pod["metadata"]["name"].startswith(GATEWAY_NAME)
            if any(container["ready"] for container in pod["status"].get("containerStatuses", ())):
                return pod["metadata"]["name"]
        time.sleep(0.2)


def _kubectl(installation, *words):
    place = ["--kubeconfig", installation.kubeconfig, "--namespace", installation.install_namespace]
    return subprocess.run(["kubectl", *place, *words], capture_output=True, text=True)


def stop_cluster_gateway(installation):
    delete_pod(installation, installation.install_namespace, _running_gateway(installation))


def begin_to_stop_cluster_gateway(installation):
    """Gives its pod's name, once it drains."""
    name = _running_gateway(installation)
    installation.api.delete(path_to("Pod", installation.install_namespace, name))
    while "draining" not in (done := _kubectl(installation, "logs", name)).stdout:
        assert done.returncode == 0, done.stderr
    return name


def lose_gateway_data(installation):
    """The next gateway starts as on a new volume, but for its libraries."""
    name = _running_gateway(installation)
    done = _kubectl(installation, "exec", name, "--", "rm", "-rf", "/data/gateway")
    assert done.returncode == 0, done.stderr
    kill_cluster_gateway(installation)


def kill_cluster_gateway(installation):
    """Its pod goes too, or the kubelet would pause for longer after each kill."""
    name = _running_gateway(installation)
    done = _kubectl(installation, "exec", name, "--", "python", "-c", _KILL)
    assert done.returncode == 137, done.stderr  # it went down with the container
    delete_pod(installation, installation.install_namespace, name, 1)

"""What a gateway asks of the API server: at a restart and while idle, with few services and with many.

The server does the counting, under a FlowSchema for the gateway's account. The services are copies of one
whose two pods no node takes, so a small cluster can hold them.
"""

import argparse
import base64
import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import aiokt as kt
from aiokt._cluster.api import ClusterApi, path_to
from aiokt._cluster.rollout import gateway_pods, is_ready, is_stopping
from aiokt.wire.schema.cluster import GATEWAY_NAME, RECORD_PREFIX
from benchmarks.cluster import scratch_installation
from benchmarks.target import echo_sync

_SCHEMAS = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas"
_SETTLED = 10.0  # seconds after the gateway is ready


@contextlib.contextmanager
def counting(api: ClusterApi, home: str) -> Iterator[Callable[[], int]]:
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"]}
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": GATEWAY_NAME, "namespace": home}}
    rule = {"subjects": [account], "resourceRules": [everything | {"clusterScope": True}]}
    spec = {
        "priorityLevelConfiguration": {"name": "workload-low"},
        "matchingPrecedence": 100,
        "rules": [rule],
    }
    api.request("POST", _SCHEMAS, {"metadata": {"name": home}, "spec": spec})

    def count() -> int:
        _, text = api._exchange(api.credentials.get(), "GET", "/metrics")
        pattern = rf'^apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{home}".* (\d+)$'
        return sum(map(int, re.findall(pattern, text.decode(), re.MULTILINE)))

    try:
        yield count
    finally:
        api.delete(f"{_SCHEMAS}/{home}")


def copy_service(api: ClusterApi, namespace: str, original: str, name: str) -> None:
    stored = api.request("GET", path_to("Secret", namespace, RECORD_PREFIX + original))
    document = json.loads(base64.b64decode(stored["data"]["record"]))
    [revision] = document["record"]["revisions"]
    revision["group"], revision["spec"]["pod"] = f"{name}-0123abcd", {"node_selector": {"nowhere": "true"}}
    document["record"] |= {"replicas": 2, "lives": []}
    labels = stored["metadata"]["labels"] | {"aiokt.dev/service": name}
    metadata = {"name": RECORD_PREFIX + name, "namespace": namespace, "labels": labels}
    api.create({"kind": "Secret", "metadata": metadata, "stringData": {"record": json.dumps(document)}})


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the cluster did not get there in ten minutes")
        time.sleep(1)


def restart(api: ClusterApi, home: str) -> None:
    [old] = gateway_pods(api, home)
    api.delete(path_to("Pod", home, old["metadata"]["name"]))
    wait_until(lambda: any(is_ready(pod) and not is_stopping(pod) for pod in gateway_pods(api, home)))
    time.sleep(_SETTLED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--idle", type=float, default=72, help="seconds")
    options = parser.parse_args()
    with scratch_installation(options.kubeconfig) as settings, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(settings, AIOKT_HOME=scratch)
        api, home, namespace = ClusterApi.configured(), kt.config.install_namespace, kt.config.namespace
        original = kt.fn(echo_sync).to(kt.Compute(cpus="10m")).service_name
        with counting(api, home) as count:
            for services in 1, options.services:
                for number in range(1, services):
                    copy_service(api, namespace, original, f"copy-{number}")
                if services > 1:
                    restart(api, home)  # so that it finds them, and makes their objects
                    wait_until(lambda: len(api.items("Pod", namespace)) == 2 * options.services - 1)
                    time.sleep(_SETTLED)
                before = count()
                restart(api, home)
                restarted = count()
                time.sleep(options.idle)
                rate = (count() - restarted) / options.idle
                print(f"{services} services: {restarted - before} requests for a restart, {rate:.2f}/s idle")


if __name__ == "__main__":
    main()

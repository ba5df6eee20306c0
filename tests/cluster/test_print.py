"""`kt install --print`, and the options that `kt install` refuses. Neither needs a cluster."""

import base64
import io
import json
import lzma
import re
import types
import zipfile

import pytest
import yaml

from aiokt._cluster import gateway_pod
from aiokt._cluster.plan import amended, installed_plan
from aiokt._cluster.source import source_parts
from support.command import Kt
from support.groups import manifest


@pytest.fixture
def printed(tmp_path):
    def printed(*arguments):
        return list(yaml.load_all(Kt(tmp_path)("install", "--print", *arguments).stdout, yaml.CSafeLoader))

    return printed


def test_the_manifests_carry_the_source_and_no_secret(printed):
    objects = printed("-n", "ml", "--pull-secret", "registry", "--security-context", '{"runAsUser": 7}')
    assert "Secret" not in {item["kind"] for item in objects}
    assert max(len(json.dumps(item)) for item in objects) < 256 * 1024  # `kubectl apply` can annotate it
    parts = [base64.b64decode(part) for item in objects for part in item.get("binaryData", {}).values()]
    assert parts == source_parts()  # made by another process, at another time
    names = zipfile.ZipFile(io.BytesIO(lzma.decompress(b"".join(parts)))).namelist()
    assert {"aiokt_gateway/__main__.py", "aiokt_pod/__main__.py", "requirements.txt"} <= set(names)
    [config] = [item for item in objects if item["metadata"]["name"] == "aiokt-config"]
    defaults = json.loads(config["data"]["config.json"])["namespaces"]["ml"]
    assert (defaults["pull_secrets"], defaults["security_context"]) == (["registry"], {"runAsUser": 7})


def test_a_ready_image_needs_no_source(printed):
    *others, deployment = printed("--image", "registry.example.com/aiokt:1")
    assert not any("binaryData" in item for item in others)
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/aiokt:1"
    assert container["command"] == ["python", "-m", "aiokt_gateway"]


def test_json_logs_are_asked_for_and_remembered_until_turned_off(printed):
    *others, deployment = printed("--image", "mine", "--json-logs")
    assert "--json-logs" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    [config] = [item for item in others if item["metadata"]["name"] == "aiokt-config"]
    stored = installed_plan(types.SimpleNamespace(find=lambda _: config), "aiokt").gateway
    assert amended(stored, json_logs=None).json_logs and not amended(stored, json_logs=False).json_logs
    assert not re.search("json.logs", json.dumps(printed("--image", "mine")))


def test_the_data_quota_reaches_the_gateway(printed):
    *_, deployment = printed("--image", "mine", "--data-quota", "50Gi")
    assert "--data-quota 50Gi" in " ".join(deployment["spec"]["template"]["spec"]["containers"][0]["args"])


def test_hosts_and_trusted_proxies_reach_the_gateway(printed):
    proxies = "--trusted-proxy", "10.0.0.0/8", "--trusted-proxy", "fd00::1"
    *others, deployment = printed("--image", "mine", "-n", "ml", "--host", "API.example.com.", *proxies)
    arguments = " ".join(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    assert "--trusted-proxies 10.0.0.0/8,fd00::1" in arguments
    [config] = [item for item in others if item["metadata"]["name"] == "aiokt-config"]
    assert json.loads(config["data"]["config.json"])["namespaces"]["ml"]["hosts"] == ["api.example.com"]


def test_the_collector_and_the_access_log_reach_the_gateway(printed):
    given = ["--otlp-endpoint", "http://collector.monitoring:4318", "--trace-ratio", "0", "--access-log"]
    *_, deployment = printed("--image", "mine", *given)
    assert " ".join(given) in " ".join(deployment["spec"]["template"]["spec"]["containers"][0]["args"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--otlp-endpoint", "collector:4318"], "must be a collector's URL"),
        (["--otlp-endpoint", "https://me:hunter2@collector"], "with no login"),
        (["--trace-ratio", "10"], "from 0 to 1"),
        (["--data-quota", "50"], "write a size such as"),
        (["-n", "aiokt"], "services cannot run in 'aiokt'"),
        (["-n", "Team/A"], "cannot name a namespace"),
        (["-n", "a", "-n", "b", "--host", "example.com"], "can belong to one namespace"),
        (["--trusted-proxy", "nginx"], "an address or a network"),
        (["--storage", "lots"], "such as 10Gi"),
        (["--gateways", "3"], "name it with --state-secret"),
        (["--state-secret", "postgresql://me:hunter2@db"], "the name of a Secret"),
        (["--security-context", "[1]"], "must be a JSON object"),
        (["--package-index", "https://me:hunter2@example.com/simple"], "must hold no login"),
    ],
)
def test_bad_options_are_refused(tmp_path, arguments, message):
    error = Kt(tmp_path).refuses("install", "--print", *arguments)
    assert message in error and "hunter2" not in error


def test_only_a_namespace_that_uses_kai_grants_its_pod_groups(printed):
    for system, expected in ("KAI", True), ("kueue", False):
        objects = printed("-n", "ml", "--image", "gateway", "--queue-system", system)
        assert ("podgroups" in str(objects)) == expected and f'"queue_system": "{system.lower()}"' in str(
            objects
        )


def test_network_policies_let_in_the_gateway_and_other_replicas(tmp_path):
    printed = Kt(tmp_path)("install", "--print-network-policies", "-n", "a", "-n", "b").stdout
    first, second = yaml.safe_load_all(printed)
    assert (first["metadata"]["namespace"], second["metadata"]["namespace"]) == ("a", "b")
    replicas, ([gateway], [peers]) = (
        first["spec"]["podSelector"],
        (rule["from"] for rule in first["spec"]["ingress"]),
    )
    assert gateway["podSelector"]["matchLabels"].items() <= gateway_pod.LABELS.items()
    assert gateway["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "aiokt"}
    assert peers == {"podSelector": replicas}
    assert replicas["matchLabels"].items() <= manifest()["spec"]["template"]["metadata"]["labels"].items()

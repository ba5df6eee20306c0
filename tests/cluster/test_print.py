"""`kt install --print`, and the options that `kt install` refuses. Neither needs a cluster."""

import base64
import io
import json
import lzma
import re
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import pytest
import yaml

from aiokt._cluster.bootstrap import kept
from aiokt._cluster.plan import GatewayOptions, amended, installed_plan
from aiokt._cluster.source import source_parts
from aiokt.wire.cluster import NamespaceDefaults


def install(*arguments):
    command = [Path(sys.executable).with_name("kt"), "install", "--print", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def printed(*arguments):
    done = install(*arguments)
    assert done.returncode == 0, done.stderr
    return list(yaml.load_all(done.stdout, yaml.CSafeLoader))


def test_the_manifests_carry_the_source_and_no_secret(scratch_home):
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


def test_a_ready_image_needs_no_source():
    *others, deployment = printed("--image", "registry.example.com/aiokt:1")
    assert not any("binaryData" in item for item in others)
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/aiokt:1"
    assert container["command"] == ["python", "-m", "aiokt_gateway"]


def test_json_logs_are_asked_for_and_remembered_until_turned_off():
    *others, deployment = printed("--image", "mine", "--json-logs")
    assert "--json-logs" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    [config] = [item for item in others if item["metadata"]["name"] == "aiokt-config"]
    stored = installed_plan(types.SimpleNamespace(find=lambda _: config), "aiokt").gateway
    assert amended(stored, json_logs=None).json_logs and not amended(stored, json_logs=False).json_logs
    assert not re.search("json.logs", install("--image", "mine").stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "aiokt"], "services cannot run in 'aiokt'"),
        (["-n", "Team/A"], "cannot name a namespace"),
        (["--storage", "lots"], "such as 10Gi"),
        (["--security-context", "[1]"], "must be a JSON object"),
        (["--package-index", "https://me:hunter2@example.com/simple"], "must hold no login"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    done = install(*arguments)
    assert done.returncode and not done.stdout
    assert message in done.stderr and "hunter2" not in done.stderr


def test_an_option_left_out_is_kept_and_an_empty_one_is_reset():
    before = GatewayOptions(image="mine", storage="1Gi", pull_secrets=["a"], tls_secret="tls")
    after = amended(before, image=None, storage="", pull_secrets=[""], tls_secret="other")
    assert after == GatewayOptions(image="mine", tls_secret="other")


def test_an_empty_security_context_is_a_choice_and_empty_text_undoes_it():
    chosen = amended(NamespaceDefaults(), security_context={})
    assert chosen.security_context == {}
    assert amended(chosen, security_context="").security_context is None


def test_the_pod_keeps_what_it_installed_until_the_content_changes(tmp_path):
    def interrupted(directory):
        (directory / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        kept(tmp_path, b"1", interrupted)
    first = kept(tmp_path, b"1", lambda directory: (directory / "whole").touch())
    assert [path.name for path in kept(tmp_path, b"1", interrupted).iterdir()] == ["whole"]
    second = kept(tmp_path, b"2", lambda directory: None)
    assert second != first and list(tmp_path.iterdir()) == [second]

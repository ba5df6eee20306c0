"""Secrets, from their sources to the worker."""

import json

import pytest

import aiokt as kt
from support.inspector import deploy
from support.trees import write_tree


def test_secrets_arrive_as_variables_and_read_only_files(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "from-env")
    write_tree(tmp_path, {"aws/credentials": "[default]", "tls/key.der": b"\0\xff"})
    secrets = [
        kt.Secret("database", values={"PASSWORD": "hunter2 $(POD_NAME)"}),
        kt.Secret.from_env({"API_KEY": "MY_KEY"}, name="api"),
        kt.Secret("tls", path=tmp_path / "tls", mount_path="/etc/tls"),
        kt.Secret.from_provider("aws", name="cloud", path=tmp_path / "aws"),
    ]
    service = deploy("secretive", secrets=secrets)
    assert service.variables("PASSWORD", "API_KEY") == ["hunter2 $(POD_NAME)", "from-env"]
    assert service.secret_file("tls", "key.der") == (b"\0\xff", False)
    assert service.secret_file("cloud", "credentials") == (b"[default]", False)
    assert "hunter2" not in str(service.service_config)
    if backend == "kubernetes":
        assert service.compute.run_bash("cat ~/.aws/credentials") == [[0, "[default]", ""]]

    pods = service.compute.pod_names()
    assert service.deploy().compute.pod_names() == pods


def test_changing_a_value_needs_override_and_reaches_the_next_deploy(backend):
    kt.Secret("rotated", values={"KEY": "old"}).create()
    assert deploy("rotating", secrets=["rotated"]).variables("KEY") == ["old"]
    with pytest.raises(ValueError, match="override"):
        kt.Secret("rotated", values={"KEY": "new"}).create()
    kt.Secret("rotated", values={"KEY": "new"}, override=True).create()
    assert deploy("rotating", secrets=[kt.Secret.from_name("rotated")]).variables("KEY") == ["new"]


def test_a_missing_secret_is_named(backend):
    assert not kt.Secret("absent").exists()
    with pytest.raises(kt.SecretNotFound, match="absent"):
        deploy("lacking", secrets=["absent"])


def test_the_commands_show_values_only_when_asked(command, monkeypatch):
    monkeypatch.setenv("CLI_KEY", "hunter2")
    made = command("secrets", "create", "cli-made", "-v", "CLI_KEY", "--json")
    assert json.loads(made)["keys"] == ["CLI_KEY"]
    listed = command("secrets", "list", "--prefix", "cli-")
    assert listed.splitlines()[1].split() == ["cli-made", "-", "CLI_KEY", "variables"]
    assert "hunter2" not in made + command("secrets", "describe", "cli-made")
    assert "CLI_KEY=hunter2" in command("secrets", "describe", "cli-made", "--show")
    command("secrets", "delete", "cli-made", "--yes")
    assert not kt.Secret("cli-made").exists()

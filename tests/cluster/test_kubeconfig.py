"""Reading kubeconfigs and running exec plugins, which needs no cluster."""

import asyncio
import json
import subprocess
import sys

import pytest
import yaml

from aiokt._cluster import kubeconfig
from aiokt._cluster.credentials import Credentials
from aiokt._cluster.kubeconfig import load_context
from aiokt.wire.errors import KubernetesCredentialsError
from support.kubeconfigs import ExecPlugin, write_kubeconfig

CLUSTER = {"server": "https://cluster.invalid"}


def authorization(path):
    return Credentials(load_context(str(path), None)).get().headers["Authorization"]


def test_the_first_file_wins_and_paths_are_relative_to_their_own_file(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "token").write_text("from-file\n")
    first = tmp_path / "first"
    first.write_text(json.dumps({"clusters": [{"name": "test", "cluster": {"server": "first.invalid/"}}]}))
    second = write_kubeconfig(tmp_path / "deep" / "second", CLUSTER, {"tokenFile": "token"})
    listed = f"{tmp_path / 'absent'}:{first}:{second}"
    assert load_context(listed, None).server == "https://first.invalid"
    assert authorization(listed) == "Bearer from-file"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_kubeconfig_saved_on_windows(tmp_path, encoding):
    path = write_kubeconfig(tmp_path / "cönfig", CLUSTER, {"token": "t"})
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert authorization(path) == "Bearer t"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("users:\n- user: {token: hunter2\n", "is not valid YAML"),
        ("[hunter2]", "does not hold lists"),
        ("", "no current context"),
        ("current-context: gone\ncontexts: [{name: here, context: {}}]", "no context 'gone'. It has: here"),
        ('current-context: a b\ncontexts: [{name: "a\\_b"}]', r"no context 'a b'. It has: 'a\\xa0b'"),
    ],
)
def test_a_broken_kubeconfig_is_named_but_not_quoted(tmp_path, text, message):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(KubernetesCredentialsError, match=message) as raised:
        load_context(str(path), None)
    assert str(path) in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"auth-provider": {"name": "gcp"}}, "'auth-provider', which aiokt does not support"),
        ({"client-certificate": "absent.pem"}, "cannot read the kubeconfig's client-certificate"),
        ({"client-certificate-data": "AAAA"}, "is unusable"),
        ({"token": "two\nlines"}, "not one line"),
        ({"exec": {"command": "no-such-plugin", "installHint": "Get it from IT."}}, "Get it from IT"),
        ({"exec": {"command": "sh", "args": ["-c", "echo expired >&2; exit 3"]}}, "with 3.*expired"),
        ({"exec": {"command": "echo"}}, "did not print an ExecCredential"),
    ],
)
def test_unusable_credentials_say_why(tmp_path, user, message):
    with pytest.raises(KubernetesCredentialsError, match=message):
        authorization(write_kubeconfig(tmp_path / "config", CLUSTER, user))


@pytest.mark.parametrize(
    ("server", "proxied"),
    [("a.invalid", True), ("b.invalid", False), ("127.0.0.1", False), ("192.0.2.7", False)],
)
def test_the_environments_proxy_is_chosen_as_kubectl_does(tmp_path, monkeypatch, server, proxied):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "b.invalid, 192.0.2.0/24")
    path = write_kubeconfig(tmp_path / "config", {"server": f"https://{server}:6443"}, {})
    assert load_context(str(path), None).proxy == ("http://proxy.invalid:3128" if proxied else None)


def test_a_pods_token_file_is_read_again_when_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.invalid")
    for name, text in {"token": "old", "ca.crt": ""}.items():
        (tmp_path / name).write_text(text)
    context = load_context(None, None)
    assert context.name is None
    credentials = Credentials(context)
    old = credentials.get()
    (tmp_path / "token").write_text("new")
    assert credentials.get() is old
    assert credentials.get(old.obtained).headers == {"Authorization": "Bearer new"}


@pytest.mark.anyio
async def test_a_hundred_callers_who_are_refused_share_one_renewal(tmp_path):
    plugin = ExecPlugin(tmp_path, "old", lifetime=3600)
    credentials = Credentials(load_context(str(write_kubeconfig(tmp_path / "c", CLUSTER, plugin.user)), None))
    refused = credentials.get().obtained
    plugin.issue("new", lifetime=3600)
    renewed = await asyncio.gather(*(asyncio.to_thread(credentials.get, refused) for _ in range(100)))
    assert {each.headers["Authorization"] for each in renewed} == {"Bearer new"}
    assert plugin.runs == 2


def test_a_plugin_is_told_about_the_cluster_when_it_asks(tmp_path):
    script = 'echo "$KUBERNETES_EXEC_INFO" >"$TO"; echo \'{"status": {"token": "t"}}\''
    env = [{"name": "TO", "value": str(tmp_path / "told")}]
    plugin = {"command": "sh", "args": ["-c", script], "env": env, "provideClusterInfo": True}
    assert authorization(write_kubeconfig(tmp_path / "config", CLUSTER, {"exec": plugin})) == "Bearer t"
    assert yaml.safe_load((tmp_path / "told").read_text())["spec"]["cluster"]["server"] == CLUSTER["server"]


def test_with_no_kubeconfig_a_caller_gets_one_message_and_loads_no_kubernetes_library(monkeypatch):
    monkeypatch.setenv("AIOKT_BACKEND", "kubernetes")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    program = """if True:
        import sys, aiokt as kt
        try:
            kt.Fn.from_name("anything")
        except kt.KubernetesCredentialsError as error:
            print(error, "aiohttp" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    [line] = (done.stdout + done.stderr).splitlines()
    assert "there is no kubeconfig" in line and "kt connect" in line and line.endswith("False")

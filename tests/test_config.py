import subprocess
import sys

import pytest

from aiokt._config import Config


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOKT_HOME", str(tmp_path))
    return tmp_path / "config.yaml"


@pytest.fixture
def config(file):
    return Config()


def test_each_source_beats_the_one_before(config, file, monkeypatch):
    assert config.listing()[0] == ("username", None, "default")
    file.write_text("username: file")
    assert config.listing()[0] == ("username", "file", str(file))
    for variable, name in [("KT_USERNAME", "old"), ("AIOKT_USERNAME", "new")]:
        monkeypatch.setenv(variable, name)
        assert config.listing()[0] == ("username", name, variable)
    config.username = "42_Ada/Lovelace_of_London"
    assert config.get("username") == "ada-lovelace-of"
    config.unset("username")
    assert config.username == "new"


def test_write_merges_privately_and_leaves_the_environment_out(config, file, monkeypatch):
    file.write_text("namespace: team\nusername: ada\n")
    monkeypatch.setenv("AIOKT_PREFIX", "ci")
    config.set("token", "0123")
    config.unset("username")
    config.write({"volumes": "a, b", "launch_timeout": "2m"})
    monkeypatch.delenv("AIOKT_PREFIX")
    read = Config()
    assert (read.namespace, read.username, read.prefix, read.token) == ("team", None, None, "0123")
    assert (read.volumes, read.launch_timeout) == (["a", "b"], 120)
    assert file.stat().st_mode & 0o777 == 0o600 and file.read_text().startswith("version: 1\n")
    assert "0123" not in repr(read) + repr(read.listing())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_people_save_them(config, file, encoding):
    file.write_bytes("# café\r\nUsername:\tNo\r\nstream-logs: OFF\r\nvolumes:\r\n\t- a\r\n".encode(encoding))
    assert (config.username, config.stream_logs, config.volumes) == ("no", False, ["a"])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("namspace: a", "did you mean 'namespace'"),
        ("stream_logs: maybe", "true or false, not 'maybe'"),
        ("launch_timeout: -1", "above zero"),
        ("api_url: example.com", "must be a URL"),
        ("version: 2", "upgrade"),
        ("username: bob", "set twice"),
        ("token: 'hunter2", "not valid YAML"),
        ("token: [hunter2]", "one line of text"),
    ],
)
def test_a_bad_file_names_the_line_and_is_never_overwritten(config, file, line, problem):
    file.write_text(text := f"username: ada\n{line}\n")
    for action in (lambda: config.backend, config.write):
        with pytest.raises(ValueError, match=rf"config\.yaml, line 2: .*{problem}") as caught:
            action()
        assert "hunter2" not in str(caught.value)
    assert file.read_text() == text


def test_a_bad_assignment_or_variable_is_named(config, monkeypatch):
    with pytest.raises(AttributeError, match="did you mean 'username'"):
        config.user_name = "ada"
    with pytest.raises(ValueError, match="reserved"):
        config.username = "kt"
    monkeypatch.setenv("AIOKT_BACKEND", "cloud")
    with pytest.raises(ValueError, match="AIOKT_BACKEND: backend must be local or kubernetes"):
        config.get("backend")


def test_on_kubernetes_the_namespace_comes_from_the_context(config, tmp_path):
    (tmp_path / "kube").write_text(
        "current-context: a\ncontexts: [{name: a, context: {namespace: team}}, {name: b, context: {}}]"
    )
    config.kubeconfig = tmp_path / "kube"
    assert config.namespace == "default"
    config.backend = "kubernetes"
    assert config.namespace == "team"
    config.kube_context = "b"
    assert config.namespace == "default"


@pytest.mark.parametrize(
    "text",
    [
        '{\n\t"current-context": "a",\n\t"contexts": [{"name": "a", "context": {"namespace": "team"}}]\n}',
        "current-context:\xa0a\ncontexts: [{name: a, context: {namespace: team}}]",
        "current-context: a\ncontexts: [{name: a, context: {namespace: team}}, {name: b, context: null}]",
    ],
)
def test_any_kubeconfig_that_can_connect_gives_its_namespace(config, tmp_path, text):
    (tmp_path / "kube").write_text(text)
    config.backend, config.kubeconfig = "kubernetes", tmp_path / "kube"
    assert config.namespace == "team"


def test_yaml_is_not_imported_without_a_file(file):
    program = "import sys; from aiokt._config import config; config.listing(); print('yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"

import codecs
import copy
import pickle

import pytest

from aiokt._resources.providers import PROVIDERS
from aiokt._resources.secret import Secret
from aiokt.wire.errors import Error, LimitExceeded, SecretNotFound
from support.trees import write_tree


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for provider in PROVIDERS.values():
        for name in provider.variables:
            monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize("name", Secret.builtin_providers(as_str=True))
def test_every_provider_says_what_it_lacks_and_then_finds_it(name, home, monkeypatch):
    provider, secret = PROVIDERS[name], Secret.from_provider(name.upper())
    with pytest.raises(SecretNotFound, match=(provider.files or provider.variables)[0]):
        secret._read()
    if provider.variables:
        monkeypatch.setenv(provider.variables[0], "key")
        assert secret._read() == ({provider.variables[0]: b"key"}, None)
    else:
        write_tree(home / provider.directory[2:], {provider.files[0]: "key", "unrelated": "x"})
        assert secret._read() == ({provider.files[0]: b"key"}, provider.directory)


@pytest.mark.parametrize("saved", [b"hf_1\n", codecs.BOM_UTF8 + b"hf_1\r\n", "hf_1\r\n".encode("utf-16")])
def test_a_token_file_becomes_the_providers_variable(saved, home):
    (folder := home / ".cache/huggingface").mkdir(parents=True)
    (folder / "token").write_bytes(saved)
    assert Secret(provider="huggingface")._read() == ({"HF_TOKEN": b"hf_1"}, None)


def test_a_damaged_token_file_is_refused(home):
    write_tree(home, {".cache/huggingface/token": "hf_1".encode("utf-16")[:-1]})
    with pytest.raises(ValueError, match="HF_TOKEN from has an unreadable character"):
        Secret(provider="huggingface")._read()


def test_an_empty_token_file_is_refused(home):
    write_tree(home, {".cache/huggingface/token": "\n"})
    with pytest.raises(ValueError, match="HF_TOKEN from is empty"):
        Secret(provider="huggingface")._read()


def test_names_default_to_the_user_and_the_source(monkeypatch):
    monkeypatch.setenv("KT_USERNAME", "sam")
    secrets = [Secret(provider="aws"), Secret.from_path("~/My Key.pem"), Secret.from_env(["DB_URL"])]
    assert [secret.name for secret in secrets] == ["sam-aws", "sam-my-key-pem", "sam-db-url"]


def test_files_and_renamed_variables(home, monkeypatch):
    write_tree(home / "tls", {"cert.pem": "c", "key.pem": "k", "old/key.pem": "o"})
    monkeypatch.setenv("HERE", "v")
    assert Secret.from_path("~/tls")._read() == ({"cert.pem": b"c", "key.pem": b"k"}, "~/.secrets/tls")
    assert Secret.from_env({"THERE": "HERE"})._read() == ({"THERE": b"v"}, None)


@pytest.mark.parametrize(
    "options",
    [
        {"values": {"A B": "hunter2"}},
        {"values": {"A": "hunter2\0"}},
        {"values": {"A": ["hunter2"]}},
        {"values": "hunter2"},
        {"values": {"../up": "hunter2"}, "mount_path": "/etc/x"},
        {"values": {"A": "hunter2"}, "path": "x"},
        {"values": {"A": "hunter2" * 200_000}},
        {"env_vars": ["A=hunter2"]},
        {"env_vars": {"A": "hunter2"}},
    ],
)
def test_errors_never_show_a_value(options):
    with pytest.raises((ValueError, LimitExceeded, SecretNotFound)) as caught:
        Secret("db", **options)._read()
    assert "hunter2" not in str(caught.value)


def test_a_pickle_drops_the_values_and_a_copy_keeps_them():
    secret = Secret("db", values={"A": "hunter2"})
    assert b"hunter2" not in pickle.dumps(secret)
    assert pickle.loads(pickle.dumps(secret)).name == "db"
    assert copy.deepcopy(secret)._read() == secret._read()


def test_a_path_exists_only_in_a_service():
    with pytest.raises(Error, match="inside a service"):
        _ = Secret("db").path

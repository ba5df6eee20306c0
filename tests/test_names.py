import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiokt import _names
from aiokt._config import Config
from aiokt._names import lookup_names, own_names, service_name
from aiokt.wire.schema.checks import check_name
from support.seeded import seeded


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOKT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for variable in _names._BRANCH_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(_names, "config", config := Config())
    config.username = config.prefix = None
    return config


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("my_fn", "my-fn"),
        ("Model", "model"),
        ("main.<locals>.<lambda>", "main-lambda"),
        ("__call__", "call"),
        ("3d", "svc-3d"),
        ("Größe", "gro-e-[0-9a-f]{6}"),
        ("café", "cafe"),
        ("x" * 41, "x{33}-[0-9a-f]{6}"),
    ],
)
def test_a_python_name_becomes_a_label(name, expected):
    assert re.fullmatch(expected, service_name(name))


def test_names_that_lose_characters_stay_apart():
    assert len({service_name(name) for name in ["日本", "中国", "x" * 50 + "a", "x" * 50 + "b"]}) == 4


@pytest.mark.parametrize("prefix", [None, "ada", "p" * 24])
def test_any_name_gives_a_label_that_is_found_again(config, prefix):
    config.prefix = prefix

    @seeded
    @given((st.text() | st.text("ap-_.9", min_size=20, max_size=60)).filter(str.strip))
    def check(name):
        label = service_name(name)
        assert re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", label)
        check_name(label, "the service's name")  # as the gateway will
        assert label == service_name(label) == service_name(service_name(name, prefixed=False))
        assert label == lookup_names(name)[0] == own_names(name)[0]
        assert label.startswith(f"{prefix}-" if prefix else "")

    check()


def test_lookup_order(config, tmp_path, monkeypatch):
    config.username = "ada"
    (tmp_path / ".git").write_text("gitdir: worktree\n")
    (tmp_path / "worktree").mkdir()
    (tmp_path / "worktree" / "HEAD").write_text("ref: refs/heads/fix/Login_page\n")
    assert lookup_names("my_fn") == ["ada-my-fn", "fix-login-page-my-fn", "my-fn"]
    assert own_names("my_fn") == ["ada-my-fn", "my-fn"]
    (tmp_path / "worktree" / "HEAD").write_text("0" * 40)
    assert lookup_names("f") == ["ada-f", "f"]
    monkeypatch.setenv("GITHUB_HEAD_REF", "pr")
    assert lookup_names("f") == ["ada-f", "pr-f", "f"]
    assert lookup_names("f", ["qa", "prod"]) == ["qa-f", "prod-f"]
    assert lookup_names("f", "prod") == ["prod-f"]
    config.prefix = "only"
    assert lookup_names("f") == ["only-f"]

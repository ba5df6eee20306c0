"""Tabs and no-break spaces separate, and a value keeps its own."""

import pytest
import yaml

from aiokt._config import Config
from aiokt._declared import document
from aiokt._kubeconfig import read_kubeconfig
from aiokt._yaml_text import UnreadableLine, yaml_text

VALUES = [
    ('"a\xa0b:\xa0c"', "a\xa0b:\xa0c"),
    ("'\xa0a:\tb -\tc\t'", "\xa0a:\tb -\tc\t"),
    ("a\xa0b", "a\xa0b"),
    ("it's\tplain", "it's\tplain"),
    ("[a,\t'b\tc']", ["a", "b\tc"]),
    ("|\n>>all:\xa0x\t\n>>\tcc\n>>\xa0y", "all:\xa0x\t\n\tcc\n\xa0y\n"),
    ("|\t# a comment\n>>x", "x\n"),
    ("two\n>>lines", "two lines"),
]


@pytest.mark.parametrize("indent", ["  ", "\t"])
@pytest.mark.parametrize("gap", [" ", "\t", "\xa0"])
@pytest.mark.parametrize(("typed", "value"), VALUES)
def test_a_value_is_never_changed(indent, gap, typed, value):
    text = f"top:\n>key:{gap}{typed}\n>next:{gap}1\n".replace(">", indent)
    assert yaml.safe_load(yaml_text(text.encode())) == {"top": {"key": value, "next": 1}}


def test_a_sound_file_is_not_touched():
    text = "a: |2\n  \tcc\n  \xa0x\n  y\nb: 'one\n  \xa0two'  #\ta\xa0comment\n"
    assert yaml_text(text.encode()) == text


def test_a_pasted_script_is_indented_with_spaces():
    text = "a:\n  run: |\n    if x:\n      say('a_b')\n".replace(" ", "\xa0").replace("_", "\xa0")
    assert yaml.safe_load(yaml_text(text.encode()))["a"]["run"] == "if\xa0x:\n  say('a\xa0b')\n"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"a: 1\nb: Z\xfcrich\n", "save the file as UTF-8"),
        ("a: 1\nb: x\ud800y\n".encode("utf-16", "surrogatepass"), "save the file as UTF-8"),
        (b"a:\n\tb: 1\n    c: 2\n", "indented with a tab, and others with spaces"),
    ],
)
def test_what_would_take_a_guess_is_refused(data, problem):
    with pytest.raises(UnreadableLine, match=f"line 2: .*{problem}"):
        yaml_text(data)


def test_every_kind_of_file_keeps_its_values(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOKT_HOME", str(tmp_path))
    path, value = tmp_path / "config.yaml", "a:\xa0b\tc"
    path.write_text(f"kube_context:\xa0'{value}'\xa0# pasted\nvolumes:\n\t- a\n  - b\n \t- c\n", "utf-8")
    assert (Config().kube_context, Config().volumes) == (value, ["a", "b", "c"])
    path.write_text(f"current-context:\xa0'{value}'\n", "utf-8")
    assert read_kubeconfig([str(path)]).current_context == value
    path.write_text(f"a:\xa0'{value}'\nb: no\xa0#5\xa0\n", "utf-8")
    assert document.read(path).value() == {"a": value, "b": "no\xa0#5\xa0"}

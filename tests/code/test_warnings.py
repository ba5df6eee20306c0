"""What is said of files that are sent although git ignores them, and of those that are left out."""

import pytest

from aiokt._code import package_command, package_path
from aiokt.wire.storage.manifest import parse_manifest
from support.trees import write_tree


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return tmp_path / "user"


def packaged(directory):
    return package_command(["python", "main.py"], port=None, health_check=None, directory=directory)


def test_a_rule_from_above_the_root_is_named_and_the_file_is_still_sent(root):
    rules = ".env\n/services/api/cache/\n*.key\n*.pem\n!public.pem\n/top.txt"
    write_tree(root, {".git/HEAD": "", ".gitignore": rules})
    names = "requirements.txt main.py .env cache/a cache/b kept.key public.pem top.txt"
    api = write_tree(root / "services/api", dict.fromkeys(names.split(), "") | {".ktignore": "!kept.key"})
    made = packaged(api)
    [warning] = made.warnings
    assert warning.startswith(
        "sending .env (by the rule '.env'), cache/ (by the rule '/services/api/cache/'), w"
    )
    assert f"{root}/.gitignore" in warning and f"{api}/.ktignore" in warning
    assert ".env" in {entry.path for entry in parse_manifest(made.blobs[made.code.manifest])}
    with pytest.warns(RuntimeWarning, match="sending .env"):  # as for an image's step
        package_path(api)
    write_tree(api, {".ktignore": ".env\n!cache/\n*.key"})
    assert not packaged(api).warnings


@pytest.mark.parametrize("file", ["project/.git/info/exclude", "user/.config/git/ignore", "user/ignored"])
def test_gits_other_ignore_files_are_named_too(root, user, file):
    write_tree(root.parent, {file: ".env", "project/.git/HEAD": "", "project/.env": "", ".gitignore": "*"})
    if file == "user/ignored":
        write_tree(user, {".gitconfig": "[core]\n\texcludesFile = ~/ignored\n"})
    [warning] = packaged(root).warnings
    assert f"/{file} ignores" in warning


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("No module named 'api_pb2'", "'!api_pb2.py' to {}/.ktignore"),
        (
            "cannot import name 'v_pb2' from 'pkg' (/pod/pkg/__init__.py)",
            "{}/.gitignore has the rule '*_pb2.py'",
        ),
        ("No module named 'pkg.generated'", "'!generated/' to {}/pkg/.ktignore"),
        ("[Errno 2] No such file or directory: '/pod/1/data/in/a.csv'", "the rule 'data/'"),
        ("[Errno 2] No such file or directory: './data'", "the rule 'data/'"),
        ("No module named 'other_pb2'", None),
        ("[Errno 2] No such file or directory: 'pkg/absent.csv'", None),
    ],
)
def test_why_something_is_missing(root, message, named):
    names = "pyproject.toml api_pb2.py pkg/v_pb2.py pkg/generated/a.py data/in/a.csv"
    write_tree(root, dict.fromkeys(names.split(), ""))
    write_tree(root, {".gitignore": "*_pb2.py\ndata/", "pkg/.ktignore": "generated"})
    reason = packaged(root).left_out.explain(message)
    assert named.format(root) in reason if named else reason is None


def test_why_a_file_beside_a_lone_script_is_missing(root):
    left_out = packaged(write_tree(root, {"main.py": "", "a.csv": ""})).left_out
    assert "add an empty requirements.txt" in left_out.explain("No such file or directory: 'a.csv'")
    assert left_out.explain("No such file or directory: 'b.csv'") is None

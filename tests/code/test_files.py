"""Which files are sent, and when they are hashed."""

import os
import random
import shutil
import subprocess
import time

import pytest

from aiokt._code import hashes, package_command, package_path
from aiokt.wire.errors import LimitExceeded
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.manifest import MAX_TOTAL_BYTES, parse_manifest
from support.trees import write_tree


def sent(root, *arguments):
    manifest, blobs = package_path(root, *arguments)
    return {entry.path: entry for entry in parse_manifest(blobs[manifest])}


def empty(names):
    return dict.fromkeys(names.split(), "")


@pytest.mark.skipif(not shutil.which("git"), reason="compares with git")
def test_gitignore_means_what_it_means_to_git(root):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", "init", "-q"], cwd=root, env=env, check=True)
    names = ["a.py", "b.txt", "ab", "1", "#x", "!y", "[", "z "]
    write_tree(root, {f"{folder}{name}": "" for folder in ("", "a/", "a/b/", "b/a/c/") for name in names})
    globs = ["a", "b", "*", "**", "*.py", "a*", "?", "[a-b]*", "[!a]*", "[[:digit:]]", r"\#x", r"\!y", r"z\ "]
    rng = random.Random(0)

    def pattern():
        path = "/".join(rng.choices(globs, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!"]) + rng.choice(["", "", "/"]) + path + rng.choice(["", "", "/", " "])

    for _ in range(150):
        rules = {f"{folder}.gitignore": "\n".join(pattern() for _ in range(4)) for folder in ("", "a/")}
        write_tree(root, rules)
        listed = subprocess.check_output(["git", "ls-files", "-oz", "--exclude-standard"], cwd=root, env=env)
        assert set(sent(root)) == set(listed.decode().split("\0")[:-1]), rules


def test_ktignore_outranks_gitignore_and_reaches_into_ignored_directories(root):
    write_tree(root, empty("a.py notes.md w.bin data/big.csv data/in/small.csv data/in/other.csv gen/x.py"))
    write_tree(root, {".gitignore": ".*\n*.bin\ndata/\ngen", ".ktignore": "*.md\n!w.bin\n!data/in/s*\n!gen/"})
    assert set(sent(root)) == {"a.py", "w.bin", "data/in/small.csv", "gen/x.py"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_ignore_files_as_people_save_them(root, encoding):
    rules = "secret\t\r\n.ktignore\r\n[z-a\r\n[z-a]x\r\nclé \r\n"
    write_tree(root, empty("a secret clé") | {".ktignore": rules.encode(encoding)})
    assert set(sent(root)) == {"a"}


def test_an_ignore_file_in_utf_16_with_a_stray_last_byte(root):
    write_tree(root, empty("a secret") | {".ktignore": "secret\n.ktignore\n".encode("utf-16") + b"\n"})
    assert set(sent(root)) == {"a"}


def test_environments_and_our_own_state_stay_behind(root, monkeypatch):
    monkeypatch.setenv("AIOKT_HOME", str(root / "state"))
    write_tree(root, empty("a.py a.pyc .git/HEAD env/pyvenv.cfg env/x conda/conda-meta/x state/token"))
    write_tree(root, empty("pyvenv.cfg lib/python3/site-packages/x.py"))
    assert set(sent(root)) == {"a.py"}


def test_links_are_followed_and_what_is_no_file_is_skipped(root):
    write_tree(root.parent, empty("project/a/x outside/y beside"))
    links = {"out": "../outside", "a/up": "..", "top": "..", "broken": "no", "self": "self", "z": "a/x"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (root / "out" / "back").symlink_to(root)
    os.mkfifo(root / ".gitignore")
    (root / "a/x").chmod(0o755)
    files = sent(root)
    assert {path: entry.executable for path, entry in files.items()} == {
        "a/x": True,
        "z": True,
        "out/y": False,
    }


def test_rsync_filters_outrank_ignore_files(root, monkeypatch):
    write_tree(root, empty("a.py b.txt c.log d/e.py d/f.txt") | {".gitignore": "*.log\n.gitignore"})
    assert set(sent(root, "--include='*/' --include '*.py' --exclude=*")) == {"a.py", "d/e.py"}
    assert set(sent(root, "--include=c.log --exclude=d/")) == {"a.py", "b.txt", "c.log"}
    assert set(sent(root / "c.log")) == {"c.log"}
    with pytest.raises(ValueError, match="'--delete' is not supported"):
        sent(root, "--delete")
    with pytest.raises(FileNotFoundError, match="absent"):
        sent(root / "absent")
    monkeypatch.setenv("KT_RSYNC_FILTERS", "--exclude=*.txt --exclude=*.py")
    assert set(sent(root)) == {"c.log", ".gitignore"}


def test_size_warns_and_then_refuses(root):
    write_tree(root, empty("pyproject.toml weights.bin"))
    os.truncate(root / "weights.bin", 101 << 20)
    [warning] = package_command(["true"], port=None, health_check=None, directory=root).warnings
    assert "weights.bin (101.0 MiB)" in warning
    os.truncate(root / "weights.bin", MAX_TOTAL_BYTES + 1)
    with pytest.raises(LimitExceeded, match=r"32 GiB.*weights\.bin"):
        sent(root)
    (root / "weights.bin").unlink()


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], hashes.digest_of_file
    monkeypatch.setattr(
        hashes, "digest_of_file", lambda path: names.append(os.path.basename(path)) or real(path)
    )
    return names


def test_only_changed_files_are_hashed_again_even_by_a_new_process(root, hashed, monkeypatch):
    write_tree(root, {"a": "1", "b": "1"})
    monkeypatch.setattr(time, "time_ns", lambda: 2**62)
    sent(root)
    hashes._load.cache_clear()
    write_tree(root, {"b": "22"})
    assert sent(root)["b"].digest == digest_of(b"22")
    assert sorted(hashed) == ["a", "b", "b"]

    [cache] = (root.parent / "home" / "hashes").iterdir()
    cache.write_text('{"version": 1, "fi')
    hashes._load.cache_clear()
    assert sent(root)["a"].digest == digest_of(b"1")


def test_a_file_changed_within_the_clocks_tick_is_not_trusted(root, hashed, monkeypatch):
    write_tree(root, {"a": "1"})
    monkeypatch.setattr(time, "time_ns", lambda: (root / "a").stat().st_ctime_ns + 1_000_000)
    sent(root)
    sent(root)
    assert hashed == ["a", "a"]


@pytest.mark.parametrize(
    ("marker", "command", "expected", "paths"),
    [
        ("setup.py", "python app.py", "setup.py web/app.py web/util.py web/page.html", ("web", ".")),
        ("other", "python app.py", "app.py util.py", (".",)),
        ("other", "uvicorn app:app", "app.py util.py page.html", (".",)),
    ],
)
def test_a_command_brings_its_project_or_else_what_it_may_need(root, marker, command, expected, paths):
    write_tree(root, empty(f"{marker} web/util.py web/page.html") | {"web/app.py": "import util"})
    made = package_command(command.split(), port=80, health_check="/up", directory=root / "web")
    assert {entry.path for entry in parse_manifest(made.blobs[made.code.manifest])} == set(expected.split())
    assert (made.code.target.command, made.code.import_paths) == (tuple(command.split()), paths)

"""How a pod turns a manifest and its blobs into a directory."""

import py_compile

import pytest

from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt.wire.storage.manifest import Entry, pack_manifest
from aiokt_pod.code.checkout import Checkouts, unpack
from support.trees import read_tree, write_tree


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(tmp_path / "blobs", durable=False)


@pytest.fixture
def checkouts(tmp_path, blobs):
    return Checkouts(tmp_path / "code", blobs)


def upload(blobs, files):
    entries = [
        Entry(path, digest_of(text.encode()), len(text), path == "run") for path, text in files.items()
    ]
    manifest = pack_manifest(entries)
    blobs.write(
        "test", [[digest_of(data), 0, data, True] for data in [manifest, *map(str.encode, files.values())]]
    )
    return digest_of(manifest)


def test_a_revision_shares_only_unchanged_files_and_their_bytecode(blobs, checkouts):
    old = checkouts.create("1", upload(blobs, {"p/same.py": "1", "p/edit.py": "1", "p/gone.py": "1"}))
    for source in old.rglob("*.py"):
        py_compile.compile(source)
    new = checkouts.create("2", upload(blobs, {"p/same.py": "1", "p/edit.py": "2", "run": ""}))
    assert (new / "p/same.py").samefile(old / "p/same.py")
    assert [path.name.partition(".")[0] for path in new.rglob("*.pyc")] == ["same"]
    assert (old / "p/edit.py").read_text() == "1"
    checkouts.remove("1")
    assert not old.exists() and not (new / "p/gone.py").exists()
    assert (new / "p/edit.py").read_text() == "2" and (new / "run").stat().st_mode & 0o111


def test_what_user_code_does_reaches_neither_blobs_nor_the_next_revision(blobs, checkouts):
    files = {"written": "1", "deleted": "1", "untouched": "1"}
    manifest = upload(blobs, files)
    old = write_tree(checkouts.create("1", manifest), {"written": "X", "made/file": ""})
    (old / "deleted").unlink()
    (old / "made").chmod(0o500)
    assert read_tree(checkouts.create("2", manifest)) == files
    assert (checkouts.create("1", manifest) / "written").read_text() == "X"
    checkouts.remove("1")
    assert not old.exists()


def test_what_was_linked_ahead_gives_way_to_every_edit_and_every_write(blobs, checkouts):
    same = {f"many/{number}.py": "" for number in range(500)}
    before = {"edited": "1", "written": "1", "gone/deep/a": "", "turns/a": "", "early/written": "1"}
    old = write_tree(checkouts.create("1", upload(blobs, same | before)), {"early/written": "X"})
    checkouts.link_ahead()
    ahead = (old.parent / ".ahead").stat().st_ino
    write_tree(old, {"written": "X", "made": ""})
    files = same | {"edited": "2", "written": "1", "turns": "a file", "new/a": ""}
    new = checkouts.create("2", upload(blobs, files))
    assert new.stat().st_ino == ahead and read_tree(new) == files
    assert {each.name for each in new.iterdir() if each.is_dir()} == {"many", "new"}


def test_a_failure_leaves_nothing(blobs, checkouts, tmp_path):
    manifest = upload(blobs, {"a": "1", "b": "2"})
    blobs.path(digest_of(b"2")).unlink()
    with pytest.raises(FileNotFoundError):
        checkouts.create("1", manifest)
    with pytest.raises(ValueError, match="leaves its directory"):
        checkouts.create("1", upload(blobs, {"../escaped": ""}))
    with pytest.raises(ValueError, match="plain directory name"):
        checkouts.remove("..")
    assert list((tmp_path / "code").iterdir()) == []
    assert list(checkouts.create("1", None).iterdir()) == []


def test_unpack_merges_into_a_directory(blobs, tmp_path):
    write_tree(tmp_path / "out", {"kept": "old", "d/replaced": "old"})
    unpack(blobs, upload(blobs, {"d/replaced": "new", "e/added": "new"}), tmp_path / "out")
    assert read_tree(tmp_path / "out") == {"kept": "old", "d/replaced": "new", "e/added": "new"}


def test_a_merge_keeps_what_either_version_wrote_unless_it_is_in_the_way(blobs, checkouts):
    old = checkouts.create("1", upload(blobs, {"a.py": "1"}))
    write_tree(old, {"was_file": "", "was_folder/inner": "", "other": "stays"})
    files = {"a.py": "2", "was_file/inner": "2", "was_folder": "2"}
    write_tree(checkouts.create("2", upload(blobs, files)), {"was_file/made": "new", "other": "goes"})
    checkouts.merge("1", "2")
    assert read_tree(old) == files | {"other": "stays", "was_file/made": "new"}

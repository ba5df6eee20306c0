import os
import random

import pytest

from aiokt._resources.trees import BATCH_BYTES, TreeWriter, read_tree
from support.trees import write_tree


def transfer(source, writer, boundary=None):
    for batch in read_tree(source, boundary):
        assert sum(len(data) for _, _, data in batch) <= 2 * BATCH_BYTES
        writer.write(batch)
    writer.close()


def listing(root):
    return {
        str(path.relative_to(root)): (path.is_file() and path.read_bytes(), os.access(path, os.X_OK))
        for path in root.rglob("*")
    }


def test_a_tree_arrives_as_it_was(tmp_path):
    write_tree(
        source := tmp_path / "source", {"empty": "", "données/ü.txt": "é", "run.sh": "ls", ".git/HEAD": "x"}
    )
    (source / "run.sh").chmod(0o755)
    (source / "hollow").mkdir()
    for size in (BATCH_BYTES, 2 * BATCH_BYTES + 1):
        (source / str(size)).write_bytes(random.Random(size).randbytes(size))
    transfer(source, TreeWriter(tmp_path / "copy", "source"))
    assert listing(tmp_path / "copy") == listing(source)


def test_a_lone_file_goes_into_a_folder_or_takes_the_new_name(tmp_path):
    write_tree(tmp_path, {"a": "1", "folder/other": ""})
    transfer(tmp_path / "a", TreeWriter(tmp_path / "folder", "a"))
    transfer(tmp_path / "a", TreeWriter(tmp_path / "new/b", "a"))
    assert (tmp_path / "folder/a").read_text() == (tmp_path / "new/b").read_text() == "1"


def test_a_broken_transfer_keeps_the_old_file(tmp_path):
    write_tree(tmp_path, {"a": "old"})
    writer = TreeWriter(tmp_path, "")
    writer.write([(b"a", "more", b"new")])
    writer.close()
    assert listing(tmp_path) == {"a": (b"old", False)}


def test_links_are_followed_but_not_in_circles_or_out_of_bounds(tmp_path):
    write_tree(tmp_path, {"volume/a": "1", "private": "2"})
    volume = tmp_path / "volume"
    for name, target in {"alias": "a", "circle": ".", "broken": "nowhere"}.items():
        (volume / name).symlink_to(target)
    transfer(volume, TreeWriter(tmp_path / "copy", ""), volume)
    assert listing(tmp_path / "copy") == {"a": (b"1", False), "alias": (b"1", False)}
    (volume / "leak").symlink_to("../private")
    with pytest.raises(ValueError, match=r"leak.* leads outside"):
        list(read_tree(volume, volume))


@pytest.mark.parametrize("name", ["../outside/x", "link/x", "{}/outside/x"])
def test_nothing_is_written_outside_the_destination(name, tmp_path):
    write_tree(tmp_path, {"copy/a": "", "outside/b": ""})
    (tmp_path / "copy/link").symlink_to("../outside")
    with pytest.raises(ValueError, match="leads outside"):
        TreeWriter(tmp_path / "copy", "").write([(name.format(tmp_path).encode(), "file", b"")])
    assert os.listdir(tmp_path / "outside") == ["b"]

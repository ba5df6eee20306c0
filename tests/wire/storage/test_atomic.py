import subprocess
import sys

from aiokt.wire.storage.atomic import write_atomically


def test_replaces_privately_and_creates_the_directory(tmp_path):
    path = tmp_path / "new" / "record"
    write_atomically(path, b"one")
    assert path.stat().st_mode & 0o777 == 0o600
    write_atomically(str(path), b"two", mode=0o644, durable=False)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"two", 0o644)
    assert list(path.parent.iterdir()) == [path]


def test_running_out_of_room_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "record"
    path.write_bytes(b"old")
    program = (
        "import resource, sys; from aiokt.wire.storage.atomic import write_atomically;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); write_atomically(sys.argv[1], bytes(100))"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True)
    assert b"File too large" in done.stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_crash_in_mid_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "record"
    path.write_bytes(b"old")
    program = (
        "import os, sys; from aiokt.wire.storage.atomic import replacing\n"
        "with replacing(sys.argv[1], mode=0o600, durable=True) as f: f.write(b'half'); f.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 9
    assert path.read_bytes() == b"old"

"""How the gateway's pod installs itself, which needs no cluster."""

import contextlib
import io
import lzma
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from aiokt._cluster import bootstrap
from aiokt._cluster.bootstrap import kept


def test_the_pod_keeps_what_it_installed_until_the_content_changes(tmp_path):
    def interrupted(directory):
        (directory / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        kept(tmp_path, b"1", interrupted)
    first = kept(tmp_path, b"1", lambda directory: (directory / "whole").touch())
    assert [path.name for path in kept(tmp_path, b"1", interrupted).iterdir()] == ["whole"]
    second = kept(tmp_path, b"2", lambda directory: None)
    assert second != first and list(tmp_path.iterdir()) == [second]


@contextlib.contextmanager
def pod(directory, release):
    """Bootstraps a gateway that names its release and then runs until its input ends."""
    here, archive = directory / release, io.BytesIO()
    here.mkdir()
    kept(directory / "volume/libraries", sysconfig.get_config_var("SOABI").encode(), lambda _: None)  # no pip
    with zipfile.ZipFile(archive, "w") as source:
        source.writestr("requirements.txt", "")
        source.writestr(
            "aiokt_gateway.py", f"import colorsys, sys; print({release!r}, flush=True); sys.stdin.read()"
        )
    (here / "part-000").write_bytes(lzma.compress(archive.getvalue()))
    command = [sys.executable, shutil.copy(bootstrap.__file__, here), directory / "volume", "aiokt_gateway"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_second_pod_touches_nothing_until_the_first_gateway_is_gone(tmp_path):
    with pod(tmp_path, "old") as first:
        assert first.stdout.readline() == "old\n"
        sources = os.listdir(tmp_path / "volume/source")
        with pod(tmp_path, "new") as second, pod(tmp_path, "unwanted") as third:
            for waiting in second, third:
                assert waiting.stdout.readline().startswith("Waiting for the gateway that is using")
            assert os.listdir(tmp_path / "volume/source") == sources
            third.terminate()
            assert third.wait() == 0
            first.kill()
            assert second.stdout.readline() == "new\n"


def test_the_volume_keeps_bytecode_for_the_standard_library_and_the_present_source(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for release in "old", "new":
        with pod(tmp_path, release) as gateway:
            assert gateway.stdout.readline() == f"{release}\n"
    compiled = [path.name.partition(".")[0] for path in (tmp_path / "volume").rglob("*.pyc")]
    assert (compiled.count("colorsys"), compiled.count("aiokt_gateway")) == (1, 1)

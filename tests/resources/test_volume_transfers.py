"""The client's transfers against the volume's service, which runs in this process."""

import contextlib
import json
import os
import random

import pytest
import typer
from typer.testing import CliRunner

import aiokt as kt
from aiokt._client import volumes
from aiokt._resources.transfer import VolumeFiles
from aiokt.cli import volumes as commands
from aiokt.wire.data import file_reading
from aiokt.wire.storage import listing
from aiokt.wire.storage.listing import CHUNK_BYTES
from support.folders import contents, make

pytestmark = pytest.mark.anyio

VOLUME = kt.Volume("scratch")
BIG = random.Random(0).randbytes(6 * CHUNK_BYTES)
TREE = {"empty": b"", "données/ü.txt": b"u", "run.sh*": b"ls", "hollow": None, ".git/HEAD": b"x"}


class FirstRelease:
    def __init__(self, volume):
        self._files = VolumeFiles(volume)

    def path(self):
        return self._files.path()

    def receive(self, destination, name, batch):
        self._files.receive(destination, name, batch)

    def send(self, source):
        yield from self._files.send(source)


def serve(monkeypatch, service):
    @contextlib.asynccontextmanager
    async def serving(volume):
        files = kt.testing.handle(service, init_args={"volume": volume.name})
        try:
            await files.path()
            yield files
        finally:
            await files.teardown()

    monkeypatch.setattr(volumes, "_serving", serving)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (root := tmp_path / "volume").mkdir()
    monkeypatch.setenv("AIOKT_VOLUMES", json.dumps({VOLUME.name: str(root)}))
    serve(monkeypatch, VolumeFiles)
    return root


class Sent(list):
    fails_at = None


@pytest.fixture
def sent(monkeypatch):
    """The size of each chunk that either end sends. It cannot send the one that it `fails_at`."""
    sent, read_chunk = Sent(), file_reading.LocalFiles.read_chunk

    def counted(files, digest):
        if (data := read_chunk(files, digest)) == sent.fails_at:
            raise ConnectionError("cut")
        sent.append(len(data))
        return data

    monkeypatch.setattr(file_reading.LocalFiles, "read_chunk", counted)
    return sent


@pytest.fixture(params=["upload", "download"])
def way(request, root, tmp_path):
    """A source, its copy, and what copies it."""
    if request.param == "upload":
        return tmp_path / "here", root / "there", lambda: VOLUME.upload_async(tmp_path / "here", "there")
    return root / "there", tmp_path / "here", lambda: VOLUME.download_async("there", tmp_path / "here")


async def test_only_what_has_changed_travels(way, sent):
    source, copy, transfer = way
    make(source, TREE | {"big": BIG})
    make(copy, {"other": b"stays"})
    await transfer()
    assert contents(copy) == contents(source) | {"other": b"stays"}
    sent.clear()
    await transfer()
    assert sent == []
    make(source, {"big": BIG[:-1] + b"!"})
    make(copy, {"run.sh*": b"rm"})
    await transfer()
    assert sorted(sent) == [2, CHUNK_BYTES]
    assert contents(copy) == contents(source) | {"other": b"stays"}


async def test_an_interrupted_transfer_keeps_the_old_file_and_goes_on(way, sent):
    source, copy, transfer = way
    make(source, {"big": BIG})
    make(copy, {"big": b"old"})
    sent.fails_at = BIG[-CHUNK_BYTES:]  # which is asked for only once others have been written
    with pytest.raises(ConnectionError, match="cut"):
        await transfer()
    assert (copy / "big").read_bytes() == b"old"
    sent.fails_at = None
    sent.clear()
    await transfer()
    assert contents(copy) == {"big": BIG}
    assert 0 < len(sent) < 6


@pytest.mark.parametrize("cause", ["earlier release", "many files"])
async def test_all_is_sent_where_a_listing_cannot_be(way, cause, sent, monkeypatch):
    source, copy, transfer = way
    if cause == "earlier release":
        serve(monkeypatch, FirstRelease)
        with pytest.raises(kt.VersionMismatchError, match="kt install"):
            await VOLUME.ls_async()
    else:
        monkeypatch.setattr(listing, "MAX_FILES", 2)
    make(source, TREE)
    await transfer()
    assert (contents(copy), sent) == (TREE, [])


async def test_links_are_followed_at_both_ends_but_not_out_of_the_copy(way, tmp_path):
    source, copy, transfer = way
    make(source, {"a": b"1", "alias": "a", "circle": ".", "broken": "nowhere", "folder/b": b"2"})
    make(copy, {"real": None, "folder": "real"})
    await transfer()
    assert contents(copy) == {"a": b"1", "alias": b"1", "folder": "real", "real/b": b"2"}
    make(tmp_path, {"outside": None})
    make(source, {"leak/c": b"3"})
    make(copy, {"leak": str(tmp_path / "outside")})
    with pytest.raises(ValueError, match="leads outside"):
        await transfer()
    assert os.listdir(tmp_path / "outside") == []


async def test_a_lone_file_goes_into_a_folder_and_no_folder_takes_a_files_place(root, tmp_path):
    make(tmp_path, {"a": b"1", "folder/b": b"2", "hollow": None})
    for source, dest in ("a", "."), ("a", "new/name"), ("hollow", "."), ("hollow", None):
        await VOLUME.upload_async(tmp_path / source, dest)
    with pytest.raises(NotADirectoryError):
        await VOLUME.upload_async(tmp_path / "folder", "a")
    assert contents(root) == {"a": b"1", "new/name": b"1", "hollow": None}
    assert await VOLUME.download_async("new/name", tmp_path / "folder") == tmp_path / "folder/name"
    assert contents(tmp_path / "folder") == {"b": b"2", "name": b"1"}


async def test_listing_and_removing_stay_inside_the_volume(root, tmp_path):
    make(tmp_path, {"private/secret": b"s"})
    make(root, {"a": b"12", "folder/b": b"", "leak": "../private"})
    assert (await VOLUME.ls_async())[:2] == [
        {"name": "a", "is_directory": False, "size": 2},
        {"name": "folder/", "is_directory": True, "size": None},
    ]
    assert await VOLUME.ls_async("folder/") == await VOLUME.ls_async("folder/b")
    with pytest.raises(ValueError, match="leads outside"):
        await VOLUME.ls_async("leak")
    with pytest.raises(ValueError, match="leads outside"):
        await VOLUME.rm_async("leak/secret")
    with pytest.raises(ValueError, match="leads outside"):
        await VOLUME.download_async(".", tmp_path / "copy")
    with pytest.raises(IsADirectoryError, match="recursive=True"):
        await VOLUME.rm_async("folder")
    with pytest.raises(FileNotFoundError, match="absent"):
        await VOLUME.rm_async("absent")
    for path in "folder", "leak/":
        await VOLUME.rm_async(path, recursive=True)
    assert (contents(root), contents(tmp_path / "private")) == ({"a": b"12"}, {"secret": b"s"})


def test_the_commands_list_and_remove(root, monkeypatch):
    def command(*words):
        result = CliRunner().invoke(app, ["volumes", *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.setattr(commands, "_existing", kt.Volume)
    commands.register(app := typer.Typer())
    make(root, {"a": b"12", "folder/b": b""})
    assert [line.split()[0] for line in command("ls", VOLUME.name).splitlines()] == ["NAME", "a", "folder/"]
    command("rm", VOLUME.name, "folder", "-r")
    assert json.loads(command("ls", VOLUME.name, "--json")) == [
        {"name": "a", "is_directory": False, "size": 2}
    ]

"""`kt.put`, `get`, `ls` and `rm` as users call them, and as commands."""

import asyncio
import os
import re
import subprocess
import sys

import numpy
import pytest

import aiokt as kt
from aiokt._client.console import transfers
from aiokt._client.keys import getting, putting
from support.command import Kt
from support.folders import contents, make
from support.sharers import noise

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("machine")]

OUT = {"a.csv": b"a", "b.txt": b"b", "sub/c.csv": b"c", "sub/run*": b"", "sub/up": "../a.csv", "void": None}


def under(folder, entries):
    return {f"{folder}/{name}": entry for name, entry in entries.items()}


@pytest.fixture(autouse=True)
async def here(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, under("out", OUT) | {"f.bin": b"f"}))
    yield
    await kt.rm_async("k", prefix=True)


@pytest.fixture
def got(tmp_path_factory):
    async def get(key, **options):
        await kt.get_async(key, dest := tmp_path_factory.mktemp("got") / "made", **options)
        return contents(dest)

    return get


async def names(key):
    return [entry["name"] for entry in await kt.ls_async(key)]


@pytest.mark.parametrize(
    ("src", "options", "expected"),
    [
        ("f.bin", {}, {"k": b"f"}),
        ("f.bin", {"contents": True}, {"k/f.bin": b"f"}),
        ("out/", {}, under("k/out", OUT)),
        ("out", {"contents": True}, under("k", OUT)),
        ("out/void", {"contents": True}, {"k": None}),
        (["out", "f.bin"], {}, under("k/out", OUT) | {"k/f.bin": b"f"}),
        (["out", "f.bin"], {"contents": True}, under("k", OUT) | {"k/f.bin": b"f", "k/sub/up": b"a"}),
        ("out", {"filter_options": "--include='*.csv' --exclude='*'"}, {"k/out/a.csv": b"a"}),
    ],
)
async def test_where_a_put_goes(got, src, options, expected):
    await kt.put_async("/k/", src, **options)
    assert await got("k") == expected


async def test_parts_of_a_folder_are_listed_got_merged_and_removed(got, tmp_path):
    await kt.put_async(["k/1", "k/2"], ["out", "f.bin"], contents=True)
    assert await kt.ls_async() == [{"name": "k/", "is_directory": True, "locale": "store"}]
    assert await names("k/1") == ["a.csv", "b.txt", "sub/", "void/"]
    assert await got(["k/1/b.txt", "k/2"]) == {"b.txt": b"b", "2/f.bin": b"f"}
    assert await got("k/1/sub", contents=True) == {"c.csv": b"c", "run*": b"", "up": b"a"}
    assert await got("k", filter_options="--exclude=sub/ --exclude=*.txt --exclude=/k/2") == {
        "k/1/a.csv": b"a",
        "k/1/void": None,
    }
    await kt.put_async("k/1", make(tmp_path / "more", {"a.csv": b"new", "void/x": b"x"}), contents=True)
    with pytest.raises(kt.DataStoreError, match="recursive=True"):
        await kt.rm_async("k/1/sub")
    await kt.rm_async(["k/1/sub", "k/1/b.txt", "k/none"], recursive=True)
    await kt.put_async("k/22", "f.bin")
    await kt.rm_async("k/2/", prefix=True)
    await asyncio.to_thread(kt.get, "k")
    assert contents(tmp_path / "k") == {"1/a.csv": b"new", "1/void/x": b"x", "22": b"f"}
    assert await names("k/2") == []
    with pytest.raises(kt.DataStoreError, match="no key 'k/1/b"):
        await got("k/1/b.txt")


async def test_a_file_is_not_taken_for_a_folder_that_holds_only_it(got):
    await kt.put_async("k", "f.bin")
    with pytest.raises(kt.DataStoreError, match="not a folder"):
        await kt.put_async("k", ["f.bin"])
    await kt.put_async("k", ["f.bin"], force=True)
    assert await got("k") == {"k/f.bin": b"f"}


async def test_what_an_unfinished_get_has_left_is_never_put(got, tmp_path):
    await kt.put_async("k", [make(tmp_path / "half", {"a": b"a", ".lock.aiokt-part": b""})], contents=True)
    assert await got("k") == {"k/a": b"a"}


async def test_a_key_is_never_a_path(got):
    await kt.put_async("k/../../f", "f.bin")
    assert await got("k/../../f") == await got("k/../..", contents=True) == {"f": b"f"}
    with pytest.raises(NotADirectoryError, match="folder to write into"):
        await kt.get_async("k/../../f", "f.bin")
    for key in "k", "k/../..":
        with pytest.raises(kt.DataStoreError, match="would leave its folder"):
            await got(key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("k", "nothing"), "Could not locate path to sync up"),
        (("/", "out"), "is empty"),
        (("k\0", "out"), "character"),
        (("k" * 1025, "out"), "longer than"),
        ((["k", "l"], ["out"]), "one each"),
        (("k", ["out/sub", "sub"]), "Could not locate"),
        (("k", {"no": "tensor"}), "must be a path, a tensor"),
        (("k", "out", "local"), "only inside a service"),
        (("k", "out", "pod"), "locale must be"),
        (("k", "out", "store", {"timeout": 1}), "BroadcastWindow"),
    ],
)
async def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        await kt.put_async(*arguments)


async def test_a_put_resumes_after_its_driver_was_killed_and_only_changes_travel(tmp_path, got, capsys):
    (tmp_path / "f.bin").write_bytes(data := noise(12 << 20))
    dying = """if True:
        import os, aiokt as kt
        from aiokt._client.console.transfers import TransferProgress
        from aiokt.wire.data import batches
        batches.AT_ONCE = 1
        TransferProgress.step = lambda _, verb: lambda left: (verb, left) == ("sent", 4 << 20) and os._exit(7)
        kt.put("k", "f.bin")"""
    assert await asyncio.to_thread(subprocess.call, [sys.executable, "-c", dying]) == 7
    assert await names("k") == []
    await kt.put_async("k", "f.bin", verbose=True)
    await kt.get_async("k", verbose=True)
    (tmp_path / "f.bin").write_bytes(data + b"more")
    await kt.put_async("k", "f.bin", verbose=True)
    await kt.get_async("k", verbose=True)
    moved = re.findall(r"12.0 MiB, (.*), in ", capsys.readouterr().err)
    assert moved == ["4.0 MiB sent", "12.0 MiB fetched", "4 B sent", "4 B fetched"]
    assert (tmp_path / "k").read_bytes() == data + b"more"


async def test_a_key_that_is_removed_during_a_read_is_still_read_whole(got, monkeypatch):
    await kt.put_async("k", "out", contents=True)
    open_object = getting.open_object

    async def open_late(*arguments):
        await kt.rm_async("k", recursive=True)
        return await open_object(*arguments)

    monkeypatch.setattr(getting, "open_object", open_late)
    assert await got("k", contents=True) == OUT


async def test_a_put_and_a_get_go_on_when_the_gateway_is_killed(machine, got, monkeypatch):
    def after_a_kill(work):
        async def late(*arguments):
            await machine.replace_gateway()
            return await work(*arguments)

        return late

    monkeypatch.setattr(putting, "upload", after_a_kill(putting.upload))
    await kt.put_async("k", "out", contents=True)
    monkeypatch.setattr(getting, "open_object", after_a_kill(getting.open_object))
    assert await got("k", contents=True) == OUT


async def test_arrays_are_filled_in_place(got, monkeypatch):
    state = {"w": numpy.arange(6.0).reshape(2, 3), "step": 7}
    await kt.put_async(["k/policy", "k/file"], [state, "f.bin"])
    dest = {"w": (held := numpy.zeros((2, 3))), "step": 0}
    await kt.get_async("k/policy", dest)
    assert (held == state["w"]).all() and dest["step"] == 7
    with pytest.raises(ValueError, match="does not fit"):
        await kt.get_async("k/policy", numpy.zeros(6))
    with pytest.raises(kt.DataStoreError, match="folder's path"):
        await kt.get_async("k/file", dest)
    with pytest.raises(kt.DataStoreError, match="'k/policy' holds tensors"):
        await got("k")
    assert await got("k", filter_options="--exclude=policy") == {"k/file": b"f"}

    upload, changing = putting.upload, numpy.ones(100_000)
    monkeypatch.setattr(putting, "upload", lambda *arguments: changing.fill(2) or upload(*arguments))
    with pytest.raises(kt.DataStoreError, match="changed while"):
        await kt.put_async("k/policy", changing)


async def test_in_a_window_each_reader_gets_each_version():
    window = kt.BroadcastWindow(world_size=3)

    async def write():
        for version in range(3):
            await kt.put_async("k", numpy.full(2, version), broadcast=window)

    async def read():
        dest = numpy.full(2, -1)
        return [await kt.get_async("k", dest, broadcast=window) or dest[0] for _ in range(3)]

    assert await asyncio.gather(read(), read(), write()) == [[0, 1, 2], [0, 1, 2], None]
    await kt.get_async("k", numpy.full(2, -1), broadcast=kt.BroadcastWindow(timeout=0.05, world_size=9))
    await kt.put_async("k2", "f.bin", broadcast=window)  # for files nobody waits
    with pytest.raises(ValueError, match="never close"):
        kt.BroadcastWindow(group_id="g")


async def test_a_long_transfer_shows_how_far_it_is(monkeypatch):
    lines, shown = [], asyncio.Event()
    monkeypatch.setattr(transfers, "can_redraw", lambda: False)
    monkeypatch.setattr(transfers, "_LINE_EVERY", 0)
    monkeypatch.setattr(transfers, "notice", lambda line: lines.append(line) or shown.set())
    with transfers.TransferProgress("put k", verbose=False) as progress:
        hear = progress.step("sent")
        hear(3 << 30), hear(1 << 30)
        await shown.wait()
    assert re.fullmatch(r"put k: 2.0 GiB of 3.0 GiB sent, .*/s, .* left", lines[0])


async def test_the_commands(tmp_path):
    command = Kt(tmp_path)
    command("put", "k", "--src", "out", "--contents", "--include", "a.csv", "--exclude", "*.csv")
    assert command("ls", "k/sub").stdout == "run\nup\n"
    command("get", "k/a.csv", "--dest", "new")
    assert os.listdir("new") == ["a.csv"]
    assert command.json("ls", "--usage")["quota"] == 200 << 20
    assert "has keys, which no backup holds" in command("backup", "saved.zip").stderr
    command("rm", "-r", "k")
    assert "no key 'k'" in command.refuses("rm", "k", code=1)

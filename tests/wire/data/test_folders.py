"""Folders into listings and back, with a dictionary for a store."""

import asyncio
import os
import random

import pytest

import aiokt as kt
from aiokt.wire.data import file_writing
from aiokt.wire.data.file_reading import list_files
from aiokt.wire.data.file_writing import write_files
from aiokt.wire.data.reading import ChunkReader, ChunkSource
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing
from support.folders import contents, make

pytestmark = pytest.mark.anyio
A, B, C = (random.Random(seed).randbytes(CHUNK_BYTES) for seed in range(3))


class Stored:
    def __init__(self, files):
        self.items = Listing.parse(files.listing.pack()).items
        self.chunks = {digest: files.read_chunk(digest) for digest in files.listing.sizes}
        self.sent, self.lost = 0, None

    async def read(self, digests):
        if self.lost in (chunks := [self.chunks[digest] for digest in digests]):
            raise kt.DataLost("gone")
        self.sent += sum(map(len, chunks))
        return chunks

    async def find(self):
        return [ChunkSource("dictionary", self.read)]

    async def write(self, dest, **options):
        self.sent = 0
        await write_files(dest, [(self.items, ChunkReader([], self.find))], **options)
        return self.sent


async def stored(folder, entries):
    return Stored(await list_files({"": str(make(folder, entries))}))


async def test_every_kind_of_entry_comes_back(tmp_path):
    entries = {"empty": b"", "a/none": None, "a/run*": b"#!", "a/up": "../big", "big": A + b"tail"}
    entries |= {os.fsdecode(b"\xff\n"): b"odd", "N": b"upper", "n": b"lower", "x" * 255: b"long"}
    store = await stored(
        tmp_path / "src", entries | {"out": "../outer", "../outer/f": b"f", "../outer/loop": str(tmp_path)}
    )
    await store.write(tmp_path / "dest")
    assert contents(tmp_path / "dest") == entries | {"out/f": b"f"}
    assert (tmp_path / "dest/big").stat().st_mtime_ns == (tmp_path / "src/big").stat().st_mtime_ns
    assert await store.write(tmp_path / "dest") == 0


async def test_only_chunks_that_are_not_there_travel(tmp_path):
    store = await stored(tmp_path / "src", {"f": B + A + b"new", "twin": b"new", "same size": b"1"})
    dest = make(tmp_path / "dest", {"f": A + B + C, "other": b"stays", "same size": b"2"})
    os.utime(dest / "same size", ns=(0, (tmp_path / "src/same size").stat().st_mtime_ns))
    assert await store.write(dest) == len(b"new1")
    assert contents(dest) == contents(tmp_path / "src") | {"other": b"stays"}


async def test_an_interrupted_write_changes_no_file_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("aiokt.wire.data.batches.AT_ONCE", 1)
    store = await stored(tmp_path / "src", {"a": b"new", "f": A + B + C})
    dest, store.lost = make(tmp_path / "dest", {"a": b"old"}), C
    with pytest.raises(kt.DataLost):
        await store.write(dest)
    assert {name: data for name, data in contents(dest).items() if name[0] != "."} == {"a": b"old"}
    assert [item.path for item in (await list_files({"": str(dest)})).listing.items] == ["a"]
    store.lost = None
    assert await store.write(dest) == len(C)
    assert contents(dest) == contents(tmp_path / "src")


async def test_writers_of_one_folder_take_turns(tmp_path):
    stores = [await stored(tmp_path / name, {"f": data + data}) for name, data in (("a", A), ("b", B))]
    await asyncio.gather(*(store.write(tmp_path / "dest") for store in stores * 2))
    assert contents(tmp_path / "dest") in ({"f": A + A}, {"f": B + B})


async def test_nothing_is_written_through_a_link_in_dest(tmp_path):
    store = await stored(tmp_path / "src", {"d/f": b"new", "g": b"new", "h": b"new"})
    outside = make(tmp_path / "outside", before := {"f": b"old", "g": b"old"})
    dest = make(tmp_path / "dest", {"d": str(outside), "g": str(outside / "g"), "h/inner": b""})
    os.link(outside / "f", file_writing._Plan(str(dest), False)._draft(ListedItem("g")))
    with pytest.raises(kt.DataStoreError, match=r"d is a link.*force=True"):
        await store.write(dest)
    await store.write(dest, force=True)
    assert (contents(dest), contents(outside)) == (contents(tmp_path / "src"), before)


@pytest.mark.parametrize(
    "items",
    [
        [ListedItem("../f")],
        [ListedItem("/f")],
        [ListedItem("l", kind="link", target="."), ListedItem("l/f")],
        *([ListedItem("d/l", kind="link", target=target)] for target in ("/", "../..", "x/..", "")),
        [ListedItem(".lock.aiokt-part/f")],
    ],
)
async def test_a_listing_that_leads_outside_is_refused_before_anything_is_written(tmp_path, items):
    with pytest.raises((ValueError, kt.DataStoreError)):
        await write_files(tmp_path / "dest", [(items, None)])
    assert not os.listdir(tmp_path)


async def test_names_that_the_file_system_takes_for_one_are_refused(tmp_path):
    store = await stored(tmp_path / "src", {"Data": b"1", "data/f": b"2"})
    dest = make(tmp_path / "dest", {file_writing._LOCK.upper(): b""})  # as it would seem there
    with pytest.raises(kt.DataStoreError, match="'Data' and 'data' are one name"):
        await store.write(dest)


async def test_a_file_that_changes_or_cannot_be_read_is_named(tmp_path):
    make(tmp_path, {"f": b"one"})
    files = await list_files({"": str(tmp_path)})
    (tmp_path / "f").write_bytes(b"two")
    with pytest.raises(kt.DataStoreError, match="f changed while"):
        files.read_chunk(*files.listing.sizes)
    with pytest.raises(kt.DataStoreError, match="f changed while"):
        await list_files(
            {"": str(tmp_path)}, on_progress=lambda left: (tmp_path / "f").write_bytes(b"longer")
        )
    make(tmp_path, {"broken": "/no/such/file"})
    with pytest.raises(kt.DataStoreError, match="broken: it is a link that leads nowhere"):
        await list_files({"": str(tmp_path)})
    assert len((await list_files({"": str(tmp_path)}, excludes="broken".__eq__)).listing.items) == 1

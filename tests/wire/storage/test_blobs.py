import asyncio
import os
import random

import pytest

from aiokt.wire.errors import Error, ProtocolError
from aiokt.wire.storage.blobs import BATCH_BYTES, BlobStore, digest_of, pull, push

pytestmark = pytest.mark.anyio

HELLO = digest_of(b"hello")


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path / "blobs")


def peer(store, sent):
    async def operate(name, arguments):
        if name == "blobs.write":
            sent.append(sum(len(piece[2]) for piece in arguments["pieces"]))
        return await asyncio.to_thread(getattr(store, name.removeprefix("blobs.")), **arguments)

    return operate


async def test_push_sends_only_what_is_missing_in_bounded_batches(store, tmp_path):
    sizes = [0, 1, BATCH_BYTES - 1, BATCH_BYTES, 3 * BATCH_BYTES + 7, *range(2, 50)]
    contents = {digest_of(data): data for data in map(random.Random(0).randbytes, sizes)}
    sources = dict(contents)
    for digest in list(sources)[::2]:
        sources[digest] = tmp_path / digest
        sources[digest].write_bytes(contents[digest])
    sent = []
    await push(peer(store, sent), sources)
    await push(peer(store, sent), sources)
    assert {digest: store.path(digest).read_bytes() for digest in contents} == contents
    assert sum(sent) == sum(sizes) and max(sent) < 2 * BATCH_BYTES and len(sent) <= 6


async def test_a_file_that_changed_or_went_is_named(store, tmp_path):
    file = tmp_path / "edited.py"
    file.write_bytes(b"other")
    with pytest.raises(Error, match=r"edited\.py changed"):
        await push(peer(store, []), {HELLO: file})
    file.unlink()
    with pytest.raises(Error, match=r"edited\.py could not be read"):
        await push(peer(store, []), {HELLO: file})
    assert store.missing([HELLO]) == [HELLO]


def test_two_uploads_of_one_blob_do_not_mix(store):
    store.write("a", [[HELLO, 0, b"he", False]])
    store.write("b", [[HELLO, 0, b"XXX", False]])
    assert store.missing([HELLO]) == [HELLO]
    store.write("a", [[HELLO, 2, b"llo", True], [HELLO, 0, b"too late", False]])
    with pytest.raises(ValueError, match="another hash"):
        store.write("b", [[HELLO, 3, b"lo", True]])
    assert store.path(HELLO).read_bytes() == b"hello"


@pytest.mark.parametrize(
    ("upload", "piece", "problem"),
    [
        ("../a", [HELLO, 0, b"hello", True], "not an upload id"),
        ("a", ["../x", 0, b"hello", True], "not a digest"),
        ("a", [HELLO, 0, b"hullo", True], "another hash"),
        ("a", [HELLO, 2, b"llo", True], "0 had arrived"),
        ("a", [HELLO, 0, "hello", True], "must be"),
    ],
)
def test_bad_pieces_store_nothing(store, tmp_path, upload, piece, problem):
    with pytest.raises(ValueError, match=problem):
        store.write(upload, [piece])
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"lock"}


def test_missing_checks_digests(store):
    with pytest.raises(ValueError, match="not a digest"):
        store.missing(["../lock"])


def test_collect_spares_what_is_kept_or_was_asked_about(store, tmp_path):
    kept, asked, unused = blobs = [digest_of(data) for data in (b"0", b"1", b"2")]
    store.write("a", [[digest, 0, b"%d" % number, True] for number, digest in enumerate(blobs)])
    store.write("abandoned", [[HELLO, 0, b"he", False]])
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    assert store.missing([asked]) == []
    store.collect({kept}, older_than=3600)
    assert store.missing(blobs) == [unused]
    assert not list(tmp_path.rglob("abandoned*"))


async def test_pull_gives_what_the_peer_has_in_bounded_batches(store, tmp_path):
    sizes = [0, 1, BATCH_BYTES - 101, BATCH_BYTES, 3 * BATCH_BYTES + 7, *range(8, 1100)]
    contents = {digest_of(data): data for data in map(random.Random(0).randbytes, sizes)}
    source = BlobStore(tmp_path / "source", durable=False)
    await push(peer(source, []), contents)
    absent = [digest_of(b"absent %d" % n) for n in range(1500)]
    limits = dict.fromkeys(absent[:1200], 9) | {digest: len(data) for digest, data in contents.items()}
    received = dict.fromkeys(contents, b"")
    async for batch in pull(peer(source, []), limits | dict.fromkeys(absent[1200:], 9)):
        assert sum(len(data) for _, _, data, _ in batch) <= BATCH_BYTES
        for digest, _, data, _ in batch:
            received[digest] += data
    assert received == contents


@pytest.mark.parametrize(
    "answers",
    [
        [[["0" * 64, 0, b"unasked", True]]],
        [[[HELLO, 0, bytes(BATCH_BYTES), False]], [[HELLO, BATCH_BYTES, bytes(BATCH_BYTES), True]]],
        [[[HELLO, 3, b"lo", True]]],
        [[[HELLO, 0, b"", False]]],
        [[[HELLO, 0, b"hello", True], [HELLO, 0, b"hello", True]]],
        [[[HELLO, 0, bytes(BATCH_BYTES), False]], []],
    ],
    ids=["unasked", "too long", "out of order", "no progress", "twice", "broken off"],
)
async def test_pull_refuses_a_peer_that_sends_anything_else(answers):
    async def operate(name, arguments):
        return answers.pop(0)

    with pytest.raises(ProtocolError):
        async for _ in pull(operate, {HELLO: BATCH_BYTES + 5}):
            pass

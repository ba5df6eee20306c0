"""What holds for blobs in a directory and in a bucket alike."""

import itertools
import random

import pytest

from aiokt.wire.storage.blobs import BATCH_BYTES, BlobStore, digest_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects import open_objects
from aiokt_gateway.store.objects.collector import BlobCollector, Kept
from support.buckets import by_digest, download, operations_of, project, upload, upload_unasked, using

pytestmark = pytest.mark.anyio

HELLO, UNKNOWN = digest_of(b"hello"), digest_of(b"never uploaded")


@pytest.fixture(params=["embedded", pytest.param("shared", marks=pytest.mark.shared)])
def gateway(request, tmp_path):
    """Opens the store as the next gateway does: on the same volume, or the same bucket and an empty disk."""
    if request.param == "embedded":
        return lambda: open_objects(GatewaySettings(tmp_path / "data"))
    shared, numbers = request.getfixturevalue("shared_state"), itertools.count()
    return lambda: open_objects(GatewaySettings(tmp_path / f"data-{next(numbers)}", shared))


async def test_another_gateway_at_once_has_what_one_took(gateway, tmp_path):
    large = random.Random(0).randbytes(11 * BATCH_BYTES + 1)
    spec, contents = project(b"", b"hello", large, bytes(BATCH_BYTES))
    watcher = gateway().blobs("team")
    assert await watcher.missing([*contents, HELLO]) == list(contents)
    assert await download(watcher, contents) == {}
    await upload(gateway().blobs("team"), contents)

    assert await download(watcher, [UNKNOWN, *contents]) == contents
    assert await watcher.missing([*contents, UNKNOWN]) == [UNKNOWN]
    await gateway().blobs("team").require(spec)
    await gateway().blobs("team").push(operations_of(pod := BlobStore(tmp_path / "pod", durable=False)), spec)
    assert await download(pod, contents) == contents


async def test_namespaces_stay_apart(gateway):
    objects = gateway()
    await upload(objects.blobs("team"), by_digest(b"hello"))
    assert await objects.namespaces() == ["team"]
    for other in objects.blobs("team-b"), gateway().blobs("tea"):
        assert await other.missing([HELLO]) == [HELLO]
        assert await other.read([HELLO]) == []
        await other.collect(using(), older_than=-1)
    assert await objects.blobs("team").absent([HELLO]) == []


async def test_a_blob_is_stored_only_when_it_is_whole_and_right(gateway):
    blobs = gateway().blobs("team")
    await blobs.write("half", [[HELLO, 0, b"hel", False]])
    with pytest.raises(ValueError, match="another hash"):
        await blobs.write("wrong", [[HELLO, 0, b"jello", True]])
    for asking in blobs.missing, blobs.read:
        with pytest.raises(ValueError, match=r"digest|SHA"):
            await asking(["../other/" + HELLO])
    assert await blobs.missing([HELLO]) == [HELLO]
    await blobs.write("half", [[HELLO, 3, b"lo", True]])
    assert await gateway().blobs("team").read([HELLO], 1) == [[HELLO, 1, b"ello", True]]


async def test_what_a_revision_lacks_is_told_with_the_sizes_that_are_known(gateway):
    spec, contents = project(b"hello", b"world")
    manifest, blobs = spec.code.manifest, gateway().blobs("team")
    assert await blobs.lacking(spec) == {manifest: None}
    await upload(gateway().blobs("team"), by_digest(contents[manifest], b"world"))
    assert await blobs.lacking(spec) == {HELLO: 5}
    with pytest.raises(ValueError, match="1 of the revision's files were not uploaded"):
        await blobs.require(spec)


async def test_only_what_is_old_and_known_to_be_unused_is_collected(gateway):
    spec, contents = project(b"kept")
    contents |= by_digest(b"hello")
    for namespace in "known", "unknown":
        await upload_unasked(gateway().blobs(namespace), contents)
        await upload_unasked(gateway().replayed(ServiceKey(namespace, "service")), contents)

    async def kept(namespace):
        return Kept([spec], {HELLO}, set()) if namespace == "known" else None

    watcher, collector = gateway(), BlobCollector(gateway(), kept, lambda: True)
    await collector.collect_all()
    assert await watcher.blobs("known").absent(contents) == []
    await collector.collect_all(older_than=-1)
    assert await watcher.blobs("known").absent(contents) == [HELLO]
    assert await watcher.blobs("unknown").absent(contents) == []
    assert set(await watcher.replayed(ServiceKey("known", "service")).absent(contents)) == {*contents} - {
        HELLO
    }
    assert await watcher.replayed(ServiceKey("unknown", "service")).absent(contents) == []

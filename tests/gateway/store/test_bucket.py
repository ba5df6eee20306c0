"""What only a bucket brings: other gateways, round trips, outages, and a layout to keep."""

import asyncio
import contextlib
import itertools
import os
import re
import time
import tracemalloc
from dataclasses import replace

import pytest

from aiokt.wire.errors import CallLost, Error, TransientError
from aiokt.wire.storage.blobs import BlobStore, digest_of, digest_of_file
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects import bucket as buckets
from aiokt_gateway.store.objects import cache, open_objects
from aiokt_gateway.store.objects.bucket import Bucket, check_bucket
from aiokt_gateway.store.objects.moving import move_blobs
from support.buckets import by_digest, download, operations_of, project, upload, upload_unasked, using

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

HELLO = digest_of(b"hello")


@pytest.fixture
def gateway(shared_state, tmp_path):
    numbers = itertools.count()
    return lambda: open_objects(GatewaySettings(tmp_path / f"data-{next(numbers)}", shared_state))


@pytest.fixture
def bucket(shared_state):
    return Bucket(shared_state.bucket_url)


async def paths_in(bucket, folder="blobs"):
    return sorted(listed.path for listed in await bucket.list(folder))


async def test_the_layout_is_that_of_version_1(gateway, bucket):
    """Buckets that hold this must go on working."""
    old, condemned = digest_of(b"old"), digest_of(b"condemned")
    for data in b"old", b"condemned":
        await bucket.put(f"blobs/v1/team/sha256/{digest_of(data)[0]}/{digest_of(data)}.01", data)
    await bucket.put(
        "blobs/v1/team/condemned/02", f"blobs/v1/team/sha256/{condemned[0]}/{condemned}.01".encode()
    )
    blobs = gateway().blobs("team")
    await blobs.collect(using(old), older_than=3600)
    assert await download(blobs, [old, condemned]) == {old: b"old"}

    await upload(blobs, by_digest(b"hello", b"old"))
    found = {
        re.sub(r"\b[0-9a-f]{24}$", "ID", path): await bucket.get(path) for path in await paths_in(bucket)
    }
    assert found == {
        f"blobs/v1/team/sha256/2/{HELLO}.ID": b"hello",
        f"blobs/v1/team/sha256/c/{old}.01": b"old",
        "blobs/v1/team/wanted/ID": f"{HELLO}\n{old}".encode(),
    }


async def interrupted(blobs, work, step, other_work):
    """Do all of `other_work` just before the request number `step` of `work`. Says whether it had so many."""
    request, steps, was_reached = blobs._bucket._request, itertools.count(), False

    @contextlib.asynccontextmanager
    async def after_the_other(*arguments):
        nonlocal was_reached
        if next(steps) == step:
            was_reached = True
            await other_work()
        async with request(*arguments) as timeout:
            yield timeout

    blobs._bucket._request = after_the_other
    await work()
    return was_reached


@pytest.mark.parametrize("frozen", ["collector", "deployer", "collector, beside another"])
async def test_a_blob_that_was_found_or_sent_outlasts_a_collection_at_any_step(gateway, bucket, frozen):
    namespaces = [f"step-{step}" for step in range(30)]
    for namespace in namespaces:
        await upload_unasked(gateway().blobs(namespace), by_digest(b"hello"))
    long_ago = time.time()
    await asyncio.sleep(2 - long_ago % 1)  # a bucket tells time in whole seconds

    async def race(step, namespace):
        collector, another, deployer = (gateway().blobs(namespace) for _ in range(3))

        async def collect(blobs=collector):
            await blobs.collect(using(), older_than=time.time() - long_ago)

        async def deploy():
            if frozen.endswith("another"):
                await collect(another)
            await upload(deployer, by_digest(b"hello"))

        if frozen == "deployer":
            return await interrupted(deployer, deploy, step, collect)
        return await interrupted(collector, collect, step, deploy)

    for step, namespace in enumerate(namespaces):
        if not await race(step, namespace):
            break
        assert await download(gateway().blobs(namespace), [HELLO]) == {HELLO: b"hello"}, step
    else:
        pytest.fail("there are more steps than were tried")
    assert step >= 3
    if frozen != "deployer":  # nobody came between
        assert await paths_in(bucket, f"blobs/v1/{namespace}") == []


async def test_a_blob_sent_twice_ends_as_one_copy_and_notes_expire(gateway, bucket):
    for _ in range(2):
        await upload_unasked(gateway().blobs("team"), by_digest(b"hello"))
    reader = gateway().blobs("team")
    assert await reader.missing([HELLO]) == []
    await gateway().blobs("team").collect(using(HELLO), older_than=-1)
    assert len(await paths_in(bucket)) == 1
    assert await download(reader, [HELLO]) == {HELLO: b"hello"}


async def test_a_damaged_copy_is_never_passed_on_and_is_asked_for_again(gateway, bucket):
    await upload_unasked(gateway().blobs("team"), by_digest(b"hello"))
    await bucket.put((await paths_in(bucket))[0], b"jello")
    assert await download(gateway().blobs("team"), [HELLO]) == {}
    await upload(gateway().blobs("team"), by_digest(b"hello"))
    assert await download(gateway().blobs("team"), [HELLO]) == {HELLO: b"hello"}


async def test_a_cached_blob_that_the_bucket_lost_is_missing(gateway, bucket):
    spec, contents = project(b"hello")
    await upload(blobs := gateway().blobs("team"), contents)
    assert await blobs.lacking(spec) == {}
    for path in await paths_in(bucket):
        await bucket.delete(path)
    assert (await blobs.lacking(spec)).keys() == contents.keys()


async def test_an_upload_that_began_at_another_gateway_is_told_to_start_again(gateway):
    await gateway().blobs("team").write("upload", [[HELLO, 0, b"hel", False]])
    with pytest.raises(CallLost, match="another gateway"):
        await gateway().blobs("team").write("upload", [[HELLO, 3, b"lo", True]])


async def test_files_cost_a_request_each_only_when_they_move(bucket_proxy, gateway, tmp_path):
    spec, contents = project(*(b"%d" % number for number in range(300)))
    pods = [operations_of(BlobStore(tmp_path / f"pod-{number}", durable=False)) for number in range(3)]

    async def requests_of(*work):
        bucket_proxy.requests.clear()
        await asyncio.gather(*work)
        return len(bucket_proxy.requests)

    listing = 17  # of copies, and of the condemned
    with bucket_proxy.stalled():
        first = asyncio.create_task(upload_unasked(gateway().blobs("team"), contents))
        while bucket_proxy.connections < buckets.REQUESTS_AT_ONCE and not first.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await first
    assert await requests_of(upload(gateway().blobs("team"), contents)) == 1 + listing
    assert await requests_of(gateway().blobs("team").require(spec)) == 3 + listing
    owner = gateway().blobs("team")
    assert await requests_of(owner.lacking(spec)) == 2 + listing
    assert await requests_of(*(owner.catalog.copies(contents) for _ in range(50))) == 16
    assert await requests_of(*(owner.push(pod, spec) for pod in pods)) == 300
    assert await requests_of(gateway().blobs("team").push(pods[0], spec)) == 2


async def test_a_large_blob_is_never_in_memory(gateway, tmp_path):
    with (source := tmp_path / "large").open("wb") as file:
        file.truncate(size := 80 << 20)
    digest = digest_of_file(source)
    tracemalloc.start()
    try:
        await upload(gateway().blobs("team"), {digest: source})
        async with gateway().blobs("team").on_disk([digest]) as directory:
            assert directory.path(digest).stat().st_size == size
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


async def test_the_cache_drops_what_was_used_longest_ago_unless_it_is_held(gateway, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 25_000)
    objects, contents = gateway(), by_digest(*(bytes([number]) * 10_000 for number in range(5)))
    blobs, digests = objects.blobs("team"), list(contents)
    await upload(blobs, contents)
    async with blobs.on_disk(digests[:1]) as directory:
        for used, digest in enumerate(digests):
            os.utime(directory.path(digest), (used, used))
        await objects.trim_cache()
        assert directory.absent(digests) == digests[1:3]
    await objects.trim_cache()
    assert directory.absent(digests) == digests[:3]
    assert await download(blobs, digests) == contents


@contextlib.asynccontextmanager
async def outage(kind, proxy, monkeypatch):
    if kind == "frozen":
        with proxy.stalled(), monkeypatch.context() as patch:
            patch.setattr(buckets, "TIMEOUT", 0.2)
            yield
    else:
        proxy.refuse()
        yield
        await proxy.listen()


@pytest.mark.parametrize(("kind", "cause"), [("away", "Connection refused"), ("frozen", "no answer in")])
async def test_only_what_needs_the_bucket_fails_without_it(
    bucket_proxy, gateway, shared_state, tmp_path, monkeypatch, kind, cause
):
    spec, contents = project(b"hello")
    warm, cold = gateway().blobs("team"), gateway().blobs("team")
    old_pod, new_pod = (BlobStore(tmp_path / name, durable=False) for name in ("old", "new"))
    await upload(warm, contents)
    async with outage(kind, bucket_proxy, monkeypatch):
        await warm.push(operations_of(old_pod), spec)
        await cold.push(operations_of(old_pod), spec)
        refused = await asyncio.gather(
            cold.push(operations_of(new_pod), spec),
            cold.read([HELLO]),
            warm.missing([HELLO]),
            warm.require(spec),
            warm.collect(using(), older_than=-1),
            upload_unasked(warm, by_digest(b"new")),
            *(warm.lacking(spec) for _ in range(500)),
            return_exceptions=True,
        )
        for error in refused:
            assert type(error) is TransientError
            assert re.match(f"the bucket {shared_state.bucket_url} cannot be used: .*{cause}", str(error))
    monkeypatch.setattr(buckets, "_PAUSE", 0)
    await cold.push(operations_of(new_pod), spec)
    assert await download(old_pod, contents) == await download(new_pod, contents) == contents


async def test_a_check_leaves_nothing(shared_state, bucket):
    await check_bucket(shared_state)
    assert await paths_in(bucket, "") == []


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("url", "file:///tmp/hunter2", "must be s3://"),
        ("url", "s3://me:hunter2@bucket", "must be s3://"),
        ("url", "s3://", "must be s3://"),
        (
            "url",
            "s3://no-such-bucket/prefix",
            r"s3://no-such-bucket/prefix .* 404 Not Found \(NoSuchBucket\)",
        ),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", r"403 Forbidden \(SignatureDoesNotMatch\)"),
        ("AWS_ACCESS_KEY_ID", "hunter2", r"403 Forbidden \(InvalidAccessKeyId\)"),
        ("AWS_ACCESS_KEY_ID", "hunter2\n", "AWS_ACCESS_KEY_ID begins or ends with"),
        ("AWS_ENDPOINT_URL", "hunter2 and no URL", "AWS_ENDPOINT_URL must be like https://"),
        ("AWS_ALLOW_HTTP", "false", "is not encrypted.*AWS_ALLOW_HTTP"),
    ],
)
async def test_a_check_names_the_mistake_and_no_secret(shared_state, monkeypatch, name, value, cause):
    if name == "url":
        shared_state = replace(shared_state, bucket_url=value)
    else:
        monkeypatch.setenv(name, value)
    with pytest.raises(Error, match=cause) as caught:
        await check_bucket(shared_state)
    assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None


async def test_a_move_can_be_interrupted_and_repeated_and_changes_nothing(
    bucket_proxy, gateway, shared_state, tmp_path
):
    source, said = GatewaySettings(tmp_path / "volume"), []
    contents = {"one": by_digest(*(b"%d" % number for number in range(100))), "two": by_digest(b"two")}
    for namespace, own in contents.items():
        await upload(open_objects(source).blobs(namespace), own)
    (source.blob_directory("two") / "sha256" / HELLO).write_bytes(b"jello")
    before = {path: path.stat().st_mtime_ns for path in source.data.rglob("*")}

    swallowed = bucket_proxy.lose("down", rb"ETag|Etag")
    first = asyncio.create_task(move_blobs(source.data, shared_state, said.append))
    await swallowed.wait()
    first.cancel()
    await asyncio.wait([first])
    for _ in range(2):
        said.clear()
        await move_blobs(source.data, shared_state, said.append)

    assert said == [
        "one: copied 0 files; the bucket had 100 already",
        f"two: the file {HELLO} is damaged, and is left out",
        "two: copied 0 files; the bucket had 1 already",
    ]
    for namespace, own in contents.items():
        assert await download(gateway().blobs(namespace), [HELLO, *contents["one"], *contents["two"]]) == own
    assert {path: path.stat().st_mtime_ns for path in source.data.rglob("*")} == before

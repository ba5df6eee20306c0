"""A revision's pods all get the files that its deploy found, and fetch them once."""

import os
import shutil
import subprocess
import sys

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from support import mounters
from support.faults.copies import copy_of
from support.folders import make
from support.sharers import digest, noise

pytestmark = pytest.mark.anyio

BIG = noise(9_000_000, seed=7)


@pytest.fixture(scope="module")
def module(machine):
    with copy_of(mounters) as module:
        yield module


@pytest.fixture
def mount(module):
    def deploy(name, mounts, *, token_scope="call", **options):
        compute = kt.Compute(mounts=mounts, env_vars={"AIOKT_DATA_CACHE": "1Mi"})
        return kt.cls(module.Mounter, name=name).to_async(compute.serving(token_scope=token_scope), **options)

    return deploy


@pytest.fixture
def put(tmp_path_factory):
    return lambda key, files: kt.put_async(key, make(tmp_path_factory.mktemp("put"), files), contents=True)


async def test_a_revision_keeps_its_version_and_the_next_deploy_takes_the_new_one(machine, mount, put):
    client, mounts = default_client(), {"model": "models/v3", "./deep/note.txt": "/models/v3/sub/note"}
    first = {"big": digest(BIG), "sub": {"note": "one"}, "alias": "one", "run": "ls"}
    await put("models/v3", {"big": BIG, "sub/note": b"one", "alias": "sub/note"})
    await put("models/v3", {"run*": b"ls", "sub": None})  # an empty folder merges with the full one
    await put("models/v30", {"other": b""})
    service = await mount("pinned", mounts, token_scope=None)
    assert (await service.look(), await service.look("deep")) == (first, {"note.txt": "one"})
    modes = [(await service.facts(f"model/{name}"))[0] & 0o722 for name in ("", "big", "run")]
    assert modes == [0o500, 0o400, 0o500]

    facts = await service.facts("model/big")
    await put("models/v3", {"sub/note": b"one"})
    await mount("pinned", mounts, token_scope=None, if_changed=True)
    assert (await client.status("pinned")).revision == 1
    await mount("pinned", mounts, token_scope=None)
    assert await service.facts("model/big") == facts

    await put("models/v3", {"sub/note": b"two"})
    [chunk] = machine.home.data.rglob(digest(BIG[8 << 20 :]))
    chunk.unlink()  # so that only the first pod has it
    await client.scale("pinned", 2)
    assert list((await service.look.broadcast()).values()) == [first, first]
    chunk.write_bytes(BIG[8 << 20 :])
    await client.scale("pinned", 1)

    pods = await service.compute.pod_names_async()
    await mount("pinned", mounts, token_scope=None, if_changed=True)
    assert await service.look() == first | {"sub": {"note": "two"}, "alias": "two"}
    await kt.rm_async("models", recursive=True)
    await client.rollback("pinned")
    assert await service.look() == first
    assert set(await service.compute.pod_names_async()) <= set(pods)
    with pytest.raises(
        kt.DataStoreError, match=r"cannot mount 'deep/note\.txt'.*no key 'models/v3/sub/note'"
    ):
        await mount("pinned", mounts, token_scope=None)
    await service.teardown()


async def test_a_service_can_neither_change_a_mounted_key_nor_spoil_the_next_revision(module, mount, put):
    await put("guarded/v1", {"a": b"1"})
    service = await mount("guarded", {"model": "guarded/v1"})
    for change in (
        lambda: service.put("guarded/v1/b"),
        lambda: service.put("guarded"),
        lambda: service.remove("guarded/v1/a"),
        lambda: service.remove("guard", prefix=True),
    ):
        with pytest.raises(kt.AuthError, match=r"guarded mounts the key 'guarded/v1'.*'deploy'"):
            await change()
    await service.put("guarded/v10")
    await service.spoil("model/a")
    await mount("guarded", {"model": "guarded/v1"})
    assert await service.look() == {"a": "1"}
    await service.teardown()


async def test_a_services_file_mounts_over_the_project_and_notices_new_files(module, put, tmp_path):
    def deploy(*flags):
        command = [sys.executable, "-m", "aiokt.cli", "deploy", "services.yaml", *flags]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    declared = b"services: {filed: {cls: mounters.py:Mounter, compute: {mounts: {model: 2024}}}}"
    make(tmp_path, {"pyproject.toml": b"", "services.yaml": declared, "model/local": b"x"})
    shutil.copy(mounters.__file__, tmp_path)
    await put("2024", {"a": b"1"})
    deploy()
    service = await kt.Cls.from_name_async("filed")
    assert await service.look() == {"a": "1"}
    assert "compute.mounts" not in deploy("--dry-run")
    await put("2024", {"a": b"2"})
    assert "compute.mounts.model" in deploy("--dry-run")
    await service.teardown()


@pytest.mark.shared
async def test_a_bucket_is_read_by_the_deployer_alone_and_only_when_it_has_changed(
    mount, bucket_proxy, monkeypatch
):
    from obstore.store import from_url

    url = os.environ["AIOKT_BUCKET_URL"]
    bucket, mounts = from_url(url), {"model": f"{url}/m/", "one": f"{url}/m/ü #1"}
    for path, data in {"m/big": BIG, "m/ü #1": b"one", "m/sub/empty": b"", "more": b"no"}.items():
        await bucket.put_async(path, data)
    first = {"big": digest(BIG), "ü #1": "one", "sub": {"empty": ""}}
    service = await mount("bucket", mounts)
    assert (await service.look(), await service.look("one")) == (first, "one")

    bucket_proxy.requests.clear()
    await mount("bucket", mounts, if_changed=True)
    assert (await default_client().status("bucket")).revision == 1
    assert all("list-type" in each or each.startswith("HEAD") for each in bucket_proxy.requests)

    await bucket.put_async("m/ü #1", b"two")
    bucket_proxy.requests.clear()
    await default_client().scale("bucket", 2)
    assert list((await service.look.broadcast()).values()) == [first, first]
    assert bucket_proxy.requests == []
    await mount("bucket", mounts, if_changed=True)
    assert await service.look() == first | {"ü #1": "two"}

    with pytest.raises(kt.DataStoreError, match="no such object"):
        await mount("bucket", {"model": f"{url}/absent"})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    with pytest.raises(kt.DataStoreError, match=r"403.*process that deploys"):
        await mount("bucket", mounts)
    await service.teardown()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(
            ({"mounts": {path: "k"}}, "relative to the workers' directory")
            for path in ("/w", "../w", "~/w", ".", "")
        ),
        ({"mounts": {"a": "k", "a/b": "k"}}, "'a/b' would lie within 'a'"),
        ({"mounts": {"a": "k", "a/": "k"}}, "would lie within"),
        ({"mounts": {"a": "/"}}, "must name a key"),
        ({"mounts": {"a": 3}}, "must be text"),
        ({"mounts": ["a"]}, "must be a dict"),
        *(
            ({"mounts": {"a": url}}, "must be s3://BUCKET")
            for url in ("s3://", "file:///x", "s3://me:pw@b/x")
        ),
        ({"mounts": {"a": "k"}, "working_dir": "/app"}, "cannot go with working_dir"),
    ],
)
def test_mistakes_are_named_at_once(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        kt.Compute(**options)

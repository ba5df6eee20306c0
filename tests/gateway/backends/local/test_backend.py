"""The local backend, with real pod servers and no controller."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from aiokt._client.connection.local import stop_gateway
from aiokt.wire.errors import (
    Error,
    PodContainerError,
    ResourceNotAvailableError,
    SecretNotFound,
    VolumeNotFound,
)
from aiokt.wire.host.home import LocalHome, read_document, write_document
from aiokt.wire.host.processes import Process
from aiokt.wire.schema import spec
from aiokt_gateway.backends.base import Group, Token, VolumeInfo
from aiokt_gateway.backends.local import occupy, pods
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from support.gateway_tasks import owned_tasks

pytestmark = pytest.mark.anyio

SERVICE = ServiceKey("team", "model")
SPEC = spec.ServiceSpec(spec.Code(spec.Target("fn", "model", module="model")))


def group(pod=SPEC.pod, **changes):
    return Group(SERVICE, "model-0000aaaa", replace(SPEC, pod=pod, **changes), "credential")


class Watcher:
    def __init__(self):
        self.replicas = {}
        self._changed = asyncio.Event()

    def replica_changed(self, replica):
        self.replicas[replica.name] = replica
        self._changed.set()

    def replica_removed(self, replica):
        del self.replicas[replica.name]
        self._changed.set()

    async def namespace_found(self, namespace):
        pass

    def tokens_changed(self):
        pass

    async def until(self, holds):
        async with asyncio.timeout(90):
            while not holds(found := [self.replicas[name] for name in sorted(self.replicas)]):
                self._changed.clear()
                await self._changed.wait()
        return found

    async def running(self, count):
        return await self.until(lambda r: len(r) == count and all(x.address and not x.terminating for x in r))


@pytest.fixture
def home(tmp_path):
    yield LocalHome(tmp_path)
    stop_gateway(tmp_path)


@contextlib.asynccontextmanager
async def opened(home):
    async with owned_tasks() as tasks:
        with occupy(home, GatewaySettings(home.data), tasks, "127.0.0.1", None) as (backend, _):
            watcher = Watcher()
            await backend.start(watcher)
            try:
                yield backend, watcher
            finally:
                await backend.aclose(stop_replicas=False)
                home.save_gateway(
                    replace(home.gateway(), birth=None)
                )  # this process lives on, but not as that


def record_of(home, replica):
    return home.pods / "team" / replica.name / "pod.json"


def process_of(home, replica):
    record = read_document(record_of(home, replica))
    return Process(record["pid"], record["birth"])


async def answers(replica):
    async with httpx.AsyncClient(trust_env=False, timeout=90) as http:
        return (await http.get(f"http://{replica.address}:{replica.port}/health")).status_code == 200


async def test_a_group_grows_shrinks_and_replaces(home):
    async with opened(home) as (backend, watcher):
        await backend.save_record(SERVICE, b"record")
        await backend.ensure_group(group(), 2)
        first, second = await watcher.running(2)
        assert await answers(first) and await answers(second)
        processes = [process_of(home, replica) for replica in (first, second)]

        await backend.ensure_group(group(), 1, remove=[first.name])
        assert await watcher.running(1) == [second]
        await backend.delete_replica(SERVICE, second.name)
        (third,) = await watcher.running(1)
        assert third.name != second.name
        processes.append(process_of(home, third))

        assert await backend.records("team") == {SERVICE: b"record"}
        for _ in range(2):
            await backend.delete_service(SERVICE)
        assert not any(process.alive() for process in processes)
        assert (watcher.replicas, await backend.records("team"), home.pod_records()) == ({}, {}, {})


async def test_a_gang_member_keeps_its_name_and_address(home):
    gang = group(distribution=spec.Distribution("spmd", workers=2))
    async with opened(home) as (backend, watcher):
        await backend.ensure_group(gang, 2)
        zero, one = await watcher.running(2)
        assert (zero.name, one.name, one.ordinal) == ("model-0000aaaa-0", "model-0000aaaa-1", 1)
        assert zero.address != one.address or sys.platform != "linux"

        process_of(home, one).signal(signal.SIGKILL)
        _, again = await watcher.until(lambda replicas: replicas[1].restarts == 1)
        assert (again.address, again.port, again.ended.reason) == (one.address, one.port, "Killed by SIGKILL")
        assert again.incarnation != one.incarnation and await answers(again)

        await backend.delete_replica(SERVICE, zero.name)
        new, _ = await watcher.running(2)
        assert (new.name, new.address) == (zero.name, zero.address) and new.incarnation != zero.incarnation


async def test_the_next_gateway_adopts_pods_of_any_release_but_not_a_stranger_with_their_pid(home):
    async with opened(home) as (backend, watcher):
        url = backend.gateway_url
        await backend.ensure_group(group(), 2)
        kept, lost = await watcher.running(2)
    process_of(home, lost).kill()
    write_document(record_of(home, kept), read_document(record_of(home, kept)) | {"version": "0.0.1"})
    stranger = psutil.Popen(["sleep", "600"], start_new_session=True)
    try:
        reused = {"pid": stranger.pid, "birth": "long ago"}
        write_document(record_of(home, lost), read_document(record_of(home, lost)) | reused)
        async with opened(home) as (backend, watcher):
            assert backend.gateway_url == url
            await backend.ensure_group(group(), 2)
            adopted, restarted = await watcher.running(2)
            assert adopted == kept and (restarted.name, restarted.restarts) == (lost.name, 1)

            process_of(home, kept).signal(signal.SIGKILL)
            await watcher.until(lambda replicas: replicas[0].restarts == 1)
            await backend.delete_service(SERVICE)
        assert stranger.poll() is None
    finally:
        stranger.kill()
        stranger.wait()


def run_in_place_of_the_pod_server(monkeypatch, script):
    monkeypatch.setattr("aiokt.wire.host.servers.command", lambda module: ["/bin/sh", "-c", script])


async def test_a_pod_that_cannot_boot_says_why(home, monkeypatch):
    run_in_place_of_the_pod_server(monkeypatch, "echo no module named msgpack >&2; exit 3")
    async with opened(home) as (backend, watcher):
        await backend.ensure_group(group(), 1)
        (replica,) = await watcher.until(lambda replicas: replicas[0].failure)
    assert isinstance(replica.failure, PodContainerError)
    assert "code 3" in str(replica.failure) and "no module named msgpack" in str(replica.failure)


async def test_a_pod_that_ignores_sigterm_is_killed_with_its_children(home, monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "child")
    run_in_place_of_the_pod_server(monkeypatch, f"trap '' TERM; sleep 600 & echo $! > {tmp_path}/child; wait")
    monkeypatch.setattr(pods, "STOP_GRACE", 0.1)
    async with opened(home) as (backend, _):
        await backend.ensure_group(group(), 1)
        child = Process.of(int(await asyncio.to_thread((tmp_path / "child").read_text)))
        assert child.alive()
        await backend.delete_service(SERVICE)
        assert not child.alive()


async def test_stopping_ends_the_pods_of_a_dead_gateway(home, tmp_path):
    async with opened(home) as (backend, watcher):
        await backend.save_record(SERVICE, b"record")
        await backend.ensure_group(group(), 1)
        process = process_of(home, *await watcher.running(1))
    assert process.alive()
    stop_gateway(tmp_path)
    assert not process.alive() and not home.services.exists()


async def test_secrets_and_volumes_reach_the_workers(home):
    wanting = group(
        spec.PodSpec(
            env={"MODE": "fast"},
            secrets=(spec.SecretRef("key"), spec.SecretRef("aws", mount_path="~/.aws")),
            volumes=(spec.VolumeRef("data", "/data"),),
        )
    )
    async with opened(home) as (backend, watcher):
        with pytest.raises(SecretNotFound, match="'key'"):
            await backend.check(wanting)
        values = [{"KEY": b"old"}, {"KEY": "né".encode()}, {"KEY": "né".encode()}]
        old, new, same = [await backend.secrets.put("team", "key", each, None, None) for each in values]
        assert old.version != new.version == same.version
        await backend.secrets.put("team", "aws", {"credentials": b"\xff"}, "~/.aws", "aws")
        with pytest.raises(VolumeNotFound, match="'data'"):
            await backend.check(wanting)
        volume = await backend.volumes.create("team", VolumeInfo("data", "1Gi", "/data"))
        assert await backend.volumes.create("team", VolumeInfo("data", "9Gi", "/other")) == volume
        assert await backend.check(wanting) == []

        await backend.ensure_group(wanting, 1)
        env = await backend.worker_env(wanting, *await watcher.running(1))
        assert (env["MODE"], env["KEY"], env["CUDA_VISIBLE_DEVICES"]) == ("fast", "né", "")
        assert Path(json.loads(env["AIOKT_VOLUMES"])["data"]) in list(home.volumes.rglob("*/"))
        file = Path(json.loads(env["AIOKT_SECRET_FILES"])["aws"]) / "credentials"
        assert file.is_relative_to(home.root) and file.read_bytes() == b"\xff"
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o400, 0o500)

        await backend.delete_service(SERVICE)
        await backend.secrets.delete("team", "aws")
        await backend.volumes.delete("team", "data")
        assert not file.exists()
        assert (await backend.secrets.all("team"), await backend.volumes.all("team")) == ([new], [])
        assert await backend.secrets.all("other") == []


async def test_a_volume_that_was_made_read_only_can_be_deleted(home):
    async with opened(home) as (backend, _):
        await backend.volumes.create("team", VolumeInfo("data", "1Gi", "/data"))
        files = backend.volumes.path("team", "data")
        (files / "weights").touch()
        files.chmod(0o500)
        await backend.volumes.delete("team", "data")
        assert not files.exists()


@pytest.mark.parametrize(("name", "key"), [("..", "a"), ("a/b", "a"), ("a", "../b"), ("", "a")])
async def test_a_name_cannot_leave_its_folder(home, name, key):
    async with opened(home) as (backend, _):
        with pytest.raises(ValueError, match="cannot be a name"):
            await backend.secrets.put("team", name, {key: b""}, None, None)


async def test_what_cannot_apply_is_reported_in_one_warning(home):
    pod = spec.PodSpec(cpus="1", node_selector={"zone": "a"}, image=spec.ImageSpec(image_id="python:3.12"))
    async with opened(home) as (backend, _):
        (warning,) = await backend.check(group(pod))
    assert warning.endswith("image_id, node_selector")


async def test_gpus_must_be_there_and_are_dealt_out(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-c,3")
    a100s = group(spec.PodSpec(gpus=1, gpu_types=("A100",)), replicas=2)
    async with opened(home) as (backend, watcher):
        with pytest.raises(ResourceNotAvailableError, match="has none"):
            await backend.check(a100s)
        listing = "0, GPU-a, NVIDIA A100\n1, GPU-b, NVIDIA L4\n2, GPU-c, NVIDIA A100\n3, GPU-d, NVIDIA A100"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        with pytest.raises(ResourceNotAvailableError, match=r"needs 3 GPUs of type A100.*2 x NVIDIA A100"):
            await backend.check(group(a100s.spec.pod, replicas=3))

        await backend.ensure_group(a100s, 2)
        replicas = await watcher.running(2)
        assert {(await backend.worker_env(a100s, r))["CUDA_VISIBLE_DEVICES"] for r in replicas} == {"2", "3"}
        assert {(r.gpu_type, r.gpus) for r in replicas} == {("NVIDIA A100", 1)}


async def test_tokens_are_private_and_last(home):
    token = Token("ci", "team", "call", "value")
    async with opened(home) as (backend, _):
        (owner,) = backend.tokens()
        await backend.save_token(token)
    async with opened(home) as (backend, _):
        assert backend.tokens() == [owner, token] and owner.value == home.owner_token()
        await backend.delete_token("team", "ci")
        assert backend.tokens() == [owner]
    assert [path.stat().st_mode & 0o777 for path in (home.root, home.root / "tokens.json")] == [0o700, 0o600]


async def test_a_home_has_one_gateway(home):
    async with opened(home):
        with pytest.raises(Error, match="already running"):
            async with opened(home):
                pass

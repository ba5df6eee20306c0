"""The pod's command, run here as a process against the real route."""

import asyncio
import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import uvicorn
from starlette.routing import Router

from aiokt.wire.schema.spec import ImageSpec
from aiokt_gateway.backends.kubernetes import boot, container_command
from aiokt_gateway.backends.kubernetes.runtime import Runtime
from support.gateway_tasks import owned_tasks

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def serving_runtime():
    async with owned_tasks() as tasks:
        runtime = Runtime(tasks, {("team", "model"): "right"}.get)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = uvicorn.Server(uvicorn.Config(Router([runtime.route]), log_config=None, lifespan="off"))
            serving = asyncio.create_task(server.serve([listener]))
            yield f"127.0.0.1:{listener.getsockname()[1]}", runtime
            server.should_exit = True
            await serving
        await runtime.aclose()


@pytest.fixture(scope="module")
async def gateway():
    """The route's address, and its Runtime."""
    async with serving_runtime() as served:
        yield served


async def fetch(address, service="model", credential="right"):
    return await asyncio.to_thread(boot.fetch, boot.connect(address, "/no/tls"), "team", service, credential)


@pytest.mark.parametrize(("service", "credential"), [("model", "wrong"), ("other", "right"), ("other", "")])
async def test_the_runtime_needs_the_services_credential(gateway, service, credential):
    with pytest.raises(OSError, match="401"):
        await fetch(gateway[0], service, credential)


async def test_a_damaged_archive_is_refused(gateway, monkeypatch):
    address, runtime = gateway
    whole = await fetch(address)
    monkeypatch.setattr(runtime._packed[1], "chunks", lambda: [whole[:-1], b"?"])
    with pytest.raises(OSError, match="does not match"):
        await fetch(address)


async def test_a_failed_packing_is_tried_again_and_leaves_no_file_to_change(tmp_path, monkeypatch):
    async with serving_runtime() as (address, _):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "later"))
        with pytest.raises(OSError, match="503"):
            await fetch(address)
        (tmp_path / "later").mkdir()
        assert "aiokt_pod/__main__.py" in zipfile.ZipFile(io.BytesIO(await fetch(address))).namelist()
        assert os.listdir(tmp_path / "later") == []


async def test_another_abi_gets_pure_python_that_is_enough(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr(boot, "EXTENSION_SUFFIXES", [".another-abi.so"])
    (tmp_path / "runtime.zip").write_bytes(await fetch(gateway[0]))
    with zipfile.ZipFile(tmp_path / "runtime.zip") as archive:
        assert not [
            name for name in archive.namelist() if name.endswith(EXTENSION_SUFFIXES[0]) or "uvloop" in name
        ]
        archive.extractall(tmp_path)
    command = [sys.executable, "-S", "-v", "-c", "import aiokt_pod.__main__, aiokt.wire.protocol.channel"]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert f"code object from '{tmp_path}/aiokt/wire/protocol/__pycache__/channel." in done.stderr


async def test_the_client_works_from_the_runtime_beside_an_old_typing_extensions(
    gateway, tmp_path, monkeypatch
):
    monkeypatch.setattr(boot, "EXTENSION_SUFFIXES", [".another-abi.so"])
    with zipfile.ZipFile(io.BytesIO(await fetch(gateway[0]))) as archive:
        archive.extractall(tmp_path / "runtime")
    (tmp_path / "typing_extensions.py").write_text("OWNER = 'the image'")
    program = """
import asyncio, sys
sys.path.append("runtime")
from aiokt._client.service import load_call_path
from aiokt._tasks import task_group

async def main():
    await load_call_path()
    async with task_group() as tasks:
        tasks.start_soon(asyncio.sleep, 0)

asyncio.run(main())
import typing_extensions
print(typing_extensions.OWNER)
"""
    command = [sys.executable, "-E", "-S", "-c", program]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "the image\n", done.stderr[-2000:]


async def test_the_command_becomes_the_pod_server(gateway, tmp_path):
    for name in "scratch/earlier-run", "secret/..data":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "secret/token").write_text("hush")
    links = {f"{tmp_path}/secret": f"{tmp_path}/home/.cache"}
    settings = {"gateway": gateway[0], "trust": "/no/tls", "scratch": f"{tmp_path}/scratch", "links": links}
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as proxy:
        address = listener.getsockname()
        environment = {
            # This proxy never answers, so the pod boots only if it goes around it.
            **dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            "AIOKT_POD_BOOT": json.dumps(settings),
            "AIOKT_POD_CREDENTIAL": "right",
            "AIOKT_POD_LISTEN_FD": str(listener.fileno()),
            "KT_SERVICE_NAME": "model",
            "POD_IP": "127.0.0.1",
            "POD_NAME": "model-0",
            "POD_NAMESPACE": "team",
        }
        command = container_command.command(ImageSpec(python_path=sys.executable))
        pod = await asyncio.create_subprocess_exec(*command, env=environment, pass_fds=[listener.fileno()])
        listener.close()
        try:
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"GET /health HTTP/1.1\r\nHost: pod\r\n\r\n")
            assert b" 200 " in await reader.readline()
            writer.close()
        finally:
            pod.terminate()
            await pod.wait()
    assert os.listdir(tmp_path / "home/.cache") == ["token"]
    assert (tmp_path / "home/.cache/token").read_text() == "hush"
    assert not (tmp_path / "scratch/earlier-run").exists()


@pytest.mark.parametrize(
    ("old", "message"), [(True, "python3 is Python 3.9.2"), (False, "none of these is there")]
)
def test_an_image_with_no_usable_python_says_so(tmp_path, old, message):
    if old:
        (tmp_path / "python3").write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.9.2\n')
        (tmp_path / "python3").chmod(0o755)
    done = subprocess.run(
        container_command.command(ImageSpec()), env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == container_command.CANNOT_BOOT
    assert message in done.stderr and "3.11 or later" in done.stderr


@pytest.mark.parametrize("name", ["python3", "python", *(f"python3.{minor}" for minor in range(11, 15))])
def test_an_image_may_have_python_under_any_usual_name(tmp_path, name):
    (tmp_path / name).write_text('#!/bin/sh\n[ "$1" = -S ] || echo "$0"\n')
    (tmp_path / name).chmod(0o755)
    command = container_command.command(ImageSpec())
    assert subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True) == f"{tmp_path / name}\n"

"""The local gateway starts by itself, once, and comes back."""

import os
import socket
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

import aiokt
from aiokt._client.connection.local import LocalLocator, gateway_status, stop_gateway
from aiokt.wire.errors import GatewayUnavailable, VersionMismatchError
from aiokt.wire.host.home import LocalHome, write_document
from aiokt.wire.host.processes import Process

pytestmark = pytest.mark.anyio

LOCATE = """
import asyncio, pathlib, sys
from aiokt._client.connection.local import LocalLocator
print(asyncio.run(LocalLocator(pathlib.Path(sys.argv[1])).locate("default")).url)
"""


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "my hôme"
    yield home
    stop_gateway(home)


def locate(home, failed=None):
    return LocalLocator(home).locate("default", failed=failed)


def is_healthy(url):
    return httpx.get(f"{url}/health", trust_env=False, timeout=60).status_code == 200


def test_racing_clients_share_one_clean_gateway(home):
    env = {**os.environ, "MY_PASSWORD": "private"}
    racers = [
        subprocess.Popen([sys.executable, "-c", LOCATE, home], env=env, stdout=subprocess.PIPE, text=True)
        for _ in range(5)
    ]
    urls = {racer.communicate()[0].strip() for racer in racers}
    status = gateway_status(home)
    assert urls == {status["url"]} and is_healthy(status["url"])
    assert "MY_PASSWORD" not in psutil.Process(status["pid"]).environ()
    assert os.getsid(status["pid"]) != os.getsid(0)

    process = LocalHome(home).gateway().process
    stop_gateway(home)
    assert gateway_status(home) is None and not process.alive()


async def test_a_dead_gateway_comes_back_on_its_port_if_that_is_free(home):
    first = await locate(home)
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        # While this connection lingers, the system gives the port to no other test.
        await http.get(f"{first.url}/health")
        LocalHome(home).gateway().process.kill()
        assert gateway_status(home) is None
        assert await locate(home, ConnectionRefusedError()) == first and is_healthy(first.url)

    dead = LocalHome(home).gateway()
    dead.process.kill()
    with socket.create_server(("127.0.0.1", dead.port)):
        moved = await locate(home)
    assert moved.url != first.url and is_healthy(moved.url)


async def test_another_version_is_replaced_only_when_idle(home):
    address, local = await locate(home), LocalHome(home)
    old = replace(local.gateway(), version="0.0.1")
    local.save_gateway(old)

    async with aiokt.AsyncClient(url=address.url, token=address.token) as client:
        remote = await aiokt.fn(len).to_async(aiokt.Compute(), client=client)
        with pytest.raises(VersionMismatchError, match=r"0\.0\.1.*kt local stop"):
            await locate(home)
        assert await remote("a") == 1
        await remote.teardown()

    assert is_healthy((await locate(home)).url)
    assert gateway_status(home)["version"] != "0.0.1" and not old.process.alive()


async def test_a_service_keeps_its_state_through_a_killed_gateway(home):
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count, os.getpid()

    address = await locate(home)
    async with aiokt.AsyncClient(url=address.url, token=address.token) as client:
        counter = await aiokt.cls(Counter, name="counter").to_async(aiokt.Compute(), client=client)
        _, pid = await counter.add()
    LocalHome(home).gateway().process.kill()

    address = await locate(home)
    async with aiokt.AsyncClient(url=address.url, token=address.token) as client:
        counter = await aiokt.Cls.from_name_async("counter", client=client)
        assert await counter.add() == (2, pid)
    worker = Process.of(pid)
    stop_gateway(home)
    assert not worker.alive()


async def test_a_gateway_that_cannot_start_shows_its_log(home):
    write_document(home / "local" / "tokens.json", {"format": 99})
    with pytest.raises(GatewayUnavailable, match=r"(?s)gateway\.log.*tokens\.json was written by a later"):
        await locate(home)


def test_it_starts_from_the_callers_path_beside_modules_with_our_names(home, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    project = tmp_path / "project"
    project.mkdir()
    for name in "aiokt_gateway", "aiokt_pod", "starlette", "uvicorn", "uvloop", "gateway", "statistics":
        (project / f"{name}.py").write_text("raise SystemExit('the user module was imported')")
    places = [str(Path(module.__file__).parents[1]) for module in (aiokt, psutil)]
    (project / "main.py").write_text(f"import sys; sys.path += {places}\n{LOCATE}")
    url = subprocess.check_output([tmp_path / "bare/bin/python", "main.py", home], cwd=project, text=True)
    assert is_healthy(url.strip())


def test_stopping_what_never_ran_leaves_nothing(home):
    stop_gateway(home)
    assert gateway_status(home) is None and not home.exists()

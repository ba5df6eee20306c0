"""Logs and events outlast their pod, their gateway and their service."""

import asyncio
import json
import signal
from datetime import UTC, datetime

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.command import Kt

pytestmark = pytest.mark.anyio


class Diary:
    def __init__(self, owner):
        print(f"opened by {owner}")

    def write(self, word, count):
        for number in range(count):
            print(word, number)


async def test_logs_and_events_outlast_a_pod_a_killed_gateway_and_a_teardown(tmp_path, monkeypatch, capsys):
    async def read(**options):
        return [line.text async for line in client.logs("diary", **options) if line.text.islower()]

    async def deploy(owner):
        return await kt.cls(Diary).to_async(kt.Compute(), init_args={"owner": owner}, stream_logs=True)

    async with kt.testing.gateway() as client:
        monkeypatch.setenv("AIOKT_USERNAME", "ada")  # so that the name can mean several
        diary = await deploy("ada")
        await diary.write.options(request_id="id-1")("early", 150)
        with pytest.raises(TypeError):
            await diary.write.options(request_id="id-1")("never", "twice")
        [replica] = (await client.status("diary")).replicas
        await client.terminate_replica("diary", replica.name)
        await diary.write.options(request_id="id-10")("late", 2)
        early, late = [f"early {number}" for number in range(150)], ["late 0", "late 1"]
        everything = ["opened by ada", *early, "opened by ada", *late]
        events = (await client.status("diary")).events
        assert await read(tail=None) == everything

        gateway = LocalHome(kt.config.home).gateway().process
        gateway.signal(signal.SIGKILL)
        await gateway.exited()
        assert await read(since="1h") == everything
        assert (await client.status("diary")).events[: len(events)] == events

        await diary.teardown()
        assert await read() == await read(follow=True) == everything[-100:]
        assert await read(replica=replica.name, tail=None) == ["opened by ada", *early]
        told = await read(events=True)
        assert told[:2] == ["deploying revision 1", "revision 1 is serving"] and told[-1] == "torn down"
        with pytest.raises(ValueError, match=f"has no replica 'absent'; it has .*{replica.name}"):
            await read(replica="absent")
        with pytest.raises(kt.ServiceNotFound, match="ada-absent or "):
            await anext(client.logs("absent"))

        capsys.readouterr()
        between = datetime.now(UTC)
        await deploy("grace")
        printed = capsys.readouterr().out
        assert "opened by grace" in printed and "opened by ada" not in printed
        assert await read() == await read(since=between) == ["opened by grace"]
        assert "torn down" not in str((await client.status("diary")).events)
        assert await read(since="1h") == [*everything, "opened by grace"]
        assert await read(request_id="id-10") == late
        words = "logs", "diary", "--since", "12h", "--request-id", "id-1", "--json"
        done = await asyncio.to_thread(Kt(tmp_path), *words)
        assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == early
        assert "in range(count)" in done.stderr and "TypeError: 'str' object" in done.stderr

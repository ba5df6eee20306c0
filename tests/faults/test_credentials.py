"""No token or secret value shows in any log, report, error or command line."""

import asyncio
import base64
import json
import secrets
import traceback

import httpx
import psutil
import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.command import Kt

pytestmark = pytest.mark.anyio


async def error_of(work):
    with pytest.raises(Exception) as caught:
        await work
    return "".join(traceback.format_exception(caught.value)) + repr(vars(caught.value))


async def test_no_credential_is_ever_shown(callees, tmp_path, caplog):
    caplog.set_level("INFO")
    value, wrong_token = secrets.token_hex(12), secrets.token_hex(12)
    async with kt.testing.gateway() as client:
        home = LocalHome(kt.config.home)
        secret = kt.Secret("hidden", values={"PASSWORD": value})
        compute = kt.Compute(secrets=[secret])
        kit = await kt.cls(callees.Kit).to_async(compute)
        [[_, workers_token, _]] = await kit.compute.run_bash_async("echo $AIOKT_TOKEN")
        address = (await client._session()).address
        hidden = [value, wrong_token, address.token, workers_token.strip()]
        hidden.append(json.loads((home.services / "default/kit").read_bytes())["record"]["credential"])
        assert min(map(len, hidden)) >= 24

        job = await kit.fail.spawn()
        stranger = kt.AsyncClient(url=address.url, token=wrong_token)
        insider = kt.AsyncClient(url=address.url, token=workers_token.strip())
        failing = [
            kit.fail(),
            job.result(),
            kit.crash(),
            stranger.services(),
            insider.teardown("kit"),
            kt.cls(callees.Kit).to_async(compute, init_args={"unknown": 1}),
            kt.Secret("hidden", values={"PASSWORD": value + "2"}).create_async(),
        ]
        async with stranger, insider:
            shown = [await error_of(work) for work in failing]
        shown += map(repr, [secret, compute, kit, kit.service_config, job, stranger, address, kt.config])

        async with httpx.AsyncClient(base_url=address.url, trust_env=False) as http:
            for token in address.token, wrong_token:
                headers = {"Authorization": f"Bearer {token}"}
                replies = [
                    await http.post(kit.endpoint("fail"), headers=headers, json={}),
                    await http.post(kit.endpoint("echo"), headers=headers, content="{"),
                    await http.get("/default/kit/health", headers=headers),
                    await http.get("/metrics", headers=headers),
                ]
                shown += [f"{reply.headers}{reply.text}" for reply in replies]

        shown.append(repr(await client._operate("describe", {"name": "kit"})))
        shown += [line.text for name in ("kit", None) async for line in client.logs(name, tail=None)]
        shown += [line.text async for line in job.logs()]
        command = Kt(tmp_path, AIOKT_TOKEN=address.token, AIOKT_API_URL=address.url)
        reports = "describe kit", "secrets describe hidden", "config list", "token list"
        done = await asyncio.gather(*(asyncio.to_thread(command, *words.split()) for words in reports))
        shown += [each.stdout + each.stderr for each in done]

        gateway = psutil.Process(home.gateway().pid)
        shown += [" ".join(each.cmdline()) for each in (gateway, *gateway.children(recursive=True))]
        logs = list(home.root.rglob("*.log"))
        assert len(logs) >= 2
        shown += [path.read_text() for path in logs]

    text = "\n".join([*shown, caplog.text])
    assert "bad value" in text and "PASSWORD" in text
    spellings = [*hidden, *(base64.b64encode(each.encode()).decode() for each in hidden)]
    assert [line for line in text.splitlines() if any(each in line for each in spellings)] == []


# To the client `127.1` is the name of some other machine, though the resolver reads it as loopback.
@pytest.mark.parametrize(("host", "seen"), [("127.0.0.1", "hunter2"), ("127.1", "")])
async def test_the_environment_goes_only_to_a_gateway_on_loopback(callees, monkeypatch, host, seen):
    monkeypatch.setenv("CLOUD_KEY", "hunter2")
    monkeypatch.setenv("no_proxy", "*")
    async with kt.testing.gateway() as local:
        address = (await local._session()).address
        async with kt.AsyncClient(address.url.replace("127.0.0.1", host), address.token) as client:
            kit = await kt.cls(callees.Kit).to_async(kt.Compute(), client=client)
            [[_, output, _]] = await kit.compute.run_bash_async("echo $CLOUD_KEY")
    assert output.strip() == seen

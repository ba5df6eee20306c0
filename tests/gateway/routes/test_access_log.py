"""The access log of a real gateway."""

import asyncio
import contextlib
import json

import httpx
import pytest
from websockets.asyncio.client import connect

import aiokt as kt
from support import shop

pytestmark = pytest.mark.anyio


async def test_each_request_to_a_service_gets_one_line(monkeypatch):
    monkeypatch.setenv("AIOKT_ACCESS_LOG", "1")
    async with kt.testing.gateway() as owner, contextlib.aclosing(owner.logs(None, follow=True)) as lines:
        await asyncio.gather(
            kt.cls(shop.Shop, name="shop").to_async(kt.Compute()),
            kt.asgi(shop.app, name="web").to_async(kt.Compute()),
        )
        key = await owner._operate("tokens.create", {"name": "till", "services": ["shop", "web"]})
        url, headers = (await owner._session()).address.url, {"Authorization": f"Bearer {key}"}

        async def next_entry():
            async for line in lines:
                if line.text.startswith("access "):
                    return json.loads(line.text.removeprefix("access "))

        async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
            await http.get("/health")
            reply = await http.post("/default/shop/Shop/echo", json={"args": [123]}, headers=headers)
            entry = await next_entry()
            assert entry.pop("seconds") > 0
            assert entry == {
                "client": "127.0.0.1",
                "token": "till",
                "service": "default/shop",
                "method": "POST",
                "host": url.removeprefix("http://"),
                "path": "/default/shop/Shop/echo",
                "status": 200,
                "bytes": 3,
                "request_id": reply.headers["x-request-id"],
            }
            await http.get("/default/web/http/a%0Ab?password=hunter2")
            entry = await next_entry()
            assert (entry["token"], entry["status"], entry["path"]) == (None, 401, "/default/web/http/a%0Ab")
        async with connect(f"ws{url[4:]}/default/web/http/", additional_headers=headers, proxy=None):
            pass
        assert (await next_entry())["status"] == 101

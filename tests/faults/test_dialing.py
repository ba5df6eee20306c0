"""Dials that get no answer, and many at once."""

import asyncio
import contextlib
import resource
from urllib.parse import urlsplit

import pytest

import aiokt as kt
from aiokt._client.connection import session as sessions
from support.callers import session_of
from support.faults.proxy import Proxy

pytestmark = pytest.mark.anyio


@pytest.fixture
async def front(site):
    async with Proxy(urlsplit(site.url).port) as front:
        yield front


@contextlib.contextmanager
def timing_out(front):
    """Only the dials that get no answer are given little time."""
    with front.stalled(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sessions, "DIAL_TIMEOUT", 0.5)
        yield


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_call_outlasts_dials_that_time_out(site, front):
    async with kt.AsyncClient(front.url, site.token) as client:
        kit = await kt.Cls.from_name_async("kit", client=client)
        call, session = asyncio.create_task(kit.hold("dials")), await session_of(kit)
        await site.kit.until("dials started")
        with timing_out(front):
            front.cut()
            dials = front.connections
            await until(lambda: front.connections > dials + 2 or call.done())
        await site.kit.mark("dials released")
        assert await call == "dials"
        assert await session_of(kit) is session and await kit.times("dials started") == 1


async def test_a_first_dial_that_times_out_is_made_again_and_leaves_no_connection(site, front):
    idle = front.descriptors
    async with kt.AsyncClient(front.url, site.token) as client:
        with timing_out(front):
            listing = asyncio.create_task(client.services())
            await until(lambda: front.connections >= 2 or listing.done())
        assert [status.name for status in await listing] == ["kit"]
    await until(lambda: front.descriptors == idle)


async def test_a_gateway_that_never_answers_is_called_unreachable(site, front):
    idle = front.descriptors
    async with kt.AsyncClient(front.url, site.token) as client:
        with timing_out(front), pytest.raises(kt.GatewayUnavailable, match="cannot reach the gateway"):
            await client.services()
    await until(lambda: front.descriptors == idle)


async def test_a_service_soon_gives_up_on_a_dial_that_went_to_its_gateways_last_pod(site, front, monkeypatch):
    monkeypatch.setattr(sessions, "DIAL_TIMEOUT", 3600)
    monkeypatch.setenv("KT_SERVICE_NAME", "caller")
    monkeypatch.setenv("AIOKT_API_URL", front.url)
    async with kt.AsyncClient(front.url, site.token) as client, asyncio.timeout(30):
        loss = front.lose("up", b"GET")
        assert (await client.status("kit")).name == "kit"
        assert loss.is_set()


async def test_a_thousand_clients_that_connect_at_once_all_get_in(site):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    clients = [kt.AsyncClient(site.url, site.token) for _ in range(1000)]
    try:
        statuses = await asyncio.gather(*(each.status("kit") for each in clients), return_exceptions=True)
        assert {getattr(status, "name", None) or repr(status) for status in statuses} == {"kit"}
    finally:
        await asyncio.gather(*(each.aclose() for each in clients))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

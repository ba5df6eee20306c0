"""The table of gateways and shards, on PostgreSQL."""

import asyncio
import contextlib
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from aiokt_gateway.store import leases
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.leases import Leases, Member
from support.faults.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

A, B = (Member(name, f"pod-{name}", "127.0.0.1:1", "1") for name in "ab")


@pytest.fixture
def news():
    return asyncio.Event()


@pytest.fixture
async def pair(shared_state, news):
    url = shared_state.database_url
    with contextlib.closing(Leases(url, lambda: None)) as a, contextlib.closing(Leases(url, news.set)) as b:
        await a.renew(A)
        await b.renew(B)
        yield a, b


async def test_of_two_who_want_a_shard_one_gets_it_under_a_higher_epoch(pair):
    a, b = pair
    epoch = 0
    for _ in range(20):
        won = await asyncio.gather(a.assign(3, epoch, "a"), b.assign(3, epoch, "b"))
        row = (await a.renew(A)).shards[3]
        assert sorted(won) == [False, True] and row.owner == "ab"[won[1]] and row.epoch > epoch
        epoch = row.epoch
        assert await b.epoch(3) == epoch


async def test_only_a_gateway_that_stays_is_given_a_shard(pair):
    a, b = pair
    await b.renew(replace(B, leaving=True))
    assert [await a.assign(0, 0, to) for to in ("b", "unknown", "a")] == [False, False, True]


async def test_a_lease_that_runs_keeps_its_shards(pair, monkeypatch):
    a, b = pair
    await b.assign(0, 0, "b")
    monkeypatch.setattr(leases, "LEASE", 3600)
    await a.expel("b", has_ended=False)
    assert (await a.renew(A)).shards[0].owner == "b"
    monkeypatch.setattr(leases, "LEASE", 0)
    await a.expel("b", has_ended=False)
    table = await a.renew(A)
    assert (table.shards[0].owner, list(table.members)) == (None, ["a"])
    assert (await b.renew(B)).count_of("b") == 0  # it wakes, and is back with nothing


async def test_the_others_hear_at_once_of_one_that_leaves(pair, news):
    a, b = pair
    await b.renew(B)
    news.clear()
    await a.renew(replace(A, leaving=True))
    await news.wait()
    assert (await b.renew(B)).members["a"].leaving


async def test_a_frozen_database_is_named_and_used_again_when_it_is_back(shared_state, monkeypatch):
    url = urlsplit(shared_state.database_url)
    async with Proxy(url.port, url.hostname) as proxy:
        through = url._replace(netloc=url.netloc.replace(f":{url.port}", f":{proxy.port}")).geturl()
        with contextlib.closing(Leases(through, lambda: None)) as a:
            await a.renew(A)
            with monkeypatch.context() as patch, proxy.stalled():
                patch.setattr(leases, "_ANSWER_TIMEOUT", 0.05)
                with pytest.raises(StoreError, match=r"PostgreSQL.*did not answer"):
                    await a.renew(A)
            assert list((await a.renew(A)).members) == ["a"]

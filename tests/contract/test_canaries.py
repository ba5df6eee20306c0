"""A revision that takes a share of the calls, beside the one that serves."""

import asyncio
import collections
import contextlib

import pytest

import aiokt as kt
from support import versions
from support.callers import small
from support.ledger import Book, ready, status_when, steady_load
from support.versions import Faulty
from support.web import Web

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]

AUTOMATIC = {"update": "canary", "canary_interval": 0, "canary_calls": 20}


@pytest.fixture(scope="module")
async def book(backend):
    return await kt.cls(Book, name="canaries-book").to_async(small())


@pytest.fixture
def deploy(book):
    async def deploy(name, version, compute=None, broken=False, **options):
        init_args = {"version": version, "book": book, "broken": broken}
        return await kt.cls(Faulty, name=name).to_async(compute or small(), init_args=init_args, **options)

    return deploy


async def answers(service, calls=400):
    return collections.Counter(await asyncio.gather(*(service.work() for _ in range(calls))))


def sides(status):
    return [(each.number, each.state, each.traffic) for each in status.revisions if each.traffic is not None]


async def test_a_canary_is_raised_and_promoted_and_no_call_fails_or_runs_twice(deploy, book, client):
    service = await deploy("raised", "old", small(replicas=2))
    async with steady_load(service, book):
        await deploy("raised", "new", small(replicas=2), traffic=10)
        status = await client.status("raised")
        assert (status.state, status.revision) == ("ready", 1)
        assert sides(status) == [(1, "serving", 90), (2, "canary", 10)]
        assert sorted(replica.revision for replica in ready(status)) == [1, 1, 2]

        assert sides(await client.set_traffic("raised", 50)) == [(1, "serving", 50), (2, "canary", 50)]
        await status_when("raised", lambda s: sorted(each.revision for each in s.replicas) == [1, 2])
        await client.set_traffic("raised", 0)
        assert await answers(service, 50) == {"old": 50}

        status = await client.promote("raised")
        assert (status.revision, sides(status), await answers(service, 50)) == (2, [], {"new": 50})
        await status_when("raised", lambda s: [each.revision for each in s.replicas] == [2, 2])
        pods = set(await service.who.broadcast())
        await deploy("raised", "newer", small(replicas=2))
        assert set(await service.who.broadcast()) == pods
    await service.teardown()


async def test_calls_keys_sessions_and_jobs_are_shared_until_a_rollback(deploy, book, client):
    service = await deploy("shared", "old")
    await deploy("shared", "new", traffic=10)
    assert 32 <= (await answers(service))["new"] <= 48
    old, new = (await client.status("shared")).revisions
    assert (old.calls + new.calls, new.errors) == (400, 0) and 0 < new.p50 <= new.p95

    await deploy("shared", "new", traffic=50)
    assert sides(await client.status("shared"))[1] == (2, "canary", 50)
    keys = [service.options(affinity=f"user-{n}") for n in range(20)]
    first = [await each.work() for each in keys]
    assert set(first) == {"old", "new"} and first == [await each.work() for each in keys]
    async with service.session() as one, service.session() as two, service.session() as three:
        seen = [set(await answers(each, 10)) for each in (one, two, three)]
    assert all(len(each) == 1 for each in seen) and set().union(*seen) == {"old", "new"}
    jobs = [await service.work.spawn() for _ in range(6)]
    assert {await job.result() for job in jobs} == {"old", "new"}

    on_canary = keys[first.index("new")]
    long_call = asyncio.create_task(on_canary.hold("canary"))
    await book.until_waiting("canary")
    async with steady_load(service, book):
        status = await client.rollback("shared")
        assert (status.revision, len(status.revisions), await on_canary.work()) == (1, 2, "old")
    assert status.failure.endswith("rolled it back")
    await book.open("canary")
    assert await long_call == "new"
    await status_when("shared", lambda s: [each.revision for each in s.replicas] == [1])
    with pytest.raises(ValueError, match="has no canary, since revision 2 failed"):
        await client.promote("shared")
    await service.teardown()


@contextlib.asynccontextmanager
async def calling(call):
    """Without pause, whatever the outcome."""

    async def call_on():
        while True:
            with contextlib.suppress(RuntimeError):
                await call()

    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(call_on())
        yield
        task.cancel()


async def test_an_automatic_one_goes_back_if_it_is_worse_and_on_if_it_is_not(deploy, book, client):
    service = await deploy("automatic", "old", small().serving(**AUTOMATIC))
    await deploy("automatic", "bad", small().serving(**AUTOMATIC))
    status = await client.status("automatic")
    assert (status.state, sides(status)[1]) == ("updating", (2, "canary", 5))
    async with calling(service.work):
        with pytest.raises(kt.ServiceHealthError, match=r"withdrawn, since \d+ of its \d+ calls failed"):
            await client.wait("automatic")
    assert await answers(service, 50) == {"old": 50}

    # The serving revision is the slower by far, or a busy machine might make the canary look so.
    await deploy("automatic", "slow")
    await deploy("automatic", "good", small().serving(**AUTOMATIC))
    async with calling(lambda: answers(service, 50)):
        status = await client.wait("automatic")
    assert (status.revision, status.failure, await answers(service, 10)) == (4, None, {"good": 10})
    steps = [event.text for event in status.events if event.text.startswith("revision 4 takes")]
    assert steps == [f"revision 4 takes {percent}% of calls" for percent in (5, 25, 50)]
    await service.teardown()


async def test_a_web_apps_server_errors_count_against_it(client, backend):
    if backend != "local":
        pytest.skip("the gateway counts them, whatever runs the pods")
    app = await kt.asgi(versions.site, name="erring").to_async(small(env_vars={"STATUS": "404"}))
    await app.to_async(small(env_vars={"STATUS": "503"}), traffic=50)
    async with (await Web.of(app)).client() as web:
        codes = [(await web.get(path)).status_code for path in ("whole", "stream") for _ in range(10)]
    old, new = (await client.status("erring")).revisions
    assert (old.calls, old.errors) == (codes.count(404), 0)
    assert new.calls == new.errors == codes.count(503) >= 8
    await app.teardown()


async def test_what_cannot_be_a_canary_is_refused_and_a_broken_one_gets_no_call(
    deploy, client, backend, capfd
):
    if backend != "local":
        pytest.skip("the gateway decides this, whatever runs the pods")
    service = await deploy("refused", "old", traffic=10)
    assert "traffic= is ignored" in capfd.readouterr().err
    for traffic in -1, 101, "10", True, float("nan"):
        with pytest.raises(ValueError, match="traffic must be a percentage"):
            await deploy("refused", "new", traffic=traffic)
    for compute, why in [
        (small().serving(auth=False), "cannot change auth"),
        (small().distribute("spmd", workers=2), "changes as a whole"),
    ]:
        with pytest.raises(ValueError, match=why):
            await deploy("refused", "new", compute, traffic=10)
    assert len((await client.status("refused")).revisions) == 1

    with pytest.raises(kt.StartupError, match="version new is broken"):
        await deploy("refused", "new", broken=True, traffic=50)
    await deploy("refused", "first", traffic=50)
    await deploy("refused", "second", traffic=50)
    assert set(await answers(service, 50)) == {"old", "second"}
    await deploy("refused", "old", if_changed=True)
    status = await client.status("refused")
    assert (status.revision, status.failure, await answers(service, 50)) == (1, None, {"old": 50})
    await service.teardown()

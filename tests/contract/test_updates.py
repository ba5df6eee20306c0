"""Changes to a service that is taking calls."""

import asyncio

import pytest

import aiokt as kt
from support.callers import small
from support.ledger import Book, Gated, Ledger, ShortLived, ready, status_when, steady_load

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]


@pytest.fixture(scope="module")
async def book(backend):
    return await kt.cls(Book, name="updates-book").to_async(small())


async def deploy(name, book, version, compute, **init_args):
    return await kt.cls(Ledger, name=name).to_async(
        compute, init_args={"version": version, "book": book, **init_args}
    )


async def versions(ledger):
    return {answer[2] for answer in (await ledger.who.broadcast()).values()}


async def test_every_kind_of_change_fails_no_call_and_runs_none_twice(book, client):
    ledger = await deploy("changing", book, 1, small(replicas=2))
    async with steady_load(ledger, book):
        pods = set(await ledger.who.broadcast())
        await deploy("changing", book, 2, small(replicas=2))
        assert (await versions(ledger), set(await ledger.who.broadcast())) == ({2}, pods)

        for version, update in enumerate(["rolling", "blue_green", "recreate"], 3):
            compute = small(replicas=2, env_vars={"V": str(version)}).serving(update=update)
            await deploy("changing", book, version, compute)
            before, pods = pods, set(await ledger.who.broadcast())
            assert await versions(ledger) == {version}
            assert len(pods) == 2 and not pods & before

        await client.rollback("changing")
        assert await versions(ledger) == {4}

        doomed = min(await ledger.who.broadcast())
        await client.terminate_replica("changing", doomed)
        await status_when(
            "changing", lambda s: len(ready(s)) == 2 and doomed not in {r.name for r in ready(s)}
        )

        await client.scale("changing", replicas=1)
        assert len(await ledger.who.broadcast()) == 1
    history = (await client.status("changing")).revisions
    assert [revision.state for revision in history] == ["retired"] * 5 + ["serving"]
    await ledger.teardown()


@pytest.mark.parametrize("env_vars", [{}, {"NEW": "pods"}], ids=["same pods", "new pods"])
async def test_a_long_call_ends_on_the_old_code(book, env_vars):
    gate = f"long-{len(env_vars)}"
    ledger = await deploy("long", book, 1, small())
    long_call = asyncio.create_task(ledger.hold(gate))
    await book.until_waiting(gate)
    await deploy("long", book, 2, small(env_vars=env_vars))
    assert await versions(ledger) == {2}
    await book.open(gate)
    assert await long_call == 1
    await ledger.teardown()


async def test_scaling_down_drains_a_busy_replica(book, client):
    ledger = await deploy("shrinking", book, 1, small(replicas=2))
    calls = asyncio.gather(ledger.hold("shrink"), ledger.hold("shrink"))
    await book.until_waiting("shrink", 2)
    await client.scale("shrinking", replicas=1)
    assert sorted(r.state for r in (await client.status("shrinking")).replicas) == ["draining", "ready"]
    await book.open("shrink")
    assert await calls == [1, 1]
    await status_when("shrinking", lambda status: len(status.replicas) == 1)
    await ledger.teardown()


async def test_a_deploy_with_fewer_replicas_does_not_wait_for_the_one_that_drains(book):
    ledger = await deploy("fewer", book, 1, small(replicas=2))
    calls = asyncio.gather(ledger.hold("fewer"), ledger.hold("fewer"))
    await book.until_waiting("fewer", 2)
    await deploy("fewer", book, 2, small(replicas=1))
    assert await versions(ledger) == {2}
    await book.open("fewer")
    assert await calls == [1, 1]
    await ledger.teardown()


async def test_a_broken_revision_says_why_and_leaves_the_old_one_serving(book, client):
    ledger = await deploy("sturdy", book, 1, small())
    async with steady_load(ledger, book):
        for compute in small(), small(env_vars={"NEW": "pods"}):
            with pytest.raises(kt.StartupError, match="version 2 is broken"):
                await deploy("sturdy", book, 2, compute, broken=True)
            status = await status_when("sturdy", lambda status: len(status.replicas) == 1)
            assert (status.state, status.revision) == ("ready", 1)
            assert status.cause.startswith("revision") and "version 2 is broken" in status.cause
            assert status.replicas[0].cause is None
            assert await versions(ledger) == {1}
    with pytest.raises(ValueError, match="no earlier revision"):
        await client.rollback("sturdy")
    await ledger.teardown()


async def test_a_revision_that_fails_just_after_turning_ready_gives_way(book, client):
    ledger = await deploy("fickle", book, 1, small())
    paced = small().serving(max_surge=2)
    await kt.cls(ShortLived, name="fickle").to_async(paced, init_args={"version": 2, "book": book})
    assert await versions(ledger) == {2}
    await book.open("crash")
    status = await status_when("fickle", lambda s: s.state == "ready" and s.revisions[1].state == "failed")
    assert "revision 2 failed" in status.cause
    assert (await client._describe("fickle", None)).spec.serving.max_surge == 2
    assert await versions(ledger) == {1}
    await ledger.teardown()


async def test_of_two_deploys_at_once_one_wins_and_the_other_is_told(book):
    slow = asyncio.create_task(
        kt.cls(Gated, name="contested").to_async(small(), init_args={"version": 1, "book": book})
    )
    await book.until_waiting("start")
    ledger = await deploy("contested", book, 2, small())
    with pytest.raises(kt.DeploySuperseded):
        await slow
    assert await versions(ledger) == {2}
    await ledger.teardown()


async def test_a_revision_that_never_turns_ready_times_out_and_the_old_one_serves(book):
    ledger = await deploy("stuck", book, 1, small())
    with pytest.raises(kt.ServiceTimeoutError, match=r"not ready in 2 s.*launch_timeout"):
        await kt.cls(Gated, name="stuck").to_async(
            small(launch_timeout=2), init_args={"version": 2, "book": book}
        )
    assert await versions(ledger) == {1}
    await ledger.teardown()


async def test_a_first_deploy_that_fails_leaves_nothing(book, client):
    with pytest.raises(kt.StartupError):
        await deploy("stillborn", book, 1, small(), broken=True)
    assert "stillborn" not in {status.name for status in await client.services()}

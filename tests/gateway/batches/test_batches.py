"""Batches on a local gateway: their drivers, their items' troubles, and a gateway that is killed."""

import asyncio
import itertools
import signal
import threading

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.callers import in_mode
from support.command import Kt
from support.items import Items, starts, until
from support.ledger import status_when

pytestmark = pytest.mark.anyio

SLOTS = 8


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


def compute():
    return kt.Compute(allowed_serialization=["msgpack", "pickle"]).serving(
        concurrency=SLOTS, drain_timeout=600
    )


@pytest.fixture(scope="module")
def items(client):
    return in_mode(kt.cls(Items).to(compute()), awaitable=True)


@pytest.fixture
def folder(tmp_path):
    """An endless argument."""
    return itertools.repeat(str(tmp_path))


async def read(batch, **options):
    return [value async for value in batch.results(**options)]


def counts(progress):
    return progress.queued, progress.running, progress.succeeded, progress.failed, progress.cancelled


async def progress_when(batch, condition):
    while not condition(progress := await batch.progress()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return progress


def let_through(folder, count):
    (folder / "open").write_text(str(count))


async def stop_gateway(number):
    process = LocalHome(kt.config.home).gateway().process
    process.signal(number)
    await process.exited()


async def test_items_run_while_inputs_are_read_and_a_second_driver_carries_on(
    items, client, tmp_path, folder
):
    let_through(tmp_path, 100)

    async def dying():
        for number in range(20):
            yield number
        await progress_when(await client.batch("twice"), lambda progress: progress.succeeded == 20)
        raise OSError("the driver dies")

    with pytest.raises(OSError, match="the driver dies"):
        await items.gated.spawn_map(folder, dying(), name="twice")
    unfinished = await client.batch("twice")
    assert (await unfinished.progress()).state == "receiving"
    with pytest.raises(kt.CallTimeout, match="goes on"):
        await unfinished.wait(timeout=0.01)

    reading = asyncio.create_task(read(unfinished))
    await asyncio.gather(*(items.gated.spawn_map(folder, range(100), name="twice") for _ in range(3)))
    assert await reading == starts(tmp_path) == list(range(100))


@pytest.mark.parametrize(
    ("inputs", "difference"),
    [
        ([0, 1, 7, 8], "input 2 was 2, and is 7 now"),
        ([0, 1], "there are only 2 now, and it has 4"),
        ([0, 1, 2, 3, "x"], "it has only 4, and input 4 is 'x' now"),
    ],
)
async def test_other_inputs_under_a_name_are_refused(items, inputs, difference):
    batch = await items.echo.spawn_map(range(4), name="four")
    with pytest.raises(ValueError, match=difference):
        await items.echo.spawn_map(inputs, name="four")
    assert await read(batch) == [0, 1, 2, 3]


async def test_two_arguments_are_not_the_same_input_as_one_pair(items):
    await items.echo.spawn_map([(1, 2)], name="pair")
    with pytest.raises(ValueError, match=r"input 0 was \(1, 2\), and is 1, 2 now"):
        await items.echo.spawn_map([1], [2], name="pair")


async def test_the_same_inputs_in_other_bytes_are_accepted_but_not_another_target(items, client):
    pickling = items.echo.options(serialization="pickle")
    await pickling.spawn_map([{0, 8}, {"a": 1, "b": 2}], name="same")
    batch = await pickling.spawn_map([{8, 0}, {"b": 2, "a": 1}], name="same")
    assert await read(batch) == [{0, 8}, {"a": 1, "b": 2}]
    with pytest.raises(ValueError, match="has serialization='pickle'"):
        await items.echo.spawn_map([], name="same")
    with pytest.raises(ValueError, match=r"is one of items\.echo"):
        await items.grow.spawn_map([], name="same")
    with pytest.raises(kt.SerializationError, match="loading one runs code"):
        (await client.batch("same")).results()


def test_a_blocking_handle_reads_its_inputs_in_the_callers_thread(items):
    batch = in_mode(items, awaitable=False).echo.spawn_map(threading.get_ident() for _ in range(3))
    assert batch.wait().state == "succeeded"
    assert list(batch.results(ordered=False, with_inputs=True)) == [(threading.get_ident(),) * 2] * 3
    assert list(in_mode(items, awaitable=False).echo.spawn_map([]).results()) == []


async def test_what_a_batch_cannot_take_is_refused(items):
    for options in {"timeout": 1}, {"delay": 1}, {"job_id": "a"}, {"request_id": "a"}:
        with pytest.raises(ValueError, match=r"run_timeout|spawn\(\)|request id"):
            await items.echo.options(**options).spawn_map([1])
    with pytest.raises(ValueError, match="printable"):
        await items.echo.spawn_map([1], name="a\nb")
    with pytest.raises(ValueError, match="printable"):
        await items.echo.spawn_map([1], name=2027)
    with pytest.raises(kt.LimitExceeded, match="10,000,000 items"):
        await items.echo.spawn_map(range(10**7 + 1))
    with pytest.raises(kt.LimitExceeded, match=r"(?s)at most 16 MiB.*input 1 of"):
        await items.echo.spawn_map([1, bytes(17 * 2**20)])
    too_large, small = await read(await items.grow.spawn_map([17 * 2**20, 1]), return_exceptions=True)
    assert (type(too_large), small) == (kt.LimitExceeded, b"\x01")
    with pytest.raises(TypeError, match="not a generator"):
        await read(await items.lines_by_surprise.spawn_map([1]))


async def test_failures_use_their_retries_and_can_be_retried(items, tmp_path, folder):
    troubled = items.troubled.options(retry_on=KeyError, backoff=(0, 0))
    batch = await troubled.spawn_map(folder, range(4), ["error"] * 3 + ["later"], [0, 1, 3, 3], retries=1)
    assert counts(await batch.wait()) == (0, 0, 3, 1, 0)
    assert starts(tmp_path) == [0, 1, 1, 2, 2, 3, 3, 3, 3]
    with pytest.raises(KeyError, match=r"input 2 of the batch .*'error', 3\)"):
        await read(batch)
    assert list(map(type, await read(batch, return_exceptions=True))) == [int, int, KeyError, int]

    await batch.retry_failed()
    assert await read(batch) == sorted(await read(batch, ordered=False)) == [0, 1, 2, 3]
    assert starts(tmp_path) == [0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]


async def test_an_attempt_that_outlasts_its_run_timeout_fails_though_its_thread_runs_on(items, tmp_path):
    batch = await items.stuck.options(run_timeout=0.05).spawn_map([str(tmp_path / "open")], retries=1)
    with pytest.raises(kt.CallTimeout, match="run_timeout"):
        await read(batch)
    let_through(tmp_path, 1)


async def test_items_that_the_service_turns_back_wait_and_say_why(client, tmp_path, folder):
    single = await kt.cls(Items, name="single").to_async(kt.Compute().serving(concurrency=1, max_queued=0))
    await client.scale("single", 0)
    await status_when("single", lambda status: not status.replicas, client)
    batches = [await single.gated.spawn_map(folder, range(first, first + 3)) for first in (0, 3)]
    while "max_queued=0" not in str([await batch.progress() for batch in batches]):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await client.scale("single", 1)
    let_through(tmp_path, 6)
    assert [await read(batch) for batch in batches] == [[0, 1, 2], [3, 4, 5]]


async def test_a_live_call_goes_before_a_batch_of_lower_priority(items, client, tmp_path, folder):
    batch = await items.gated.options(priority=-1).spawn_map(folder, range(50))
    await until(lambda: len(starts(tmp_path)) == SLOTS)
    live = asyncio.create_task(items.gated(str(tmp_path), 100))
    while (await client.status("items")).queued != 50 - SLOTS + 1:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    let_through(tmp_path, 1)
    await until(lambda: len(starts(tmp_path)) > SLOTS)
    assert starts(tmp_path) == [*range(SLOTS), 100]
    let_through(tmp_path, 101)
    await asyncio.gather(live, batch.wait())


async def test_items_of_a_sync_method_beside_async_ones_do_not_pile_up_behind_the_threads(client, tmp_path):
    mixed = await kt.cls(Items, name="mixed").to_async(kt.Compute())
    batch = await mixed.stuck.spawn_map([str(tmp_path / "open")] * 200)
    progress = await progress_when(batch, lambda progress: progress.running >= 32)
    assert counts(progress) == (168, 32, 0, 0, 0)
    let_through(tmp_path, 1)
    assert (await batch.wait()).succeeded == 200
    await client.teardown("mixed")


async def test_a_cancel_keeps_what_has_ended_and_can_be_undone(items, tmp_path, folder):
    let_through(tmp_path, 3)
    batch = await items.gated.spawn_map(folder, range(50), name="undone")
    await until(lambda: len(starts(tmp_path)) == 3 + SLOTS)
    await progress_when(batch, lambda progress: counts(progress) == (47 - SLOTS, SLOTS, 3, 0, 0))
    await batch.cancel()
    await items.gated.spawn_map(folder, range(50), name="undone")
    assert counts(await batch.wait()) == (0, 0, 3, 0, 47)
    for ordered in True, False:
        values = await read(batch, ordered=ordered, return_exceptions=True)
        assert (sorted(values[:3]), list(map(type, values[3:]))) == ([0, 1, 2], [kt.JobCancelled] * 47)

    let_through(tmp_path, 50)
    await batch.retry_failed()
    assert await read(batch) == list(range(50))
    assert starts(tmp_path) == sorted([*range(50), *range(3, 3 + SLOTS)])


async def test_a_batch_that_is_cancelled_short_of_its_inputs_says_so(items, client):
    async def inputs():
        yield 0
        await progress_when(batch := await client.batch("short"), lambda progress: progress.succeeded)
        await batch.cancel()
        yield 1

    with pytest.raises(kt.JobCancelled, match="before it had all its inputs"):
        await items.echo.spawn_map(inputs(), name="short")
    with pytest.raises(kt.JobCancelled, match="before it had all its inputs"):
        await read(await client.batch("short"), return_exceptions=True)


async def test_only_the_item_that_kills_its_worker_fails(items, folder):
    batch = await items.poisoned.spawn_map(folder, range(SLOTS), [SLOTS] * SLOTS, retries=1)
    cause, *innocents = await read(batch, return_exceptions=True)
    assert (type(cause), innocents) == (kt.WorkerCrashed, list(range(1, SLOTS)))


async def test_each_item_runs_once_whenever_the_gateway_dies(items, tmp_path, folder):
    batch = await items.gated.spawn_map(folder, range(600))
    reading = asyncio.create_task(read(batch, ordered=False))
    for count, number in (200, signal.SIGKILL), (400, signal.SIGTERM), (600, signal.SIGKILL):
        let_through(tmp_path, count)
        await progress_when(batch, lambda progress, least=count - 190: progress.succeeded >= least)
        await stop_gateway(number)
    assert sorted(await reading) == starts(tmp_path) == list(range(600))


async def test_large_results_that_were_on_their_way_are_sent_again_whole(items, tmp_path, folder):
    batch = await items.gated_large.spawn_map(folder, range(SLOTS))
    await until(lambda: len(starts(tmp_path)) == SLOTS)
    let_through(tmp_path, SLOTS)
    await progress_when(batch, lambda progress: progress.running < SLOTS)
    await stop_gateway(signal.SIGKILL)
    assert await read(batch) == [bytes([number]) * 5_000_000 for number in range(SLOTS)]
    assert starts(tmp_path) == list(range(SLOTS))


async def test_a_backlog_wakes_and_scales_its_service_and_outlasts_a_teardown(client, tmp_path, folder):
    scaling = {"min_scale": 0, "max_scale": 2, "target": 10, "window": "1s", "scale_down_delay": "0s"}
    compute = kt.Compute().serving(concurrency=1)
    brief = await kt.cls(Items, name="brief").to_async(
        compute.autoscale(**scaling, scale_to_zero_pod_retention_period="0s")
    )
    await status_when("brief", lambda status: not status.replicas, client)
    let_through(tmp_path, 2)
    batch = await brief.gated.spawn_map(folder, range(50), name="brief")
    await progress_when(batch, lambda progress: counts(progress) == (46, 2, 2, 0, 0))
    await until(lambda: len(starts(tmp_path)) == 4)
    await client.teardown("brief")
    with pytest.raises(kt.JobCancelled, match="brief was torn down"):
        await read(batch)
    with pytest.raises(kt.ServiceNotFound):
        await batch.retry_failed()

    brief = await kt.cls(Items, name="brief").to_async(kt.Compute().serving(concurrency=1))
    await brief.gated.spawn_map(folder, range(50), name="brief")
    let_through(tmp_path, 50)
    assert await read(batch) == list(range(50))
    assert starts(tmp_path) == sorted([*range(50), 2, 3])


async def test_a_batch_carries_on_through_a_redeploy(items, tmp_path, folder):
    batch = await items.gated.spawn_map(folder, range(30))
    await until(lambda: len(starts(tmp_path)) == SLOTS)
    await kt.cls(Items).to_async(compute())
    let_through(tmp_path, 30)
    assert await read(batch) == starts(tmp_path) == list(range(30))


async def test_the_commands(items, client, tmp_path, folder):
    command = Kt(tmp_path)
    await items.troubled.spawn_map(folder, range(2), ["error"] * 2, [0, 1], name="cli")
    failed = command("batches", "results", "cli", "--failed", code=1).stdout
    assert failed.count("\n") == 1 and failed.endswith("KeyError: 1\n")
    assert "Queued 1 item" in command("batches", "retry", "cli").stdout
    assert command.json("batches", "status", "cli", "--wait")["succeeded"] == 2
    _, row = command("batches", "list", "--limit=1").stdout.splitlines()
    assert row.split()[:4] == ["cli", "items", "succeeded", "2"]
    command("batches", "delete", "cli", "--yes")
    (tmp_path / "inputs").write_bytes('\ufeff{"a": 1}\r\n\r\ntext\r\n'.encode())
    assert (
        command("batches", "spawn", "items.echo", "inputs", "--name=cli", "--serialization=msgpack").stdout
        == "cli\n"
    )
    assert await read(await client.batch("cli")) == [{"a": 1}, "text"]

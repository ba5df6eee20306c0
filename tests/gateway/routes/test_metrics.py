"""/metrics, the operation of that name, and `stream_metrics`."""

import asyncio
import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import aiokt as kt
from aiokt._client.calls import metering
from aiokt.wire.schema.status import ReplicaStatus, Usage
from aiokt_gateway.control.figures import ApiKeyFigures, Figures, SideFigures
from aiokt_gateway.routes import prometheus
from aiokt_gateway.routing.stats import FINE_BOUNDS, LATENCY_BOUNDS, CallStats
from support.watched import Watched

pytestmark = pytest.mark.anyio

WITH_GPU = Usage(1.5, 3 * 2**30, 8 * 2**30, 0.97, 512 * 2**20)


@pytest.fixture(scope="module")
async def owner():
    async with kt.testing.gateway() as client:
        yield client


@pytest.fixture(scope="module")
async def watched(owner):
    remote = await kt.cls(Watched).to_async(kt.Compute().serving(concurrency=2))
    return remote.options(stream_logs=False)


@pytest.fixture(scope="module")
async def get(owner):
    address = (await owner._session()).address
    async with httpx.AsyncClient(base_url=address.url, trust_env=False, timeout=60) as http:
        yield lambda token=address.token: http.get("/metrics", headers={"X-Aiokt-Token": token})


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(text):
    """By name, with the state or the bucket after a colon."""
    return {
        ":".join([name, *(labels[key] for key in ("state", "le") if key in labels)]): value
        for name, labels, value, *_ in samples(text)
    }


async def scraped_until(get, condition):
    async with asyncio.timeout(90):
        while not condition(found := values((await get()).text)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return found


@contextlib.asynccontextmanager
async def holding(method, count):
    calls = [asyncio.create_task(method()) for _ in range(count)]
    try:
        yield
    finally:
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)


def with_every_figure():
    replica = ReplicaStatus("model-0", "ready", usage=WITH_GPU, load=0.8)
    counts = (1,) * (len(LATENCY_BOUNDS) + 1)
    side = SideFigures(2, "canary", 0.1, 1, 0, 0.001, counts)
    key = ApiKeyFigures("shop", 1, 0, 0, 0, 0.001, counts)
    figures = Figures("team", "model", 1, 1, 0, 0.001, counts, 0, 0, 1, 0, (replica,), (side,), (key,))
    return prometheus.render([figures], tasks=1).decode()


async def test_calls_errors_and_latency_are_counted(watched, get):
    before = values((await get()).text)
    await asyncio.gather(*(watched.say() for _ in range(5)))
    with pytest.raises(KeyError):
        await watched.fail()
    after = values((await get()).text)
    grown = {name: after[name] - before[name] for name in before}
    assert (grown["aiokt_calls_total"], grown["aiokt_call_errors_total"]) == (6, 1)
    assert (
        grown["aiokt_call_duration_seconds_bucket:300.0"] == grown["aiokt_call_duration_seconds_count"] == 6
    )
    assert grown["aiokt_call_duration_seconds_sum"] > 0
    assert after["aiokt_replicas:ready"] == after["aiokt_replicas_desired"] == after["aiokt_revision"] == 1


async def test_running_and_queued_calls_are_told_apart_and_cancelling_is_no_error(watched, get):
    async with holding(watched.hold, 5):
        busy = await scraped_until(
            get, lambda now: now["aiokt_calls_running"] + now["aiokt_calls_queued"] == 5
        )
    assert (busy["aiokt_calls_running"], busy["aiokt_replica_calls_running"]) == (2, 2)
    idle = await scraped_until(get, lambda now: now["aiokt_calls_total"] == busy["aiokt_calls_total"] + 5)
    assert idle["aiokt_calls_running"] == idle["aiokt_calls_queued"] == 0
    assert idle["aiokt_call_errors_total"] == busy["aiokt_call_errors_total"]


async def test_a_timeout_is_an_error_for_calls_jobs_items_and_api_keys(owner, watched, get):
    async def grown_by(count):
        errors = before["aiokt_call_errors_total"] + count
        found = await scraped_until(
            get, lambda now: now["aiokt_calls_total"] == before["aiokt_calls_total"] + count
        )
        return found["aiokt_call_errors_total"] == errors

    token = await owner._operate("tokens.create", {"name": "shop", "scope": "call", "services": ["watched"]})
    async with kt.AsyncClient((await owner._session()).address.url, token) as customer:
        theirs = await kt.Cls.from_name_async("watched", client=customer)
        await theirs.say()
        before = values((await get()).text)
        timed = [each.hold.options(timeout=1)() for each in (watched, theirs) for _ in range(3)]
        errors = await asyncio.gather(*timed, return_exceptions=True)
        assert [type(error) for error in errors] == [kt.CallTimeout] * 6 and await grown_by(6)
        await scraped_until(get, lambda now: now["aiokt_api_key_call_errors_total"] == 3)
    await owner._operate("tokens.revoke", {"name": "shop"})
    limited = watched.hold.options(run_timeout=0.05)
    for work in limited(), (await limited.spawn()).result():
        with pytest.raises(kt.CallTimeout):
            await work
    await limited.spawn_map([1], name="overrun")
    assert await grown_by(9)


async def test_a_replica_without_a_gpu_reports_cpu_and_memory_alone(watched, get):
    found = await scraped_until(get, lambda now: "aiokt_replica_memory_bytes" in now)
    assert found["aiokt_replica_memory_bytes"] > 2**20 and "aiokt_replica_cpu_cores" in found
    assert not [name for name in found if "gpu" in name]


async def test_a_token_sees_its_own_namespace_and_the_owner_all(owner, watched, get):
    async def seen_by(*token):
        reply = await get(*token)
        assert reply.status_code == 200
        return {sample.labels.get("namespace") for sample in samples(reply.text)} - {None}

    ours, theirs = [
        await owner._operate("tokens.create", {"name": "scraper", "scope": "call"}, namespace)
        for namespace in ("default", "other")
    ]
    assert await seen_by(theirs) == set()
    async with kt.cls(Watched).ephemeral(kt.Compute(namespace="other")):
        assert [await seen_by(ours), await seen_by(theirs)] == [{"default"}, {"other"}]
        assert await seen_by() == {"default", "other"}
        assert [each["name"] for each in (await owner._operate("metrics", {}))["services"]] == ["watched"]
    await owner._operate("tokens.revoke", {"name": "scraper"})
    for token in "", "kt_wrong", "service.watched." + "0" * 64, ours:
        reply = await get(token)
        assert reply.status_code == 401 and "kt token create" in reply.text


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
async def test_promtool_accepts_it(watched, get):
    for text in (await get()).text, with_every_figure():
        done = await asyncio.to_thread(
            subprocess.run, ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual_lists_exactly_the_metrics_that_there_are():
    manual = (Path(__file__).parents[3] / "docs/observability.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in samples(with_every_figure())}
    assert set(re.findall(r"`(aiokt_\w+)`", manual)) == names


def test_the_buckets_of_every_release_are_still_there():
    buckets = {
        name.partition(":")[2] for name in values(prometheus.render([figures_with_fine_counts()], 1).decode())
    }
    assert buckets >= {str(float(bound)) for bound in LATENCY_BOUNDS} | {"1.25", "+Inf"}


def figures_with_fine_counts():
    stats = CallStats()
    coarse, fine = stats.at_most(LATENCY_BOUNDS), stats.at_most(FINE_BOUNDS)
    return Figures("team", "model", 1, 0, 0, 0.0, coarse, 0, 0, 1, 0, (), fine_counts=fine)


async def test_a_long_call_prints_what_its_replica_uses(owner, watched, monkeypatch):
    printed = asyncio.Queue()
    monkeypatch.setattr(metering, "INTERVAL", 0.05)
    monkeypatch.setattr(metering, "notice", printed.put_nowait)
    [replica] = (await owner.status("watched")).replicas
    async with kt.AsyncClient() as client:
        monkeypatch.setenv("AIOKT_STREAM_METRICS", "false")
        quiet = await kt.Cls.from_name_async("watched", client=client)
        await quiet.say()
        assert not (await client._session()).metering
        async with holding(quiet.hold.options(stream_metrics=True), 1):
            for _ in range(2):
                assert re.match(rf"\({replica.name}\) CPU [\d.]+ cores, memory \d+ MiB", await printed.get())


async def test_a_handle_with_no_gateway_is_never_asked_for_metrics(monkeypatch):
    async def slow():
        started.append(1)
        await asyncio.sleep(0.05)

    started = []
    monkeypatch.setattr(metering, "INTERVAL", 0.001)
    await kt.testing.handle(slow).options(stream_metrics=True)()
    assert started == [1]


def test_gpus_are_described_and_a_crowd_is_cut_short():
    replicas = [{"name": f"r{n}", "in_flight": n, "usage": vars(WITH_GPU)} for n in range(11)]
    first, *others, last = metering.describe(replicas)
    assert first == "(r1) CPU 1.50 cores, memory 3.0 GiB of 8.0 GiB, GPU 97%, GPU memory 512 MiB"
    assert len(others) == 7 and last.startswith("and 2 more")


async def test_restarts_are_counted_and_outlast_their_replica(owner, watched, get):
    with pytest.raises(kt.WorkerCrashed):
        await watched.crash()
    await scraped_until(get, lambda now: now["aiokt_restarts_total"] == 1)
    await owner.scale("watched", 0)
    found = await scraped_until(get, lambda now: "aiokt_replica_calls_running" not in now)
    assert found["aiokt_restarts_total"] == 1
    await owner.scale("watched", 1)  # as the other tests expect to find it
    await scraped_until(get, lambda now: now["aiokt_replicas:ready"] == 1)

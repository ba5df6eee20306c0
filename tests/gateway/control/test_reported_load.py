"""From `kt.report` in real workers to the balancer, the autoscaler and the status."""

import signal

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.faults.waiting import status_when
from support.reporters import Reporter, reporting_app
from support.web import Web

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", autouse=True)
async def client():
    async with kt.testing.gateway() as client:
        yield client


async def loads_become(name, loads):
    return await status_when(name, lambda status: [each.load for each in status.replicas] == loads)


async def test_calls_go_to_the_least_loaded_replica_under_this_gateway_and_the_next():
    compute = kt.Compute(replicas=2).serving(balance="reported")
    reporter = await kt.cls(Reporter, name="balanced").to_async(compute, init_args={"load": 0})
    first, second = (each.name for each in (await loads_become("balanced", [0, 0])).replicas)
    assert {await reporter.where() for _ in range(4)} == {first, second}

    await reporter.report.options(replica=first)(*range(10_000), 0.9)
    await loads_become("balanced", [0.9, 0])
    assert {await reporter.where() for _ in range(10)} == {second}

    await reporter.report.options(replica=first)(0)
    await reporter.report.options(replica=second)(0.9)
    await loads_become("balanced", [0, 0.9])
    gateway = LocalHome(kt.config.home).gateway().process
    gateway.signal(signal.SIGKILL)
    await gateway.exited()
    await loads_become("balanced", [0, 0.9])
    await status_when("balanced", lambda status: status.state == "ready")
    assert {await reporter.where() for _ in range(10)} == {first}

    await kt.cls(Reporter, name="balanced").to_async(compute)
    await loads_become("balanced", [None, None])
    await reporter.teardown()


async def test_a_replicas_load_is_the_mean_of_its_living_workers_reports():
    reporter = await kt.cls(Reporter, name="pair").to_async(kt.Compute().serving(num_proc=2))
    one, other = (reporter.options(affinity=key) for key in ("a", "d"))
    await one.report(1)
    await loads_become("pair", [1])
    await other.report(3)
    await loads_become("pair", [2])
    with pytest.raises(kt.WorkerCrashed):
        await one.crash()
    await loads_become("pair", [3])
    await reporter.teardown()


async def test_an_app_is_scaled_up_by_its_reports_then_to_zero_and_back():
    compute = kt.Compute().autoscale(
        metric="reported",
        target=0.5,
        max_scale=2,
        window=1,
        scale_down_delay=0,
        scale_to_zero_pod_retention_period=1,
    )
    app = await kt.asgi(reporting_app, name="scaled").to_async(compute)
    async with (await Web.of(app)).client() as http:
        await http.get("/?0.9")
        await status_when("scaled", lambda status: status.desired_replicas == 2)
        status = await status_when("scaled", lambda status: status.state == "ready")
        for _ in status.replicas:  # idle ones take turns
            await http.get("/?0")
        await status_when("scaled", lambda status: status.state == "idle" and not status.replicas)
        assert (await http.get("/?0.1")).status_code == 204
        await loads_become("scaled", [0.1])
    await app.teardown()
